"""Follows a Movement to its end: finds the replacement pod, and decides the final phase."""

from collections.abc import Iterable, Set

from msgspec.structs import replace

from berthd.decide.placement.recovery import could_replace
from berthd.model.movement import Movement, Phase, reference_to
from berthd.model.pod import Pod
from berthd.state.snapshot import Snapshot


def with_replacements(movements: Iterable[Movement], newcomers: Iterable[Pod], taken: Set[str]) -> list[Movement]:
    """Give each Movement that has none a newcomer that is bound, unless its uid is `taken`.

    Replicas are interchangeable, so those that landed on a target are matched first.
    """
    result = list(movements)
    taken = {*taken, *(movement.replacement.uid for movement in result if movement.replacement)}
    free = sorted((pod for pod in newcomers if pod.node and pod.uid not in taken), key=lambda p: (p.created_at, p.key))
    for on_target in (True, False):
        for place, movement in enumerate(result):
            if movement.replacement is None and movement.phase is Phase.EVICTED:
                fitting = (
                    pod
                    for pod in free
                    if could_replace(movement, pod) and (pod.node == movement.spec.to or not on_target)
                )
                if pod := next(fitting, None):
                    free.remove(pod)
                    result[place] = replace(movement, replacement=reference_to(pod), landed_on=pod.node)
    return result


def judged(movement: Movement, snapshot: Snapshot, now: float, must_be_ready: bool) -> Movement:
    """Return the Movement in its final phase, or as it is while that is still open."""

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
