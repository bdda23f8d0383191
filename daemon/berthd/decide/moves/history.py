"""What earlier moves imply. It all follows from the Movements, so restarts, standbys and `plan` agree."""

from collections import defaultdict

from berthd.decide.placement.recovery import owns_movement
from berthd.model.backoff import backoff
from berthd.model.formats.times import format_time
from berthd.model.movement import MOVEMENTS, Movement, Phase
from berthd.model.pod import Owner
from berthd.model.policy.rescheduling import ReschedulingSection
from berthd.model.replies.events import MoveRecord
from berthd.state.session import Session
from berthd.state.snapshot import Snapshot
from berthd.state.store import Version

MOST_KEPT = 5000
"""Finished Movements. Past this number the oldest go early, failures last."""
_MAX_DOUBLINGS = 5

WorkloadKey = tuple[str, str, str]


def workload_key(namespace: str, owner: Owner | None) -> WorkloadKey:
    return (namespace, owner.kind, owner.name) if owner else (namespace, "", "")


class History:
    def __init__(self, movements: Version[Movement]) -> None:
        self.moves = sorted(
            (each for each in movements.values() if each.phase is not Phase.CANCELLED),
            key=lambda each: (each.started_at, each.name),
        )
        """Oldest first: those that cost a pod its place, or may have."""
        self._failures: dict[WorkloadKey, list[Movement]] = defaultdict(list)
        self.made_room_at = {
            each.spec.makes_room_for.uid: each.started_at for each in self.moves if each.spec.makes_room_for
        }
        """By the uid of a pod that was pending."""
        for each in self.moves:
            key = workload_key(each.spec.pod.namespace, each.spec.owner)
            if each.phase.is_failure:
                self._failures[key].append(each)
            elif each.phase is Phase.SUCCEEDED and (failed := self._failures.get(key)):
                # A success in the very plan that failed says nothing new about the workload.
                self._failures[key] = failed if failed[-1].spec.plan == each.spec.plan else []

    def backoff(self, workload: WorkloadKey, section: ReschedulingSection) -> tuple[int, float]:
        """The workload's failed moves since its last success, and until when it is left alone for them."""
        failed = self._failures.get(workload)
        if not failed:
            return 0, 0.0
        pause_seconds = backoff(len(failed), section.backoff, section.backoff * 2**_MAX_DOUBLINGS)
        return len(failed), (failed[-1].finished_at or 0.0) + pause_seconds


def history_of(session: Session) -> History:
    return session.derived(MOVEMENTS, History)


def expired(session: Session) -> list[Movement]:
    """The finished Movements that nothing needs any more."""
    section = session.policy.rescheduling
    windows = (throttle.window for policy in section.policies for throttle in policy.throttles)
    keep_seconds = max(section.keep_for, section.emptied_for, section.move_timeout, *windows)
    # The next failure must still find this one, if the pause is to grow.
    keep_failures_seconds = max(keep_seconds, section.backoff * 2 ** (_MAX_DOUBLINGS + 1))
    old: list[Movement] = []
    kept: list[Movement] = []
    for each in session.snapshot.objects(MOVEMENTS).values():
        if each.finished_at is not None and owns_movement(session, each):
            age_seconds = session.now - each.finished_at
            is_old = age_seconds > (keep_failures_seconds if each.phase.is_failure else keep_seconds)
            (old if is_old else kept).append(each)
    kept.sort(key=lambda each: (each.phase.is_failure, each.started_at, each.name))
    return old + kept[: max(0, len(kept) - MOST_KEPT)]


def recorded_moves(snapshot: Snapshot, pod: str = "", node: str = "") -> list[MoveRecord]:
    """Newest first. With `pod`, those that moved or made that `namespace/name`; with `node`, those off or onto it."""
    found = [
        each
        for each in snapshot.objects(MOVEMENTS).values()
        if (not pod or pod in (each.spec.pod.key, each.replacement and each.replacement.key))
        and (not node or node in (each.spec.source, each.spec.to, each.landed_on))
    ]
    return [
        MoveRecord(
            each.name,
            each.spec.policy,
            each.spec.pod.key,
            each.spec.source,
            each.spec.to,
            each.phase.value,
            each.spec.reason,
            each.message,
            each.replacement.key if each.replacement else None,
            each.landed_on or None,
            format_time(each.started_at),
            None if each.finished_at is None else format_time(each.finished_at),
        )
        for each in sorted(found, key=lambda each: (-each.started_at, each.name))
    ]
