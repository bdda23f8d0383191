"""`kubectl berthd` runs berthd's commands on kubectl's current context.

It asks the cluster's own daemon, through `kubectl port-forward` and with a short-lived token of the account
berthd-reader. Where there is none, and for a what-if, it reads the cluster once, with the installed policy.
"""

import os
import re
import signal
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

import click
from click.core import ParameterSource

from berthd.cli.commands import COMMANDS, berthd
from berthd.cli.installation import HeldLease, Installation, find_installation, list_objects
from berthd.cli.main import main, run_command
from berthd.cli.reading import on_cluster
from berthd.cli.render.terminal import warn
from berthd.cluster.port import Cluster
from berthd.model.formats.errors import BadInput
from berthd.model.policy.base import FilePath
from berthd.model.policy.cluster import ClusterSection
from berthd.model.policy.load import load_policy

_KUBECTL_OPTIONS = ("--kubeconfig", "--context")
_OWN_SOURCES = {"server", "filename", "files"}
_WORKED_OUT_HERE = {"config", "now", "drain", "add_node", "add", "compare"}
_FORWARDING = re.compile(r"Forwarding from (127\.0\.0\.1:\d+) ")


def plugin_main(arguments: Sequence[str] | None = None) -> int:
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the forwarded port and the credentials go too
        signal.signal(number, signal.default_int_handler)
    return main(arguments, _run_as_plugin)


def _run_as_plugin(words: list[str]) -> int:
    own_words, kubectl_flags = _without_kubectl_options(words)
    accepted, given = _options_of(own_words)
    is_doctor, can_read_cluster = "service_account" in accepted, "kubeconfig" in accepted
    wants_daemon = is_doctor or not given & _WORKED_OUT_HERE
    if wants_daemon and os.environ.get("BERTHD_SERVER") and not kubectl_flags:
        given.add("server")
    if "server" not in accepted or given & _OWN_SOURCES:
        return run_command(words)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="berthd-")))
        (policy_folder := folder / "policy").mkdir()
        kubeconfig, installation, daemon_flags = folder / "kubeconfig", None, []
        try:
            # kubectl merges the files in $KUBECONFIG, so it is asked for the one context.
            kubeconfig.write_text(_kubectl(*kubectl_flags, "config", "view", "--minify", "--flatten"), "utf-8")
        except BadInput as error:
            if kubectl_flags:
                raise
            warn(f"{error}; going on as `berthd` would")
            return run_command(words)
        try:
            installation, replica = _find_daemon(kubeconfig)
            if wants_daemon:
                port = load_policy(installation.save_policy(policy_folder)).server.address[1]
                daemon_flags = _connect(stack, kubectl_flags, installation.namespace, replica, port, folder)
        except BadInput as error:
            if not can_read_cluster:
                raise BadInput(f"{error}; for a daemon outside the cluster, give --server") from None
            if installation or not (is_doctor or "config" in given):
                policy = "without its agents' reports" if installation else "with the default policy"
                warn(f"{error}; reading the cluster instead, {policy}")
        if daemon_flags and not is_doctor:
            return run_command([*own_words, *daemon_flags])
        if installation and "config" not in given and not is_doctor:
            own_words += ["--config", installation.save_policy(policy_folder)]
        return run_command([*own_words, *daemon_flags, "--kubeconfig", str(kubeconfig)])


def _without_kubectl_options(words: list[str]) -> tuple[list[str], list[str]]:
    """Split off the options that choose the cluster."""
    own, kubectl, remaining = list[str](), list[str](), iter(words)
    for word in remaining:
        if word in _KUBECTL_OPTIONS:
            if (value := next(remaining, None)) is None:
                raise BadInput(f"{word} needs a value")
            kubectl.append(f"{word}={value}")
        else:
            (kubectl if word.partition("=")[0] in _KUBECTL_OPTIONS else own).append(word)
    return own, kubectl


def _options_of(words: list[str]) -> tuple[set[str], set[str]]:
    """Return the names of the options that the command has, and of those that are given. Help has none."""
    name = next((word for word in words if word in COMMANDS), "")
    if not name or words[0] == "help" or {"-h", "--help"}.intersection(words):
        return set(), set()
    command = berthd.get_command(click.Context(berthd), name)
    assert command
    arguments = [*words[: words.index(name)], *words[words.index(name) + 1 :]]
    context = command.make_context(name, arguments, resilient_parsing=True)
    sources = {parameter: context.get_parameter_source(parameter) for parameter in context.params}
    typed = {key for key, source in sources.items() if source is ParameterSource.COMMANDLINE and context.params[key]}
    return set(sources), typed


def _kubectl(*arguments: str) -> str:
    done = subprocess.run(["kubectl", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise BadInput(f"kubectl: {done.stderr.strip().removeprefix('error: ')}")
    return done.stdout


def _find_daemon(kubeconfig: Path) -> tuple[Installation, str]:
    """Return the installation, and the replica to ask: the leader, or else any that is ready, or else nothing."""

    async def find(cluster: Cluster) -> tuple[Installation, str]:
        if (installation := await find_installation(cluster)) is None:
            raise BadInput("this cluster has no Deployment of berthd")
        ready = [pod.metadata.name for pod in installation.replicas if not pod.why_not_ready]
        leases = await list_objects(cluster, "coordination.k8s.io/v1", "leases", HeldLease, installation.namespace)
        holders = {lease.spec.holder_identity.rpartition("_")[0] for lease in leases}
        return installation, min(ready, key=lambda name: name not in holders, default="")

    return on_cluster(ClusterSection(FilePath(kubeconfig)), find)


def _connect(stack: ExitStack, flags: list[str], namespace: str, replica: str, port: int, folder: Path) -> list[str]:
    """Forward a port to the replica until the stack closes, and return the options that reach it."""
    if not replica:
        raise BadInput(f"no replica of {namespace}/berthd is ready")
    flags, token_path, log_path = [*flags, f"--namespace={namespace}"], folder / "token", folder / "port-forward.log"
    token_path.write_text(_kubectl(*flags, "create", "token", "berthd-reader", "--audience=berthd"))
    command = ["kubectl", *flags, "port-forward", "--address=127.0.0.1", f"pod/{replica}", f":{port}"]
    log = stack.enter_context(log_path.open("w"))
    forwarder = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True))
    stack.callback(forwarder.terminate)
    assert forwarder.stdout
    if not (forwarding := _FORWARDING.match(forwarder.stdout.readline())):
        raise BadInput(f"kubectl port-forward: {log_path.read_text().strip().removeprefix('error: ')}")
    # It prints a line for each connection, and would block once the pipe is full.
    (reader := Thread(target=forwarder.stdout.read, daemon=True)).start()
    stack.callback(reader.join)
    stack.callback(forwarder.terminate)
    return ["--server", f"http://{forwarding[1]}", "--token-file", str(token_path)]
