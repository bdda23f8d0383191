"""Room that is held for a nominated pod yields to a pod that could preempt it anyway, which saves an eviction."""

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from berthd.decide.queues.membership import queue_of
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Release
from berthd.model.groups import group_named_by
from berthd.model.pod import Pod, is_system_critical, requires_its_node
from berthd.state.session import Session

Found = TypeVar("Found")


def _nominees(session: Session) -> list[tuple[Pod, Pod]]:
    snapshot = session.snapshot
    return [
        (nominee, held)
        for uid, placeholders in snapshot.reservations.items()
        if (nominee := snapshot.unplaced.get(uid)) and nominee.nominated_node and not requires_its_node(nominee)
        for held in placeholders
    ]


def outranked_placeholders(session: Session, pod: Pod) -> list[Pod]:
    """Return the room held for nominees of a lower priority. Priorities of different queues are not compared."""
    if not session.snapshot.reservations:
        return []
    if _nominees not in session.scratch:
        session.scratch[_nominees] = _nominees(session)
    queue, group = queue_of(session, pod), group_named_by(pod)
    return [
        held
        for nominee, held in session.scratch[_nominees]
        if nominee.shape.priority < pod.shape.priority
        and (is_system_critical(pod) or queue_of(session, nominee) is queue)
        and not (group and group_named_by(nominee) == group)
        and (charged := session.charged(held))
        and charged.reserved_for
    ]


def passing_nominees(
    session: Session,
    pod: Pod,
    attempt: Callable[[], Generator[None, None, Found | Refusal]],
    nodes_of: Callable[[Found], Iterable[str]],
) -> Generator[None, None, tuple[Found, tuple[Release, ...]] | None]:
    """Make the attempt without the room that the pod outranks, and return what it found and the room that it takes.

    Only nominees on the nodes that it uses lose their room. None leaves the session as it was.
    """
    placeholders, mark = outranked_placeholders(session, pod), session.mark()
    while placeholders:
        for held in placeholders:
            session.remove(held)
        found = yield from attempt()
        nodes = set() if isinstance(found, Refusal) else set(nodes_of(found))
        in_the_way = [held for held in placeholders if held.node in nodes]
        if not isinstance(found, Refusal) and len(in_the_way) == len(placeholders):
            return found, tuple(Release(held.uid) for held in placeholders)
        session.undo(mark)
        placeholders = in_the_way
    return None
