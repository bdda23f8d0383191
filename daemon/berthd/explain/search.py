"""Finds the nodes and pods whose names contain some text."""

from collections.abc import Generator, Iterable
from heapq import nsmallest

from berthd.model.pod import PODS
from berthd.model.replies.pods import SearchResult
from berthd.state.session import Session

_DEFAULT_LIMIT = 100


def search(session: Session, text: str, limit: int | None) -> Generator[None, None, SearchResult]:
    """Return the matches, with those whose whole name is the text first. A pod is matched as `namespace/name`."""
    text, limit = text.lower(), _DEFAULT_LIMIT if limit is None else limit

    def matching(names: Iterable[str]) -> Generator[None, None, tuple[list[str], int]]:
        found = []
        for name in names:
            if text in name.lower():
                found.append((name.rpartition("/")[2] != text, name))
            yield
        return [name for _, name in nsmallest(limit, found)], len(found)

    nodes, pods = (yield from matching(session.table.names)), (yield from matching(session.snapshot.objects(PODS)))
    return SearchResult(*nodes, *pods)
