"""The `berthd` command. Only the chosen command's module is imported, so that each starts quickly."""

import os
import sys
from collections.abc import Sequence

from berthd import __version__
from berthd.cli.commands import COMMANDS, load, overview
from berthd.model.formats.errors import BadInput, only_cause, printable, quoted, suggestion

_BAD_INPUT = 2
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    try:
        try:
            return _run(list(sys.argv[1:] if arguments is None else arguments))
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


def _run(words: list[str]) -> int:
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    if not words or words[0] in ("-h", "--help"):
        print(overview())
        return 0
    if words[0] in ("--version", "-V", "version"):
        print(f"berthd {__version__}")
        return 0
    # As with kubectl, options may come before the command.
    name = next((word for word in words if word in COMMANDS), words[0]) if words[0].startswith("-") else words[0]
    if name not in COMMANDS:
        near = "; did you mean explain?" if name == "describe" else suggestion(name, COMMANDS)
        raise BadInput(f"unknown command {quoted(name)}{near or '; see berthd --help'}")
    words.remove(name)
    parser, run = load(name)
    return run(parser.parse_intermixed_args(words))


def _discard_output() -> None:
    """The interpreter flushes once more on its way out, and would report the same failure."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
