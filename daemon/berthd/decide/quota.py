"""What queues and gangs allow. Planners ask, and the allocator asks again on the newest state."""

from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar

from berthd.decide.fit import names_its_node
from berthd.decide.gangs.members import gang_named
from berthd.decide.gangs.refusals import GangWouldBreak
from berthd.decide.placement import reservations_for
from berthd.decide.queues.membership import membership
from berthd.decide.queues.usage import Amounts, broken_guarantee, excesses, usage_of
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Bind, Evict, Group, Preempted, Reserve
from berthd.model.errors import quoted
from berthd.model.groups import GroupName, group_named_by
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.model.quantity import Resources, added, format_amount
from berthd.model.queues import Queue
from berthd.state.node_state import NodeState
from berthd.state.session import Session


class NoQueue(Refusal, frozen=True):
    wakes: ClassVar[Change] = Change.GROUPS | Change.NAMESPACES
    asked: str

    @property
    def condition_reason(self) -> str:
        return "NoQueue"

    def summary(self) -> str:
        return "no placement rule gives it a leaf queue, and there is no root.default"

    def figures(self) -> str:
        return f"it names queue {quoted(self.asked)}" if self.asked else "it names no queue"


class OverMaximum(Refusal, frozen=True):
    wakes: ClassVar[Change] = Change.POD_LEFT | Change.GROUPS
    queue: str
    resource: str
    wanted: int
    used: int
    maximum: int

    @property
    def curable(self) -> bool:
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
    wakes: ClassVar[Change] = Change.TIME
    queue: str
    resource: str

    def summary(self) -> str:
        return f"queue {self.queue} would fall below its guarantee of {self.resource}"


def requires_its_node(pod: Pod) -> bool:
    """A DaemonSet's pod, which can run on one node only."""
    return pod.owner is not None and pod.owner.kind == "DaemonSet" and names_its_node(pod)


def shortfall(state: NodeState, requests: Resources) -> dict[str, int]:
    """What the node lacks for the requests, once the pods that are leaving have left."""
    short = {resource: amount - state.free(resource) for resource, amount in requests.items()}
    for pod in state.pods.values():
        if pod.leaving:
            short = {resource: amount - pod.shape.requests.get(resource, 0) for resource, amount in short.items()}
    return {resource: amount for resource, amount in short.items() if amount > 0}


def over_maximum(leaf: Queue, used: Amounts, change: Amounts, requests: Resources) -> OverMaximum | None:
    """`change` includes the requests."""
    for queue, resource, over in excesses(leaf, used, change, requests):
        maximum = queue.settings.maximum[resource]
        return OverMaximum(queue.path, resource, requests[resource], maximum + over - requests[resource], maximum)
    return None


def admission_refusal(session: Session, pods: Sequence[Pod], victims: Sequence[Pod] | None = None) -> Refusal | None:
    """Why the queues do not take these pods: now, or, given victims, once they and all leaving pods are gone."""
    if session.policy.queue_tree is None:
        return None
    members = membership(session)
    asked: dict[Queue, Resources] = {}
    for pod in filter(session.policy.schedules, pods):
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


def _change(session: Session, arriving: Sequence[Pod], victims: Sequence[Pod]) -> Amounts:
    members, change = membership(session), Amounts()
    change.add_pods(members, arriving)
    change.add_pods(members, victims, -1)
    used_up = {held.uid: held for pod in arriving for held in reservations_for(session, pod)[:1]}
    change.add_pods(members, used_up.values(), -1)
    return change


def queue_refusal(session: Session, group: Group) -> Refusal | None:
    """Why queues or gangs forbid the group. The session does not show any of its steps yet."""
    snapshot = session.snapshot
    bound: list[Pod] = []
    evicted: list[Pod] = []
    victims: list[Pod] = []
    asks: list[tuple[Pod, str]] = []
    for step in group:
        if isinstance(step, Bind):
            if not step.for_extender and (pod := snapshot.unplaced.get(step.uid)):
                bound.append(pod)
        elif isinstance(step, Evict):
            if pod := snapshot.pod(step.pod, step.uid):
                evicted.append(pod)
                if isinstance(step.cause, Preempted):
                    victims.append(pod)
        elif isinstance(step, Reserve) and step.nominate and (pod := snapshot.unplaced.get(step.uid)):
            asks.append((pod, step.node))
    if bound:
        return admission_refusal(session, bound) or _incomplete_gang(session, bound)
    pods = [pod for pod, _ in asks]
    return (
        admission_refusal(session, pods, evicted)
        or _broken_gang(session, victims)
        or _broken_guarantee(session, asks, victims)
    )


def _by_gang(pods: Sequence[Pod]) -> dict[GroupName, list[Pod]]:
    members = defaultdict(list)
    for pod in pods:
        if name := group_named_by(pod):
            members[name].append(pod)
    return members


def _incomplete_gang(session: Session, arriving: Sequence[Pod]) -> Refusal | None:
    for name, pods in _by_gang(arriving).items():
        gang = gang_named(session, name)
        if gang and not gang.can_spare(()) and gang.group.members_short(gang.counted(session) + pods) > 0:
            return GangWouldBreak(gang.group.key)
    return None


def _broken_gang(session: Session, victims: Sequence[Pod]) -> Refusal | None:
    for name, pods in _by_gang(victims).items():
        gang = gang_named(session, name)
        if gang and gang.group.binds_together and len(pods) < len(gang.placed) and not gang.can_spare(pods):
            return GangWouldBreak(gang.group.key)
    return None


def _broken_guarantee(session: Session, asks: list[tuple[Pod, str]], victims: Sequence[Pod]) -> Refusal | None:
    pods = [pod for pod, _ in asks]
    if session.policy.queue_tree is None or not victims or any(map(requires_its_node, pods)):
        return None
    members, used, short = membership(session), usage_of(session).staying, set[str]()
    arriving = _change(session, pods, ())
    by_node: dict[str, Resources] = defaultdict(dict)
    for pod, node in asks:
        by_node[node] = added(by_node[node], pod.shape.requests)
        for held in reservations_for(session, pod)[:1]:
            by_node[held.node] = added(by_node[held.node], held.shape.requests, -1)
        if queue := members.of(pod):
            short.update(resource for _, resource, _ in excesses(queue, used, arriving, pod.shape.requests))
    for node, requests in by_node.items():
        if state := session.state(node):
            short.update(shortfall(state, requests))
    change = _change(session, pods, victims)
    for victim in victims:
        if (queue := members.of(victim)) and (broken := broken_guarantee(queue, used, change, short)):
            return GuaranteeWouldBreak(broken[0].path, broken[1])
    return None
