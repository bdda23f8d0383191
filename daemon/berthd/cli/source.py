"""Where answers come from: a daemon, or the same functions run here on files or on one listing of a cluster."""

import argparse
import time
from typing import Protocol

from berthd.cli.client import DaemonClient, add_client_options, path_of
from berthd.cli.render.terminal import Json, progress
from berthd.model.formats.errors import BadInput


class Source(Protocol):
    @property
    def now(self) -> float: ...

    def plan(self) -> Json: ...

    def pod(self, key: str) -> Json: ...

    def node(self, name: str) -> Json: ...

    def listing(self, what: str, namespace: str, selector: str, after: str = "") -> Json: ...


def add_source_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("to answer without a daemon")
    group.add_argument(
        "-f",
        "--filename",
        action="append",
        default=[],
        metavar="FILE",
        help="objects from `kubectl get -o json` or `-o yaml`, or a folder of such files; - is stdin; repeatable",
    )
    group.add_argument("--kubeconfig", metavar="FILE", help="read this cluster, once; nothing is written")
    group.add_argument("--context", metavar="NAME", help="a context of that file, $KUBECONFIG or ~/.kube/config")
    group.add_argument("--config", metavar="FILE", help="the policy; alone, it also names the cluster to read")
    group.add_argument("--now", metavar="RFC3339", help="the time to decide at (default: the present)")
    add_client_options(parser)


def add_output_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", choices=("json", "yaml", "wide"), help="wide is text with nothing left out")


def asks_daemon(args: argparse.Namespace) -> bool:
    local = {"files": args.filename, "--kubeconfig": args.kubeconfig, "--context": args.context}
    given = [name for name, value in local.items() if value]
    if args.server and given:
        raise BadInput(f"give either --server or {given[0]}, not both")
    if args.filename and len(given) > 1:
        raise BadInput(f"give either files or {given[1]}, not both")
    if not given and (args.server or not args.config) and (args.config or args.now):
        raise BadInput("a daemon has its own policy and clock; --config and --now go with files or --kubeconfig")
    return not given and not args.config


def open_source(args: argparse.Namespace) -> Source:
    if asks_daemon(args):
        return _Daemon(DaemonClient(args))
    from berthd.cli.local import Local

    return Local(args)


class _Daemon:
    def __init__(self, client: DaemonClient) -> None:
        self._client = client

    @property
    def now(self) -> float:
        return time.time()

    def plan(self) -> Json:
        return self._wait_for(path_of("plan"))

    def pod(self, key: str) -> Json:
        return self._wait_for(path_of("pods", *key.split("/")))

    def node(self, name: str) -> Json:
        return self._wait_for(path_of("nodes", name))

    def listing(self, what: str, namespace: str, selector: str, after: str = "") -> Json:
        listed: Json = self._client.get(
            path_of(what), {"namespace": namespace, "labelSelector": selector, "after": after}
        )
        return listed

    def _wait_for(self, path: str) -> Json:
        with progress(f"Asking {self._client.url}"):
            answer: Json = self._client.get(path)
            return answer
