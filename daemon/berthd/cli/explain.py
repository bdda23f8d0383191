"""`berthd explain` answers "why" for one pod, PodGroup, node or queue."""

import re
from contextlib import suppress
from typing import Any

import click

from berthd.cli.client import ClientOptions, DaemonClient, path_of
from berthd.cli.commands import completing, output_option
from berthd.cli.render.node import show_node
from berthd.cli.render.pod import show_pod
from berthd.cli.render.pod_group import show_pod_group
from berthd.cli.render.queue import show_queue
from berthd.cli.render.terminal import print_document
from berthd.cli.source import SourceOptions, open_source, source_options
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.replies.nodes import NodeExplanation, NodeList
from berthd.model.replies.pod_groups import PodGroupExplanation, PodGroupList
from berthd.model.replies.pods import PendingList, PodExplanation
from berthd.model.replies.queues import QueueExplanation, QueueList

_KINDS = {"pod": "pod", "pods": "pod", "po": "pod", "node": "node", "nodes": "node", "no": "node"}
_KINDS |= dict.fromkeys(("queue", "queues", "q", "elasticquota", "eq"), "queue")
_KINDS |= dict.fromkeys(("podgroup", "podgroups", "pg", "gang"), "podgroup")
_COMPLETION_SECONDS = 2.0
_SAFE_IN_A_SHELL = re.compile(r"[A-Za-z0-9._/-]+")


def _complete_name(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Offer the daemon's nodes, its queues, its gangs or its pending pods."""
    given, names = context.params, []
    with suppress(BadInput):
        options = ClientOptions(**{key: given[key] for key in ClientOptions.__dataclass_fields__})
        client, namespace = DaemonClient(options, _COMPLETION_SECONDS), given["namespace"] or ""
        if _KINDS.get(given["kind"]) == "node":
            names = [node.name for node in client.get(path_of("nodes"), NodeList).items]
        elif _KINDS.get(given["kind"]) == "queue":
            names = [queue.path for queue in client.get(path_of("queues"), QueueList).items]
        elif _KINDS.get(given["kind"]) == "podgroup":
            groups = client.get(path_of("podgroups"), PodGroupList, {"namespace": namespace}).items
            names = [group.name.removeprefix(f"{namespace}/") for group in groups]
        else:
            pods = client.get(path_of("pending"), PendingList, {"namespace": namespace}).items
            names = [pod.pod.removeprefix(f"{namespace}/") for pod in pods]
    return [name for name in names if name.startswith(typed) and _SAFE_IN_A_SHELL.fullmatch(name)]


@click.command()
@click.argument(
    "kind", metavar="pod|podgroup|node|queue", shell_complete=completing("pod", "podgroup", "node", "queue")
)
@click.argument("name", required=False, shell_complete=_complete_name)
@click.option("-n", "--namespace", help="The namespace of a pod or PodGroup whose NAME has none; by default `default`.")
@output_option
@source_options
def explain(kind: str, name: str | None, namespace: str | None, output: str | None, **options: Any) -> None:
    """Say why a pod or gang waits, why a pod was evicted, or how a node's or queue's figures come about.

    NAME is a node's name, a queue's path or name, or a pod's or PodGroup's NAMESPACE/NAME or NAME.

    \b
    Examples:
      # Ask the daemon
      berthd explain pod shop/web-0
      # A gang's members, the domains tried, and its reservation
      berthd explain podgroup ml/train
      # Every term of a node's batch figure, and its NUMA zones
      berthd explain node worker-1
      # A queue's demand and share, its loans, and who would be reclaimed first
      berthd explain queue root.research
      # Read a cluster, with no daemon
      berthd explain pod web-0 -n shop --kubeconfig ~/.kube/config
      # Read saved objects
      berthd explain pod shop/web-0 -f cluster.json --config berthd.toml
    """
    kind, name = _subject(kind, name, namespace)
    source = open_source(SourceOptions(**options))
    answer = {"pod": source.pod, "node": source.node, "queue": source.queue, "podgroup": source.pod_group}[kind](name)
    if output in ("json", "yaml"):
        print_document(answer, output)
    elif isinstance(answer, PodExplanation):
        show_pod(answer, source.now, output == "wide")
    elif isinstance(answer, PodGroupExplanation):
        show_pod_group(answer, source.now, output == "wide")
    elif isinstance(answer, QueueExplanation):
        show_queue(answer, output == "wide")
    elif isinstance(answer, NodeExplanation):
        show_node(answer, source.now, output == "wide")


def _subject(given_kind: str, given_name: str | None, given_namespace: str | None) -> tuple[str, str]:
    """Return the kind and the object's key. kubectl's form `pod/NAME` is accepted too."""
    word, name = (given_kind, given_name) if given_name is not None else given_kind.partition("/")[::2]
    kind = _KINDS.get(word.lower())
    if kind is None:
        raise BadInput(
            f"cannot explain {quoted(given_kind)}; say `explain pod NAMESPACE/NAME`, or podgroup, node or queue"
        )
    if kind == "queue" and name:
        return kind, name
    namespace, slash, last = name.rpartition("/")
    if not last or "/" in namespace or (slash and (kind == "node" or not namespace)):
        wanted = "NAMESPACE/NAME" if kind in ("pod", "podgroup") else "NAME"
        raise BadInput(f"explain {kind} needs a {wanted}" + (f", not {quoted(name)}" if name else ""))
    if namespace and given_namespace not in (None, namespace):
        raise BadInput(f"{quoted(name)} is not in the namespace {quoted(given_namespace)} that -n gives")
    return kind, name if kind == "node" or namespace else f"{given_namespace or 'default'}/{name}"
