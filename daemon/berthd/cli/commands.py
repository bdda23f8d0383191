"""The table of commands. Each has a module with `configure(parser)` and `run(args)`."""

import argparse
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple, NoReturn

from berthd.model.formats.errors import BadInput, suggestion


class Command(NamedTuple):
    group: str
    summary: str
    examples: tuple[tuple[str, str], ...]
    """What each is for, and what to type."""


_ASK, _RUN, _CHANGE, _OTHER = "Look and ask", "Run", "Change the cluster", "Other"

COMMANDS = {
    "status": Command(
        _ASK,
        "show the daemon's role, problems and totals",
        (("The daemon on this machine", "status"), ("Another one", "status --server https://control-1:8713")),
    ),
    "get": Command(
        _ASK,
        "list nodes, queues, pending pods, preemptions, moves or events",
        (
            ("What waits in one namespace, and why", "get pending -n shop"),
            ("One pool's requested, used and batch capacity", "get nodes -l pool=general -o wide"),
            ("Follow events", "get events --watch"),
        ),
    ),
    "explain": Command(
        _ASK,
        "say why a pod waits or was evicted, or how a node's batch figure comes about",
        (
            ("Ask the daemon", "explain pod shop/web-0"),
            ("Every term of a node's batch figure, and its NUMA zones", "explain node worker-1"),
            ("Read a cluster, with no daemon", "explain pod web-0 -n shop --kubeconfig ~/.kube/config"),
            ("Read saved objects", "explain pod shop/web-0 -f cluster.json --config berthd.toml"),
        ),
    ),
    "plan": Command(
        _ASK,
        "show what one pass of every planner would do, or what a change would alter",
        (
            ("From saved objects", "plan cluster.json --config berthd.toml"),
            ("Where a node's pods would go", "plan --kubeconfig ~/.kube/config --drain worker-1"),
            ("Whether a Deployment fits with two more nodes", "plan cluster.json --add web.yaml --add-node worker-1=2"),
            ("What another policy would change", "plan cluster.json --config berthd.toml --compare new.toml"),
        ),
    ),
    "replay": Command(
        _ASK,
        "try a batch policy on recorded usage",
        (("Compare thresholds, with a plot", "replay usage.csv --node-size 32,128Gi --plot result.svg"),),
    ),
    "check-config": Command(
        _ASK, "validate a policy file and the files that it names", (("Before a reload", "check-config berthd.toml"),)
    ),
    "demo": Command(
        _RUN,
        "run the daemon on a simulated cluster through a short story",
        (("Stay up afterwards, for the status page and the other commands", "demo --keep-running"),),
    ),
    "serve": Command(
        _RUN,
        "run the daemon",
        (
            ("On the cluster that the policy names", "serve --config berthd.toml"),
            ("Decide everything and write nothing", "serve --config berthd.toml --dry-run"),
        ),
    ),
    "agent": Command(
        _RUN,
        "run the node agent",
        (
            ("Report to a daemon", "agent --node worker-1 --server https://control-1:8713"),
            ("Print one report", "agent --node worker-1 --print"),
        ),
    ),
    "reschedule": Command(_CHANGE, "run a rescheduling policy now", (("The policy named pack", "reschedule pack"),)),
    "cleanup": Command(
        _CHANGE, "remove what berthd wrote to a cluster", (("After stopping berthd", "cleanup --config berthd.toml"),)
    ),
    "completion": Command(
        _OTHER,
        "print a script that completes commands, options and names",
        (("For bash", "completion bash > ~/.local/share/bash-completion/completions/berthd"),),
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hint = ""
        if message.startswith("unrecognized arguments: -"):
            hint = suggestion(message.split()[2].partition("=")[0], self._option_string_actions)
        raise BadInput(message + (hint or f"; see {self.prog} --help"))


def load(name: str) -> tuple[argparse.ArgumentParser, Callable[[argparse.Namespace], int]]:
    command = COMMANDS[name]
    examples = "\n".join(f"  # {purpose}\n  berthd {words}" for purpose, words in command.examples)
    parser = _Parser(
        prog=f"berthd {name}",
        description=f"{command.summary[0].upper()}{command.summary[1:]}.",
        epilog=f"examples:\n{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # an abbreviation in a script would break when an option is added
    )
    module = import_module(f"berthd.cli.{name.replace('-', '_')}")
    module.configure(parser)
    return parser, module.run


def overview() -> str:
    lines = [
        "usage: berthd COMMAND [options]",
        "",
        "berthd lets latency-sensitive and batch workloads share Kubernetes nodes.",
    ]
    for group in (_ASK, _RUN, _CHANGE, _OTHER):
        lines += ["", f"{group}:"]
        lines += [f"  {name:<14}{each.summary}" for name, each in COMMANDS.items() if each.group == group]
    lines += [
        f"  {'--version':<14}print the version",
        "",
        "Start with `berthd demo`. `berthd COMMAND --help` has examples.",
    ]
    return "\n".join(lines)
