"""One pass over pending pods: in which order they are tried, and what becomes of each."""

import logging
from collections.abc import Hashable, Iterable, Iterator
from typing import ClassVar

from msgspec import Struct

from berthd.decide.placement import place
from berthd.decide.refusal import Refusal, SetAside
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.snapshot import BindFailure

log = logging.getLogger(__name__)


class BindFailed(Refusal, frozen=True):
    wakes: ClassVar[Change] = Change.TIME
    failure: BindFailure

    @property
    def condition_reason(self) -> str:
        return "SchedulerError"

    def summary(self) -> str:
        return "binding failed, and will be tried again"

    def figures(self) -> str:
        return f"attempt {self.failure.attempts}, to {self.failure.node}: {self.failure.message}"


class Placed(Struct, frozen=True, gc=False):
    """Pods that are to be bound together or not at all, each with its `node`."""

    pods: tuple[Pod, ...]


class Waiting(Struct, frozen=True, gc=False):
    pod: Pod
    refusal: Refusal


def urgency(pod: Pod) -> tuple[int, float, str]:
    """Sorts by priority, then age."""
    return -pod.shape.priority, pod.created_at, pod.key


def schedule(session: Session, pods: Iterable[Pod]) -> Iterator[Placed | Waiting]:
    """Decide about the pods, given in order of `urgency`, charging the session. The caller may stop early."""
    refused: dict[Hashable, Refusal] = {}  # holds only until the next placement
    for pod in pods:
        failure = session.snapshot.bind_failures.get(pod.uid)
        if failure and session.now < failure.retry_at:
            yield Waiting(pod, BindFailed(failure))
            continue
        has_held_room = pod.uid in session.snapshot.reservations
        verdict = None if has_held_room else refused.get(pod.likeness)
        verdict = verdict or _place_or_set_aside(session, pod)
        if isinstance(verdict, Pod):
            refused.clear()
            yield Placed((verdict,))
        else:
            refused[pod.likeness] = verdict
            yield Waiting(pod, verdict)


def _place_or_set_aside(session: Session, pod: Pod) -> Pod | Refusal:
    mark = session.mark()
    try:
        return place(session, pod)
    except Exception as error:  # one odd pod must not stop the others
        log.exception("placing %s failed", pod.key)
        session.undo(mark)
        session.memo.clear()  # a view may be half updated
        return SetAside(repr(error))
