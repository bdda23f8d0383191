"""An index over all pods catches up with a session in one step, however far that is. These make it many short ones."""

from collections.abc import Callable, Generator

from msgspec.structs import replace

from berthd.decide.filters.counting import terms_aimed_at
from berthd.decide.queues.usage import usage_of
from berthd.state.node_state import next_stamp
from berthd.state.session import Session

_NODES_PER_STEP = 16


def _read_affinity_terms(session: Session) -> None:
    if pod := next((pod for state in session.states for pod in state.pods.values()), None):
        terms_aimed_at(session, pod)


def _lead(start: Session, end: Session, read: Callable[[Session], object]) -> Generator[None, None, None]:
    rows = [row for row, state in enumerate(end.states) if start.states[row] is not state]
    for first in range(0, len(rows), _NODES_PER_STEP):
        for row in rows[first : first + _NODES_PER_STEP]:
            start.put(row, end.states[row])
        read(start)
        yield


def rewind(overlay: Session, base: Session) -> Generator[None, None, None]:
    """Lead the indexes back from an overlay, which is used up."""
    yield from _lead(overlay, base, _read_affinity_terms)


def warm_up(session: Session) -> Generator[None, None, None]:
    """Fill the indexes of a session whose memo is new."""
    bare = session.fork()
    for row, state in enumerate(session.states):
        bare.put(row, replace(state, pods={}, requested={}, signature=0, stamp=next_stamp()))
        yield
    for read in (_read_affinity_terms, usage_of) if session.queues else (_read_affinity_terms,):
        yield from _lead(bare.fork(), session, read)
