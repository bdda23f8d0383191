"""The holds that outlive a restart, because the API server records them."""

from berthd.decide.moves.recovery import movement_reservations
from berthd.decide.queues.order import urgency
from berthd.decide.steps import Group, Reserve
from berthd.state.session import Session


def standing_reservations(session: Session) -> list[Group]:
    """Room for each nominated pod and each move under way. Granting drops those that no longer fit."""
    nominated = [
        pod for pod in session.snapshot.unplaced.values() if pod.nominated_node and session.policy.schedules(pod)
    ]
    expires_at = session.now + session.policy.preemption.hold
    held: list[Group] = [
        (Reserve(pod.key, pod.uid, pod.nominated_node, expires_at),) for pod in sorted(nominated, key=urgency)
    ]
    return held + movement_reservations(session)
