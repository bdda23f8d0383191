"""The table of commands. To add one, list it here and define a click command of that name in `cli/NAME.py`."""

import re
from collections.abc import Callable
from importlib import import_module

import click
from click.shell_completion import CompletionItem

from berthd import __version__
from berthd.model.formats.errors import BadInput, quoted, suggestion

_SECTIONS = {
    "Look and ask": {
        "status": "show the daemon's role, problems and totals",
        "get": "list nodes, queues, pending pods, preemptions, moves or events",
        "explain": "say why a pod waits or was evicted, or a node offers little",
        "plan": "show what berthd would do, or what a change would alter",
        "replay": "try a batch policy on recorded usage",
        "check-config": "validate a policy file and the files that it names",
        "doctor": "check a cluster for what stands in berthd's way",
    },
    "Run": {
        "demo": "run the daemon on a simulated cluster through a short story",
        "serve": "run the daemon",
        "agent": "run the node agent",
    },
    "Change the cluster": {
        "reschedule": "run a rescheduling policy now",
        "cleanup": "remove what berthd wrote to a cluster",
    },
    "Other": {
        "completion": "print a script that completes commands, options and names",
    },
}
COMMANDS = {name: summary for section in _SECTIONS.values() for name, summary in section.items()}

FILE = click.Path(dir_okay=False, readable=False)
"""The type of an option that names a file. It makes shells complete paths; the file's reader reports any fault."""
DIRECTORY = click.Path(file_okay=False, readable=False)

output_option = click.option(
    "-o", "--output", type=click.Choice(("json", "yaml", "wide")), help="wide is text with nothing left out."
)


def completing(*words: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Return a `shell_complete` function that offers these words, for an argument that also takes short forms."""
    return lambda context, parameter, typed: [word for word in words if word.startswith(typed)]


def refuse_together(**given: object) -> None:
    """Raise a usage error if more than one of these options has a value."""
    flags = [f"--{name.replace('_', '-')}" for name, value in given.items() if value]
    if len(flags) > 1:
        raise BadInput(f"give either {flags[0]} or {flags[1]}, not both")


class _LazyGroup(click.Group):
    """Imports only the module of the command that runs, so that each command starts quickly."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            python_name = cmd_name.replace("-", "_")
            command: click.Command = getattr(import_module(f"berthd.cli.{python_name}"), python_name)
            return command
        if ctx.resilient_parsing:
            return None
        near = "; did you mean explain?" if cmd_name == "describe" else suggestion(cmd_name, COMMANDS)
        raise BadInput(f"unknown command {quoted(cmd_name)}{near or '; see berthd --help'}")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Accept kubectl's habits too: `help COMMAND`, `version`, `-o=json`, and options before the command."""
        words = [re.sub("^(-[a-z])=(?=.)", r"\1", word) for word in args]
        match words:
            case [] | ["help", *_] if not ctx.resilient_parsing:
                words = [*words[1:2], "--help"]
            case ["version", *_]:
                words = ["--version"]
            case [first, *_] if first.startswith("-") and (name := next((w for w in words if w in COMMANDS), "")):
                words.insert(0, words.pop(words.index(name)))
        return super().parse_args(ctx, words)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, summaries in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:12}", summary) for name, summary in summaries.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [CompletionItem(name, help=text) for name, text in COMMANDS.items() if name.startswith(incomplete)]
        return names + super().shell_complete(ctx, incomplete)


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True},
    epilog="Start with `berthd demo`. `berthd COMMAND --help` has examples.",
)
@click.version_option(__version__, "-V", "--version", message="berthd %(version)s")
def berthd() -> None:
    """berthd lets latency-sensitive and batch workloads share Kubernetes nodes."""
