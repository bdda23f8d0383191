"""`berthd agent`: report a node's use and topology, and limit its batch pods."""

import argparse
import ipaddress
import logging
import os
import re
import sys
import time
from contextlib import nullcontext

import msgspec

from berthd.agent.enforce import journal_path, open_enforcer
from berthd.agent.files import Roots
from berthd.agent.kubelet import Kubelet
from berthd.agent.node import UNTIL_TOLD, LocalNode
from berthd.model.formats.errors import BadInput, printable, quoted

log = logging.getLogger(__name__)

_PRINT_SAMPLE_SECONDS = 1.0
_NODE_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--node", metavar="NAME", help="this node's name in the cluster")
    parser.add_argument(
        "--server",
        metavar="URL",
        action="append",
        default=[],
        help="a daemon to push to, at every address of its name; repeatable",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--print", action="store_true", help="write one report to stdout as a JSON List, and exit")
    mode.add_argument("--enforce", action="store_true", help="also set and keep batch pods' CPU and memory limits")
    mode.add_argument("--undo", action="store_true", help="put back whatever --enforce changed, and exit")

    credentials = parser.add_argument_group("credentials, read again for every push")
    credentials.add_argument("--token-file", metavar="FILE", help="a bearer token")
    credentials.add_argument("--ca-file", metavar="FILE", help="the authorities to trust instead of the system's")
    credentials.add_argument("--cert-file", metavar="FILE", help="a client certificate")
    credentials.add_argument("--key-file", metavar="FILE", help="its key, unless the certificate's file holds it")

    roots = parser.add_argument_group("where the node's files are")
    roots.add_argument("--root", metavar="DIR", default="/", help="put before each default below (default: /)")
    roots.add_argument("--proc-root", metavar="DIR", help="default: /proc")
    roots.add_argument("--sys-root", metavar="DIR", help="default: /sys")
    roots.add_argument("--cgroup-root", metavar="DIR", help="where cgroups are mounted (default: /sys/fs/cgroup)")
    roots.add_argument("--kubelet-root", metavar="DIR", help="default: the kubelet's --root-dir, or /var/lib/kubelet")
    roots.add_argument(
        "--kubelet-config", metavar="FILE", help="default: the kubelet's --config, or config.yaml in its root"
    )
    roots.add_argument("--pod-logs-root", metavar="DIR", help="default: the kubelet's podLogsDir, or /var/log/pods")
    roots.add_argument("--state-dir", metavar="DIR", help="for what --undo needs (default: /run/berthd-agent)")


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    roots = _roots(args)
    state_directory = args.state_dir or roots.on_host("/run/berthd-agent")
    if args.undo:
        return _undo(roots, state_directory)
    if args.node is None:
        raise BadInput("--node is missing; give this node's name in the cluster")
    name = args.node.lower()  # as the kubelet does with a host's name
    if not _NODE_NAME.fullmatch(name):
        raise BadInput(f"--node: {quoted(args.node)} is not a node's name (letters, digits, - and .)")
    node = LocalNode(name, roots)
    if args.print:
        _print(node)
    else:
        _serve(node, args, state_directory)
    return 0


def _roots(args: argparse.Namespace) -> Roots:
    """Where the kubelet's files should be is not checked: the agent may well start before the kubelet does."""
    for flag in ("root", "proc_root", "sys_root", "cgroup_root"):
        if (path := getattr(args, flag)) is not None and not os.path.isdir(path):
            raise BadInput(f"--{flag.replace('_', '-')}: {quoted(path)} is not a directory")
    sys_root = args.sys_root or os.path.join(args.root, "sys")
    return Roots(
        host=args.root,
        proc=args.proc_root or os.path.join(args.root, "proc"),
        sys=sys_root,
        cgroup=args.cgroup_root or os.path.join(sys_root, "fs/cgroup"),
        pod_logs=args.pod_logs_root,
        kubelet=args.kubelet_root,
        kubelet_config=args.kubelet_config,
    )


def _print(node: LocalNode) -> None:
    for pause_seconds in (0, _PRINT_SAMPLE_SECONDS):
        time.sleep(pause_seconds)
        node.look(time.monotonic())
        node.measure(time.monotonic(), UNTIL_TOLD)
    for lack in node.lacks:
        log.warning("lacking %s", printable(lack))
    report = node.report(with_usage=True, wall_offset_seconds=time.time() - time.monotonic())
    sys.stdout.write(msgspec.json.format(report).decode() + "\n")


def _undo(roots: Roots, state_directory: str) -> int:
    if not os.path.exists(journal_path(state_directory)):
        print(f"Nothing to undo: {printable(state_directory)} records no limits.")
        return 0
    kubelet = Kubelet(roots)
    kubelet.refresh(time.monotonic())
    with open_enforcer(state_directory) as enforcer:
        outcome = enforcer.undo(kubelet.cgroups, kubelet.pods())
    for failure in outcome.failures:
        log.error("cannot restore %s", printable(failure))
    print(f"Settings restored: {outcome.written}. Failed: {len(outcome.failures)}.")
    return 1 if outcome.failures else 0


def _serve(node: LocalNode, args: argparse.Namespace, state_directory: str) -> None:
    import anyio

    from berthd.agent.credentials import AgentCredentials
    from berthd.agent.push import parse_server
    from berthd.agent.service import Agent, serve

    if not args.server:
        raise BadInput("give --server URL to push reports, or --print to see one")
    if args.key_file and not args.cert_file:
        raise BadInput("--key-file needs --cert-file")
    servers = list(dict.fromkeys(map(parse_server, args.server)))
    credentials = AgentCredentials(args.token_file, args.ca_file, args.cert_file, args.key_file)
    credentials.headers()
    if args.ca_file or args.cert_file:
        credentials.tls_context()
    for url in servers:
        if url.scheme == "http" and not _is_loopback(url.host or "") and (args.token_file or args.enforce):
            log.warning("%s is not encrypted: others on the network can read the token and forge limits", url)
    if not args.enforce and os.path.exists(journal_path(state_directory)):
        log.warning("limits from an earlier --enforce are still in force; `berthd agent --undo` lifts them")
    with open_enforcer(state_directory) if args.enforce else nullcontext() as enforcer:
        anyio.run(serve, Agent(node, enforcer), servers, credentials, backend_options={"use_uvloop": True})


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
