"""What queues and gangs allow. Planners ask, and the allocator asks again on the newest state."""

from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar

from berthd.decide.placeholders import reservations_for
from berthd.decide.queues.membership import membership
from berthd.decide.queues.usage import QueueAmounts, broken_guarantee, excesses, usage_of
from berthd.decide.refusal import Refusal
from berthd.model.formats.errors import quoted
from berthd.model.formats.quantity import Resources, added, format_amount
from berthd.model.kinds import Change
from berthd.model.pod import Pod, is_system_critical
from berthd.model.queues.tree import Queue
from berthd.state.node_state import NodeState
from berthd.state.session import Session


class NoQueue(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.GROUPS | Change.NAMESPACES
    asked: str

    @property
    def condition_reason(self) -> str:
        return "NoQueue"

    def summary(self) -> str:
        return "no placement rule gives it a leaf queue, and there is no root.default"

    def figures(self) -> str:
        return f"it names queue {quoted(self.asked)}" if self.asked else "it names no queue"


class OverMaximum(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.POD_LEFT | Change.GROUPS
    queue: str
    resource: str
    wanted: int
    used: int
    maximum: int

    @property
    def resolvable_by_preemption(self) -> bool:
        return self.wanted <= self.maximum

    @property
    def condition_reason(self) -> str:
        return "QueueFull"

    def summary(self) -> str:
        return f"queue {self.queue} would exceed its maximum of {self.resource}"

    def figures(self) -> str:
        amounts = (self.wanted, max(0, self.maximum - self.used), self.used, self.maximum)
        wanted, left, used, maximum = (format_amount(self.resource, amount) for amount in amounts)
        return f"asks {wanted}, {left} left: {used} of {maximum} used"


class GuaranteeWouldBreak(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.TIME
    queue: str
    resource: str

    def summary(self) -> str:
        return f"queue {self.queue} would fall below its guarantee of {self.resource}"


def shortfall(state: NodeState, requests: Resources) -> dict[str, int]:
    """What the node lacks for the requests, once the pods that are leaving have left."""
    short = {resource: amount - state.free(resource) for resource, amount in requests.items()}
    for pod in state.pods.values():
        if pod.frees_room:
            short = {resource: amount - pod.shape.requests.get(resource, 0) for resource, amount in short.items()}
    return {resource: amount for resource, amount in short.items() if amount > 0}


def over_maximum(leaf: Queue, used: QueueAmounts, change: QueueAmounts, requests: Resources) -> OverMaximum | None:
    """`change` includes the requests."""
    for queue, resource, over in excesses(leaf, used, change, requests):
        maximum = queue.settings.maximum[resource]
        return OverMaximum(queue.path, resource, requests[resource], maximum + over - requests[resource], maximum)
    return None


def quota_refusal(session: Session, pods: Sequence[Pod], victims: Sequence[Pod] | None = None) -> Refusal | None:
    """Why the queues do not take these pods: now, or, given victims, once they and all leaving pods are gone."""
    if session.queues is None:
        return None
    members = membership(session)
    asked: dict[Queue, Resources] = {}
    for pod in filter(session.policy.schedules, pods):
        if is_system_critical(pod):
            continue
        queue = members.of(pod)
        if queue is None:
            return NoQueue(members.asked_by(pod))
        if queue.limited:
            asked[queue] = added(asked.get(queue, {}), pod.shape.requests)
    if not asked:
        return None
    usage, change = usage_of(session), _change(session, pods, victims or ())
    used = usage.charged if victims is None else usage.staying
    return next(filter(None, (over_maximum(queue, used, change, requests) for queue, requests in asked.items())), None)


def _change(session: Session, arriving: Sequence[Pod], victims: Sequence[Pod]) -> QueueAmounts:
    members, change = membership(session), QueueAmounts()
    change.add_pods(members, arriving)
    change.add_pods(members, victims, -1)
    used_up = {held.uid: held for pod in arriving for held in reservations_for(session, pod)[:1]}
    change.add_pods(members, used_up.values(), -1)
    return change


def guarantee_refusal(
    session: Session, preemptors: Sequence[tuple[Pod, str]], victims: Sequence[Pod]
) -> Refusal | None:
    """Return a guarantee that the victims' queues would fall below, in a resource that the preemptors are short of."""
    pods = [pod for pod, _ in preemptors]
    if session.queues is None or not victims:
        return None
    members, used, short = membership(session), usage_of(session).staying, set[str]()
    arriving = _change(session, pods, ())
    by_node: dict[str, Resources] = defaultdict(dict)
    for pod, node in preemptors:
        by_node[node] = added(by_node[node], pod.shape.requests)
        for held in reservations_for(session, pod)[:1]:
            by_node[held.node] = added(by_node[held.node], held.shape.requests, -1)
        if queue := members.of(pod):
            short.update(resource for _, resource, _ in excesses(queue, used, arriving, pod.shape.requests))
    for node, requests in by_node.items():
        if state := session.state(node):
            short.update(shortfall(state, requests))
    change = _change(session, pods, victims)
    own_queues = set(map(members.of, pods))  # a guarantee protects a queue from the others, not from itself
    for queue in dict.fromkeys(map(members.of, victims)):
        if queue and queue not in own_queues and (broken := broken_guarantee(queue, used, change, short)):
            return GuaranteeWouldBreak(broken[0].path, broken[1])
    return None
