"""`berthd agent` reports a node's use and topology, and limits its batch pods."""

import logging
import os
import re
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import click
import msgspec

from berthd.agent.batch_pods import KnownBatchPods, batch_pods_path
from berthd.agent.burst import Burster, burst_journal_path
from berthd.agent.enforce import journal_path, open_enforcer
from berthd.agent.files import Roots
from berthd.agent.kubelet import Kubelet
from berthd.agent.node import UNTIL_TOLD, LocalNode
from berthd.cli.commands import DIRECTORY, FILE, refuse_together
from berthd.cli.logs import start_logging
from berthd.model.formats.errors import BadInput, printable, quoted

log = logging.getLogger(__name__)

_PRINT_SAMPLE_SECONDS = 1.0
_EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, readable=False)
_NODE_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*")


@click.command()
@click.option("--node", "node_name", metavar="NAME", help="This node's name in the cluster.")
@click.option(
    "--server", multiple=True, metavar="URL", help="A daemon to push to, at each of its addresses. Repeatable."
)
@click.option("--print", "print_only", is_flag=True, help="Write one report to stdout as a JSON List, and exit.")
@click.option(
    "--enforce/--no-enforce", help="Also set and keep batch pods' CPU and memory limits. The last of the two counts."
)
@click.option("--undo", is_flag=True, help="Put back whatever --enforce changed, and exit.")
@click.option("--token-file", type=FILE, help="A bearer token. Credentials are read again for every push.")
@click.option("--ca-file", type=FILE, help="The authorities to trust instead of the system's.")
@click.option("--cert-file", type=FILE, help="A client certificate.")
@click.option("--key-file", type=FILE, help="Its key, unless the certificate's file holds it.")
@click.option("--root", type=_EXISTING_DIRECTORY, default="/", help="Put before each default below.")
@click.option("--proc-root", type=_EXISTING_DIRECTORY, help="Default: /proc.")
@click.option("--sys-root", type=_EXISTING_DIRECTORY, help="Default: /sys.")
@click.option("--cgroup-root", type=_EXISTING_DIRECTORY, help="Where cgroups are mounted. Default: /sys/fs/cgroup.")
# The kubelet's files need not exist yet, since the agent may start before the kubelet does.
@click.option("--kubelet-root", type=DIRECTORY, help="Default: the kubelet's --root-dir, or /var/lib/kubelet.")
@click.option("--kubelet-config", type=FILE, help="Default: the kubelet's --config, or config.yaml in its root.")
@click.option("--pod-logs-root", type=DIRECTORY, help="Default: the kubelet's podLogsDir, or /var/log/pods.")
@click.option(
    "--state-dir", type=DIRECTORY, help="For all of its state. Default: /run/berthd-agent and /var/lib/berthd-agent."
)
def agent(
    node_name: str | None, server: Sequence[str], print_only: bool, enforce: bool, undo: bool, **paths: Any
) -> int:
    """Run the node agent.

    \b
    Examples:
      # Report to a daemon
      berthd agent --node worker-1 --server https://control-1:8713
      # Print one report
      berthd agent --node worker-1 --print
    """
    refuse_together(print=print_only, enforce=enforce, undo=undo)
    start_logging("text", "info")
    roots = _roots(paths)
    state_directory = paths["state_dir"] or roots.on_host("/run/berthd-agent")
    lasting_directory = paths["state_dir"] or roots.on_host("/var/lib/berthd-agent")
    if undo:
        return _undo(roots, state_directory, lasting_directory)
    if node_name is None:
        raise BadInput("--node is missing; give this node's name in the cluster")
    if not _NODE_NAME.fullmatch(node_name.lower()):
        raise BadInput(f"--node: {quoted(node_name)} is not a node's name (letters, digits, - and .)")
    node = LocalNode(node_name.lower(), roots)  # the kubelet also lower-cases a host's name
    if print_only:
        _print(node)
    else:
        _serve(node, server, enforce, paths, state_directory, lasting_directory)
    return 0


def _roots(paths: dict[str, Any]) -> Roots:
    sys_root = paths["sys_root"] or os.path.join(paths["root"], "sys")
    return Roots(
        host=paths["root"],
        proc=paths["proc_root"] or os.path.join(paths["root"], "proc"),
        sys=sys_root,
        cgroup=paths["cgroup_root"] or os.path.join(sys_root, "fs/cgroup"),
        pod_logs=paths["pod_logs_root"],
        kubelet=paths["kubelet_root"],
        kubelet_config=paths["kubelet_config"],
    )


def _print(node: LocalNode) -> None:
    for pause_seconds in (0, _PRINT_SAMPLE_SECONDS):
        time.sleep(pause_seconds)
        node.refresh(time.monotonic())
        node.measure(time.monotonic(), UNTIL_TOLD)
    for lack in node.lacks:
        log.warning("lacking %s", printable(lack))
    report = node.report(with_usage=True, wall_offset_seconds=time.time() - time.monotonic())
    sys.stdout.write(msgspec.json.format(report).decode() + "\n")


def _undo(roots: Roots, state_directory: str, lasting_directory: str) -> int:
    if not (os.path.exists(journal_path(state_directory)) or os.path.exists(burst_journal_path(state_directory))):
        if roots.host != "/" and not os.path.isdir(state_directory):
            raise BadInput(f"{state_directory} is not there, so the limits are unknown; mount it, or give --state-dir")
        Path(batch_pods_path(lasting_directory)).unlink(missing_ok=True)
        print(f"Nothing to undo: {printable(state_directory)} records no limits.")
        return 0
    kubelet = Kubelet(roots)
    kubelet.refresh(time.monotonic())
    with open_enforcer(state_directory) as enforcer:
        outcome = enforcer.undo(kubelet.cgroups, kubelet.pods())
        outcome.failures += Burster(state_directory).apply(kubelet.cgroups, kubelet.pods(), (), 1.0)
        Path(batch_pods_path(lasting_directory)).unlink(missing_ok=True)
    for failure in outcome.failures:
        log.error("cannot restore %s", printable(failure))
    print(f"Settings restored: {outcome.written}. Failed: {len(outcome.failures)}.")
    return 1 if outcome.failures else 0


def _serve(
    node: LocalNode,
    urls: Sequence[str],
    enforce: bool,
    paths: dict[str, Any],
    state_directory: str,
    lasting_directory: str,
) -> None:
    import anyio

    from berthd.agent.push import parse_server
    from berthd.agent.service import Agent, serve
    from berthd.model.formats.credentials import ClientCredentials
    from berthd.model.policy.server import is_loopback
    from berthd.service.notify import Notifier

    token_file, ca_file, cert_file, key_file = (paths[f"{name}_file"] for name in ("token", "ca", "cert", "key"))
    if not urls:
        raise BadInput("give --server URL to push reports, or --print to see one")
    if key_file and not cert_file:
        raise BadInput("--key-file needs --cert-file")
    servers = list(dict.fromkeys(map(parse_server, urls)))
    credentials = ClientCredentials(token_file, ca_file, cert_file, key_file)
    credentials.headers()
    if ca_file or cert_file:
        credentials.tls_context()
    for url in servers:
        if url.scheme == "http" and not is_loopback(url.host or "") and (token_file or enforce):
            log.warning("%s is not encrypted: others on the network can read the token and forge limits", url)
    if not enforce and os.path.exists(journal_path(state_directory)):
        log.warning("limits from an earlier --enforce are still in force; `berthd agent --undo` lifts them")
    with open_enforcer(state_directory) if enforce else nullcontext() as enforcer:
        burster = Burster(state_directory) if enforce else None
        running = Agent(node, enforcer, KnownBatchPods(lasting_directory) if enforce else None, burster)
        say_ready = partial(Notifier(os.environ).send, "READY=1")
        anyio.run(serve, running, servers, credentials, say_ready, backend_options={"use_uvloop": True})
