"""`berthd completion`. The shell's script calls back for each word, so it cannot fall behind the commands."""

import argparse
from contextlib import suppress

from berthd.cli.commands import COMMANDS, load
from berthd.model.formats.errors import BadInput

_SCRIPTS = {
    "bash": """\
_berthd() {
    mapfile -t COMPREPLY < <(berthd completion --for "${COMP_LINE:0:COMP_POINT}" 2>/dev/null)
}
complete -o default -F _berthd berthd""",
    "zsh": """\
#compdef berthd
_berthd() {
    local -a found
    found=(${(f)"$(berthd completion --for "${words[1,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then compadd -a found; else _files; fi
}
if [[ $funcstack[1] == _berthd ]]; then _berthd; else compdef _berthd berthd; fi""",
    "fish": """\
function __berthd_complete
    berthd completion --for (commandline --cut-at-cursor --current-process) 2>/dev/null
end
complete -c berthd -n '__berthd_complete | string length -q' -f -a '(__berthd_complete)'""",
}
_REPLY_SECONDS = 2.0
_SAFE_IN_A_SHELL = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._/")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", nargs="?", choices=tuple(_SCRIPTS))
    parser.add_argument("--for", dest="line", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if args.line is None and args.shell is None:
        raise BadInput(f"name a shell: {', '.join(_SCRIPTS)}")
    if args.line is None:
        print(_SCRIPTS[args.shell])
        return 0
    words = args.line.split()[1:]
    typed = "" if args.line[-1:].isspace() or not words else words.pop()
    for candidate in _candidates(words, typed):
        if candidate.startswith(typed) and _SAFE_IN_A_SHELL.issuperset(candidate):
            print(candidate)
    return 0


def _candidates(words: list[str], typed: str) -> list[str]:
    """None where a file is wanted; the shell then offers files."""
    if not words:
        return [*COMMANDS, "--help", "--version"]
    if words[0] not in COMMANDS:
        return []
    actions = [action for action in load(words[0])[0]._actions if action.help is not argparse.SUPPRESS]
    options = {flag: action for action in actions for flag in action.option_strings}
    if typed.startswith("-"):
        return sorted(options)
    given, positional, rest = argparse.Namespace(), [], iter(words[1:])
    for word in rest:
        if (action := options.get(word)) and action.nargs != 0:
            if (value := next(rest, None)) is None:
                return list(map(str, action.choices or ()))
            setattr(given, action.dest, value)
        elif not word.startswith("-"):
            positional.append(word)
    if words[0] == "explain" and len(positional) == 1:
        return _names(positional[0], given)
    waiting = [action for action in actions if not action.option_strings][len(positional) :]
    if waiting and "|" in str(waiting[0].metavar):
        return str(waiting[0].metavar).split("|")
    return list(map(str, waiting[0].choices or ())) if waiting else []


def _names(kind: str, given: argparse.Namespace) -> list[str]:
    """The daemon's nodes, or its pending pods."""
    from berthd.cli.client import DaemonClient, path_of

    with suppress(BadInput):
        client, namespace = DaemonClient(given, _REPLY_SECONDS), getattr(given, "namespace", "")
        if kind.startswith("no"):
            return [each["name"] for each in client.get(path_of("nodes"))["items"]]
        pods = client.get(path_of("pending"), {"namespace": namespace})["items"]
        return [each["pod"].removeprefix(f"{namespace}/") for each in pods]
    return []
