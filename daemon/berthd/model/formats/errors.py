"""Defines the one error that users see, and quotes their text safely in it."""

from collections.abc import Iterable
from difflib import get_close_matches

_QUOTED_CHARACTERS = 80


class BadInput(ValueError):
    """Input that berthd refuses. The message names the place and the cause; commands exit 2 and routes answer 400."""


def quoted(value: object) -> str:
    """Return a user's value for a message: escaped, and cut to a readable length."""
    text = repr(value)
    return text if len(text) <= _QUOTED_CHARACTERS else text[: _QUOTED_CHARACTERS - 3] + "..."


def printable(text: str) -> str:
    """Return the text with control characters written out, so that it cannot drive a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a clause that offers the known names nearest to a mistyped one, or nothing."""
    near = get_close_matches(name, list(known), n=3)
    return f"; did you mean {' or '.join(near)}?" if near else ""


def only_cause(error: BaseException) -> BaseException:
    """Unwrap the exception groups that task groups put around the error of their one failing task."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error
