"""Following a move to its end, and the room held for the Movements that a restart finds."""

from collections.abc import Iterable, Set

from msgspec.structs import replace

from berthd.decide.moves.history import is_ours
from berthd.decide.steps import Group, Reserve
from berthd.model.movement import MOVEMENTS, Movement, Phase, reference_to
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.snapshot import Snapshot


def unfinished(session: Session) -> list[Movement]:
    movements = session.snapshot.objects(MOVEMENTS).values()
    found = [each for each in movements if not each.phase.is_final and is_ours(session, each)]
    return sorted(found, key=lambda each: (each.started_at, each.name))


def could_replace(movement: Movement, pod: Pod) -> bool:
    spec = movement.spec
    return pod.owner is not None and pod.owner.uid == spec.owner.uid and pod.uid != spec.pod.uid and not pod.terminating


def movement_reservations(session: Session) -> list[Group]:
    """For a pod that was evicted: room for its owner's next pod, or for that very pod if it is already pending."""
    groups: list[Group] = []
    served: set[str] = set()
    for movement in unfinished(session):
        spec = movement.spec
        old = session.snapshot.pod(spec.pod.key, spec.pod.uid)
        if movement.deadline <= session.now or movement.landed_on or (old and not old.terminating):
            continue
        pending = [pod for pod in session.snapshot.unplaced.values() if could_replace(movement, pod)]
        new = min((pod for pod in pending if pod.uid not in served), key=lambda pod: pod.key, default=None)
        if new:
            served.add(new.uid)
            groups.append((Reserve(new.key, new.uid, spec.to, movement.deadline),))
        elif old:
            groups.append((Reserve(old.key, old.uid, spec.to, movement.deadline, for_owner=True),))
    return groups


def with_replacements(movements: Iterable[Movement], newcomers: Iterable[Pod], taken: Set[str]) -> list[Movement]:
    """Give each Movement that has none a newcomer that is bound, unless its uid is `taken`.

    Replicas are interchangeable, so those that landed on a target are matched first.
    """
    result = list(movements)
    taken = {*taken, *(each.replacement.uid for each in result if each.replacement)}
    free = sorted((pod for pod in newcomers if pod.node and pod.uid not in taken), key=lambda p: (p.created_at, p.key))
    for on_target in (True, False):
        for place, each in enumerate(result):
            if each.replacement is None and each.phase is Phase.EVICTED:
                fitting = (
                    pod for pod in free if could_replace(each, pod) and (pod.node == each.spec.to or not on_target)
                )
                if pod := next(fitting, None):
                    free.remove(pod)
                    result[place] = replace(each, replacement=reference_to(pod), landed_on=pod.node)
    return result


def judged(movement: Movement, snapshot: Snapshot, now: float, must_be_ready: bool) -> Movement:
    """The Movement in its final phase, or as it is while that is still open."""

    def ended(phase: Phase, message: str) -> Movement:
        return replace(movement, phase=phase, message=message, finished_at=now)

    spec, new, is_late = movement.spec, movement.replacement, now >= movement.deadline
    if new is None:
        old = snapshot.pod(spec.pod.key, spec.pod.uid)
        fault = (
            "the eviction did not take effect" if old and not old.terminating else "no replacement was placed in time"
        )
        return ended(Phase.FAILED, fault) if is_late else movement
    if movement.landed_on != spec.to:
        where = "came back to" if movement.landed_on == spec.source else "went to"
        return ended(Phase.MISPLACED, f"{new.name} {where} {movement.landed_on}")
    pod = snapshot.pod(new.key, new.uid)
    if pod is None or pod.finished or pod.terminating:
        reason = f" ({pod.status_reason})" if pod and pod.status_reason else ""
        return ended(Phase.FAILED, f"{new.name} ended before it was ready{reason}")
    if pod.ready or not must_be_ready:
        return ended(Phase.SUCCEEDED, f"{new.name} {'is ready' if pod.ready else 'is placed'} on {spec.to}")
    return ended(Phase.FAILED, f"{new.name} was not ready in time") if is_late else movement
