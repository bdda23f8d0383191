"""The `berthd` command's entry point. It turns every way of ending into an exit code and at most one line."""

import os
import sys
from collections.abc import Callable, Sequence

import click
from click.shell_completion import shell_complete

from berthd.cli.commands import berthd
from berthd.cli.completion import COMPLETION_VARIABLE
from berthd.model.formats.errors import BadInput, only_cause, printable

_BAD_INPUT = 2
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(arguments: Sequence[str] | None = None, run: Callable[[list[str]], int] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    try:
        try:
            return (run or run_command)(list(sys.argv[1:] if arguments is None else arguments))
        except BaseExceptionGroup as group:
            raise only_cause(group) from None
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except BadInput as error:
        print(f"berthd: {printable(str(error))}", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _discard_output()
        return _PIPE_CLOSED
    except OSError as error:
        print(f"berthd: {printable(str(error))}", file=sys.stderr)
        _discard_output()
        return 1


def run_command(words: list[str]) -> int:
    """Run the command without click's own `main`, which has other exit codes for Ctrl-C and for a closed pipe."""
    if instruction := os.environ.get(COMPLETION_VARIABLE):
        return shell_complete(berthd, {}, "berthd", COMPLETION_VARIABLE, instruction)
    try:
        with berthd.make_context("berthd", words) as context:
            return int(berthd.invoke(context) or 0)
    except click.exceptions.Exit as end:
        return end.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "berthd"
        raise BadInput(f"{' '.join(error.format_message().split())} See {command} --help.") from None


def _discard_output() -> None:
    """Send stdout to /dev/null, since the interpreter flushes it on exit and would report the same failure again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
