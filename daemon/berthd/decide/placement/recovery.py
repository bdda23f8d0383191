"""Restores the holds that outlive a restart, from what the API server records."""

from berthd.decide.gangs.demand import missing_slots
from berthd.decide.gangs.members import group_for, observed_members, placed_members
from berthd.decide.placement.gang import reserve_step
from berthd.decide.placement.pod import place
from berthd.decide.queues.order import urgency
from berthd.decide.queues.quota import quota_refusal
from berthd.decide.reservation_objects import reservation_steps
from berthd.decide.steps import Release, Reserve, Transaction
from berthd.model.groups import group_named_by
from berthd.model.groups.yunikorn import SLOT
from berthd.model.movement import MOVEMENTS, Movement
from berthd.model.pod import Pod
from berthd.state.session import Session


def standing_reservations(session: Session) -> list[Transaction]:
    """Return room for each nominated pod, move under way and unused slot. Granting drops those that no longer fit."""
    nominated = [
        pod for pod in session.snapshot.unplaced.values() if pod.nominated_node and session.policy.schedules(pod)
    ]
    expires_at = session.now + session.policy.preemption.hold
    held: list[Transaction] = [
        (Reserve(pod.key, pod.uid, pod.nominated_node, expires_at),) for pod in sorted(nominated, key=urgency)
    ]
    return reservation_steps(session) + held + movement_reservations(session) + slot_reservations(session)


def slot_reservations(session: Session) -> list[Transaction]:
    """Return the slots of the task groups that have started, less those whose members have been placed."""
    fork, transactions = session.fork(), list[Transaction]()
    for name, members in [(name, list(members.values())) for name, members in placed_members(session).items()]:
        group = group_for(session, name)
        if group is None or not group.templates or not session.policy.schedules(members[0]):
            continue
        expires_at = min(pod.started_at or pod.created_at for pod in members) + group.slot_seconds
        finished = [pod for pod in observed_members(session, name) if pod.finished]
        for slot in missing_slots(group, members + finished) if session.now < expires_at else ():
            if isinstance(placed := quota_refusal(fork, [slot]) or place(fork, slot), Pod):
                transactions.append((reserve_step(group, placed, expires_at),))
    return transactions


def orphaned_slots(session: Session) -> Transaction:
    """Return the steps that release the slots of applications whose pods have all ended."""
    steps: list[Release] = []
    for key, slots in session.snapshot.reservations.items():
        name = group_named_by(slots[0]) if key.startswith(SLOT) else None
        if name and all(pod.finished or pod.terminating for pod in observed_members(session, name)):
            steps += [Release(slot.uid) for slot in slots]
    return tuple(steps)


def owns_movement(session: Session, movement: Movement) -> bool:
    """Whether it is this berthd's to follow and to delete, where each node pool has its own."""
    states = [state for name in (movement.spec.source, movement.spec.to) if (state := session.state(name))]
    return not states or session.policy.manages(states[0].node)


def unfinished_movements(session: Session) -> list[Movement]:
    movements = session.snapshot.objects(MOVEMENTS).values()
    found = [movement for movement in movements if not movement.phase.is_final and owns_movement(session, movement)]
    return sorted(found, key=lambda movement: (movement.started_at, movement.name))


def could_replace(movement: Movement, pod: Pod) -> bool:
    spec = movement.spec
    if spec.owner.kind == "StatefulSet" and pod.key != spec.pod.key:  # its pods are not interchangeable
        return False
    return pod.owner is not None and pod.owner.uid == spec.owner.uid and pod.uid != spec.pod.uid and not pod.terminating


def movement_reservations(session: Session) -> list[Transaction]:
    """Return room for the replacement of each pod that a move has evicted: for its owner, or the pod if it exists."""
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
