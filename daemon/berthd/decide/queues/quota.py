"""What the queues allow. Planners ask, and the allocator asks again on the newest state."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import ClassVar

from berthd.decide.placeholders import held_room_of, reservations_for
from berthd.decide.queues.accounts import account_refusal
from berthd.decide.queues.membership import membership
from berthd.decide.queues.shares import LimitKind, QueueLimit, shares_of
from berthd.decide.queues.unread import unread_object_refusal, unread_sources
from berthd.decide.queues.usage import QueueAmounts, broken_guarantee, usage_of
from berthd.decide.refusal import UNSCHEDULABLE, Refusal
from berthd.model.formats.errors import quoted
from berthd.model.formats.quantity import Resources, added, format_amount
from berthd.model.kinds import Change
from berthd.model.pod import Pod, is_system_critical
from berthd.model.queues.tree import Queue, QueueTree, Submission
from berthd.state.node_state import NodeState
from berthd.state.session import Session


class NoQueue(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.GROUPS | Change.NAMESPACES
    why: str
    named: str

    @property
    def condition_reason(self) -> str:
        return "NoQueue"

    def summary(self) -> str:
        return self.why

    def figures(self) -> str:
        return f"it names queue {quoted(self.named)}" if self.named else "it names no queue"


class QueueClosed(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.GROUPS | Change.NAMESPACES
    queue: str
    why: str

    @property
    def condition_reason(self) -> str:
        return "QueueClosed"

    def summary(self) -> str:
        return f"queue {self.queue} {self.why}"


class OverMaximum(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.POD_LEFT | Change.GROUPS | Change.NAMESPACES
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


class OverShare(OverMaximum, frozen=True):
    """The limit follows the cluster's size and the other queues, so more nodes would raise it, and so may time."""

    requeue_events: ClassVar[Change] = OverMaximum.requeue_events | Change.NODES | Change.TIME
    kind: LimitKind

    @property
    def resolvable_by_preemption(self) -> bool:
        return self.wanted <= self.maximum or (self.kind is LimitKind.SHARE and self.used < self.maximum)

    @property
    def condition_reason(self) -> str:
        return UNSCHEDULABLE

    def summary(self) -> str:
        if self.kind is LimitKind.SHARE:
            return f"queue {self.queue} would exceed its share of {self.resource}"
        return f"queue {self.queue} would exceed the {self.resource} left beside the guarantees that other queues keep"


class GuaranteeWouldBreak(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.TIME
    queue: str
    resource: str

    def summary(self) -> str:
        return f"queue {self.queue} would fall below its guarantee of {self.resource}"


def shortfall(state: NodeState, requests: Resources) -> dict[str, int]:
    """Return what the node lacks for the requests, once the pods that are leaving have left."""
    short = {resource: amount - state.free(resource) for resource, amount in requests.items()}
    for pod in state.pods.values():
        if pod.frees_room:
            short = {resource: amount - pod.shape.requests.get(resource, 0) for resource, amount in short.items()}
    return {resource: amount for resource, amount in short.items() if amount > 0}


def over_limit(excesses: Iterable[tuple[QueueLimit, int]], requests: Resources) -> OverMaximum | None:
    """Return the first of the excesses as a refusal of the requests that cause them."""
    for (queue, resource, amount, kind), over in excesses:
        figures = queue.path, resource, requests[resource], amount + over - requests[resource], amount
        return OverMaximum(*figures) if kind is LimitKind.MAXIMUM else OverShare(*figures, kind)
    return None


def placement_refusal(tree: QueueTree, submission: Submission) -> Refusal | None:
    """Return why no open queue takes the submission."""
    leaf = tree.place(submission)
    if leaf is None:
        return NoQueue(tree.why_unplaced(submission), submission.queue)
    return QueueClosed(leaf.closed_by.path, leaf.closed_by.settings.closed) if leaf.closed_by else None


def quota_refusal(session: Session, pods: Sequence[Pod], victims: Sequence[Pod] | None = None) -> Refusal | None:
    """Return why the queues do not take these pods: now, or, given victims, once they and all leaving pods are gone.

    A system-critical pod passes every rule here. A preemptor passes its queue's share if it rounds that up.
    """
    tree, has_unread_objects = session.queues, bool(unread_sources(session))
    if tree is None and not has_unread_objects:
        return None
    members, shares, has_accounts = membership(session), shares_of(session), False
    asked: dict[Queue, Resources] = {}
    for pod in pods:
        if not session.policy.schedules(pod) or is_system_critical(pod):
            continue
        if has_unread_objects and (unread := unread_object_refusal(session, pod)):
            return unread
        leaf = members.of(pod)
        if tree and (leaf is None or leaf.closed_by):
            return placement_refusal(tree, members.submission_of(tree, pod))
        if leaf and any(limit.resource in pod.shape.requests for limit in shares.limits(leaf)):
            asked[leaf] = added(asked[leaf], pod.shape.requests) if leaf in asked else pod.shape.requests
        has_accounts = has_accounts or (leaf is not None and leaf.has_account_limits)
    if has_accounts and (refusal := account_refusal(session, pods, [*(victims or ()), *_used_up(session, pods)])):
        return refusal
    if asked:
        usage, change = usage_of(session), _change(session, pods, victims or ())
        used = usage.charged if victims is None else usage.staying
        for leaf, requests in asked.items():
            for limit, over in shares.excesses(leaf, used, change, requests):
                is_last_pod = limit.kind is LimitKind.SHARE and len(pods) == 1 and over < requests[limit.resource]
                if not (is_last_pod and _is_preemptor(session, pods[0], victims)):
                    return over_limit([(limit, over)], requests)
    return None


def _is_preemptor(session: Session, pod: Pod, victims: Sequence[Pod] | None) -> bool:
    if victims is not None:
        return all(victim.uid != pod.uid for victim in victims)  # a pod that is moved is its own victim
    return bool(pod.nominated_node and reservations_for(session, pod))


def _used_up(session: Session, arriving: Sequence[Pod]) -> Iterable[Pod]:
    """Return the placeholders whose held room the pods would take over."""
    return held_room_of(session, arriving).values()


def _change(session: Session, arriving: Sequence[Pod], victims: Sequence[Pod]) -> QueueAmounts:
    members, change = membership(session), QueueAmounts()
    change.add_pods(members, arriving)
    change.add_pods(members, victims, -1)
    if session.snapshot.reservations:
        change.add_pods(members, _used_up(session, arriving), -1)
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
            excesses = shares_of(session).excesses(queue, used, arriving, pod.shape.requests)
            short.update(limit.resource for limit, _ in excesses)
    for node, requests in by_node.items():
        if state := session.state(node):
            short.update(shortfall(state, requests))
    change = _change(session, pods, victims)
    own_queues = set(map(members.of, pods))  # a guarantee protects a queue from the others, not from itself
    for queue in dict.fromkeys(map(members.of, victims)):
        if queue and queue not in own_queues and (broken := broken_guarantee(queue, used, change, short)):
            return GuaranteeWouldBreak(broken[0].path, broken[1])
    return None
