"""The holds that outlive a restart, because the API server records them."""

from berthd.decide.queues.order import urgency
from berthd.decide.steps import Reserve, Transaction
from berthd.model.movement import MOVEMENTS, Movement
from berthd.model.pod import Pod
from berthd.state.session import Session


def standing_reservations(session: Session) -> list[Transaction]:
    """Room for each nominated pod and each move under way. Granting drops those that no longer fit."""
    nominated = [
        pod for pod in session.snapshot.unplaced.values() if pod.nominated_node and session.policy.schedules(pod)
    ]
    expires_at = session.now + session.policy.preemption.hold
    held: list[Transaction] = [
        (Reserve(pod.key, pod.uid, pod.nominated_node, expires_at),) for pod in sorted(nominated, key=urgency)
    ]
    return held + movement_reservations(session)


def owns_movement(session: Session, movement: Movement) -> bool:
    """Whether it is this berthd's to follow and to delete, where each node pool has its own."""
    states = [state for name in (movement.spec.source, movement.spec.to) if (state := session.state(name))]
    return not states or session.policy.manages(states[0].node)


def unfinished_movements(session: Session) -> list[Movement]:
    movements = session.snapshot.objects(MOVEMENTS).values()
    found = [each for each in movements if not each.phase.is_final and owns_movement(session, each)]
    return sorted(found, key=lambda each: (each.started_at, each.name))


def could_replace(movement: Movement, pod: Pod) -> bool:
    spec = movement.spec
    return pod.owner is not None and pod.owner.uid == spec.owner.uid and pod.uid != spec.pod.uid and not pod.terminating


def movement_reservations(session: Session) -> list[Transaction]:
    """For a pod that was evicted: room for its owner's next pod, or for that very pod if it is already pending."""
    groups: list[Transaction] = []
    served: set[str] = set()
    for movement in unfinished_movements(session):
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
