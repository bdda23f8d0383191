"""The one error that users see, and how their text is quoted in it."""

from collections.abc import Iterable
from difflib import get_close_matches

_QUOTED_CHARACTERS = 80


class BadInput(ValueError):
    """Input that berthd refuses. The message names the place and the cause; commands exit 2 and routes answer 400."""


def quoted(value: object) -> str:
    """A user's value for a message: escaped, and cut to a readable length."""
    text = repr(value)
    return text if len(text) <= _QUOTED_CHARACTERS else text[: _QUOTED_CHARACTERS - 3] + "..."


def printable(text: str) -> str:
    """The text with control characters written out, so that it cannot drive a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A clause offering the known names nearest to a mistyped one, or nothing."""
    near = get_close_matches(name, list(known), n=3)
    return f"; did you mean {' or '.join(near)}?" if near else ""


def only_cause(error: BaseException) -> BaseException:
    """A task group wraps what its one failing task raised."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error
