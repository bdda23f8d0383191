"""The base class of every answer, and the error for a name that does not exist."""

from collections.abc import Iterable
from itertools import islice

from berthd.model.formats.errors import BadInput, quoted, suggestion
from berthd.model.formats.times import format_time

_COMPARED_NAMES = 300
"""difflib takes about 50 µs a name, and a cluster may have 150,000 pods."""
_LONGEST_NAME = 320


class NotFound(BadInput):
    """The object that was asked about does not exist. Commands exit 2, and routes answer 404."""


def time_or_none(instant: float | None) -> str | None:
    return format_time(instant) if instant else None


def not_found(kind: str, wanted: str, known: Iterable[str]) -> NotFound:
    """Return the error for an unknown name, with the names that were probably meant."""
    return NotFound(f"there is no {kind} {quoted(wanted)}{_near(wanted[:_LONGEST_NAME], list(known))}")


def _near(wanted: str, known: list[str]) -> str:
    namespace, slash, name = wanted.rpartition("/")
    elsewhere = sorted(key for key in known if key.endswith(f"/{name}")) if slash else []
    completed = sorted(key for key in known if key.startswith(wanted)) if name else []
    if offered := (elsewhere or completed)[:3]:
        return f"; did you mean {' or '.join(offered)}?"
    if len(known) > _COMPARED_NAMES:
        # A single typo leaves one half of the name intact.
        head, tail = f"{namespace}{slash}{name[: len(name) // 2]}", name[len(name) // 2 :]
        by_head = islice((key for key in known if key.startswith(head)), _COMPARED_NAMES)
        known = list({*by_head, *islice((key for key in known if key.endswith(tail)), _COMPARED_NAMES)})
    # Compared whole, every pod of the same namespace would look near.
    local = [key.removeprefix(namespace + slash) for key in known if key.startswith(namespace + slash)]
    if slash and local:
        near = suggestion(name, local)
        return near.replace(" mean ", f" mean {namespace}/").replace(" or ", f" or {namespace}/")
    return suggestion(wanted, known)
