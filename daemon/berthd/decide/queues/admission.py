"""What the queues say about a Volcano PodGroup that has no pods yet, and waits to become `Inqueue`."""

from functools import cached_property

from berthd.decide.queues.membership import membership
from berthd.decide.queues.quota import over_limit, placement_refusal
from berthd.decide.queues.shares import LimitKind, Shares, shares_of, shares_with
from berthd.decide.queues.unread import unread_name_refusal, unread_sources
from berthd.decide.queues.usage import QueueAmounts, usage_of
from berthd.decide.refusal import Refusal
from berthd.model.formats.quantity import Resources, added, format_amount
from berthd.model.groups import PodGroup
from berthd.model.queues.tree import Queue
from berthd.model.queues.volcano import DEFAULT_QUEUE, VOLCANO
from berthd.state.session import Session


def is_ours_to_admit(session: Session, group: PodGroup) -> bool:
    """Return whether berthd admits the group. Volcano may still be running, and knows queues that berthd does not."""
    policy = session.policy
    if policy.queues.admit_pod_groups is not None:
        return policy.queues.admit_pod_groups
    if "volcano" in policy.scheduler.names or (session.queues and session.queues.defines(group.queue)):
        return True
    return group.queue in ("", DEFAULT_QUEUE) and _unread_queue(session, group) is None


def _unread_queue(session: Session, group: PodGroup) -> Refusal | None:
    is_unread = VOLCANO in unread_sources(session)
    return unread_name_refusal(session, VOLCANO, group.queue or DEFAULT_QUEUE, "") if is_unread else None


class GroupQuotas:
    """Judges groups one after another, each beside the `minResources` of those that were admitted before it."""

    def __init__(self, session: Session) -> None:
        self._session, self._promised = session, QueueAmounts()
        self._expected: dict[Queue, Resources] = {}

    def expect(self, queue: Queue | None, min_resources: Resources) -> None:
        """Count a waiting group as demand. Do so for all of them before the first is judged."""
        if queue and not queue.closed_by:
            self._expected[queue] = added(self._expected.get(queue, {}), min_resources)

    def promise(self, queue: Queue | None, min_resources: Resources) -> None:
        self._promised.add(queue, min_resources)

    def objection(self, group: PodGroup, queue: Queue | None) -> str:
        """Say why the group's queue does not admit it. As in Volcano, a share limits pods and not their admission."""
        session, tree, asked = self._session, self._session.queues, group.min_resources
        refusal = _unread_queue(session, group)
        if refusal is None and tree and (queue is None or queue.closed_by):
            refusal = placement_refusal(tree, membership(session).submission_of_group(tree, group))
        if refusal or queue is None:
            return str(refusal or "")
        excesses = self._shares.excesses(queue, usage_of(session).staying, self._change(queue, asked), asked)
        full = over_limit((excess for excess in excesses if excess[0].kind is not LimitKind.SHARE), asked)
        if full is None or (full.queue != queue.path and self.can_reclaim(queue, asked)):
            return ""
        return f"{full.summary()}: it asks {format_amount(full.resource, full.wanted)}"

    def can_reclaim(self, queue: Queue, asked: Resources) -> bool:
        """Return whether the amounts are within the queue's share, so that preemption would make room for them."""
        session, tree, guarantor = self._session, self._session.queues, queue.guarantor
        if guarantor is None or not (tree and tree.preempts and tree.reclaims and session.policy.preemption.enable):
            return False
        used, change = usage_of(session).staying, self._change(queue, asked)
        judged = {resource: amount for resource, amount in self._shares.of(guarantor).items() if resource in asked}
        is_within = (used.of(guarantor, name) + change.of(guarantor, name) <= most for name, most in judged.items())
        return bool(judged) and all(is_within)

    @cached_property
    def _shares(self) -> Shares:
        tree = self._session.queues
        return (
            shares_with(self._session, tree, self._expected)
            if tree and tree.has_dynamic_shares
            else shares_of(self._session)
        )

    def _change(self, queue: Queue, asked: Resources) -> QueueAmounts:
        change = QueueAmounts()
        change.add(queue, asked)
        for key in change:
            change[key] += self._promised.get(key, 0)
        return change
