"""Chooses where answers come from: a daemon, or its functions run here on files or on one listing of a cluster."""

import time
from dataclasses import dataclass
from typing import Protocol

import click
from click.core import ParameterSource

from berthd.cli.client import ClientOptions, Command, DaemonClient, Reply, client_options, path_of
from berthd.cli.commands import FILE
from berthd.cli.render.lists import TableLayout
from berthd.cli.render.terminal import progress
from berthd.model.formats.errors import BadInput
from berthd.model.replies import Answer
from berthd.model.replies.nodes import NodeExplanation
from berthd.model.replies.plans import ClusterPlan
from berthd.model.replies.pod_groups import PodGroupExplanation
from berthd.model.replies.pods import PodExplanation
from berthd.model.replies.queues import QueueExplanation


class Source(Protocol):
    @property
    def now(self) -> float: ...

    def plan(self) -> ClusterPlan: ...

    def pod(self, key: str) -> PodExplanation: ...

    def node(self, name: str) -> NodeExplanation: ...

    def queue(self, name: str) -> QueueExplanation: ...
    def pod_group(self, key: str) -> PodGroupExplanation: ...

    def listing(self, layout: TableLayout, namespace: str, selector: str, after: str) -> Answer: ...


@dataclass(frozen=True, kw_only=True)
class SourceOptions(ClientOptions):
    """The values of `source_options`."""

    filename: tuple[str, ...]
    kubeconfig: str | None
    context: str | None
    config: str | None
    now: str | None

    def asks_daemon(self) -> bool:
        """Return whether the answer comes from a daemon. Raises `BadInput` if the options name two sources."""
        local = {"files": self.filename, "--kubeconfig": self.kubeconfig, "--context": self.context}
        given = [name for name, value in local.items() if value]
        # BERTHD_SERVER is only a default, so it conflicts with nothing.
        names_server = click.get_current_context().get_parameter_source("server") is ParameterSource.COMMANDLINE
        if names_server and given:
            raise BadInput(f"give either --server or {given[0]}, not both")
        if self.filename and len(given) > 1:
            raise BadInput(f"give either files or {given[1]}, not both")
        if not given and (names_server or not self.config) and (self.config or self.now):
            raise BadInput("a daemon has its own policy and clock; --config and --now go with files or --kubeconfig")
        return not given and not self.config


def source_options(command: Command) -> Command:
    """Add the options that choose between a daemon, a cluster and files."""
    for option in (
        client_options,
        click.option("--now", metavar="RFC3339", help="Without a daemon: the time to decide at."),
        click.option("--config", type=FILE, help="Without a daemon: the policy. Alone, it also names the cluster."),
        click.option("--context", metavar="NAME", help="A context of that file, $KUBECONFIG or ~/.kube/config."),
        click.option("--kubeconfig", type=FILE, help="Read this cluster once, instead of asking a daemon."),
        click.option(
            "-f",
            "--filename",
            type=click.Path(readable=False),
            multiple=True,
            help="Read objects from this JSON or YAML file or folder instead. - is stdin. Repeatable.",
        ),
    ):
        option(command)
    return command


def open_source(options: SourceOptions) -> Source:
    if options.asks_daemon():
        return _Daemon(DaemonClient(options))
    from berthd.cli.local import Local

    return Local(options)


class _Daemon:
    def __init__(self, client: DaemonClient) -> None:
        self._client = client

    @property
    def now(self) -> float:
        return time.time()

    def plan(self) -> ClusterPlan:
        return self._wait_for(path_of("plan"), ClusterPlan)

    def pod(self, key: str) -> PodExplanation:
        return self._wait_for(path_of("pods", *key.split("/")), PodExplanation)

    def node(self, name: str) -> NodeExplanation:
        return self._wait_for(path_of("nodes", name), NodeExplanation)

    def queue(self, name: str) -> QueueExplanation:
        return self._wait_for(path_of("queues", name), QueueExplanation)

    def pod_group(self, key: str) -> PodGroupExplanation:
        return self._wait_for(path_of("podgroups", *key.split("/")), PodGroupExplanation)

    def listing(self, layout: TableLayout, namespace: str, selector: str, after: str) -> Answer:
        query = {"namespace": namespace, "labelSelector": selector, "after": after}
        return self._client.get(path_of(layout.route), layout.reply, query)

    def _wait_for(self, path: str, shape: type[Reply]) -> Reply:
        with progress(f"Asking {self._client.url}"):
            return self._client.get(path, shape)
