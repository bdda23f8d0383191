"""Which queue a pod is in, and the base for sums over pods that depend on it."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TypeVar

from berthd.model.groups import VOLCANO_GROUPS, PodGroup, group_named_by
from berthd.model.node import NAMESPACES, Namespace
from berthd.model.pod import Pod
from berthd.model.policy.root import Policy
from berthd.model.queues.tree import Queue, QueueTree, Submission, queue_named_by, submission_of
from berthd.state.session import Session
from berthd.state.store import Version
from berthd.state.views import PodIndex

_PARENT_QUEUE = "yunikorn.apache.org/parentqueue"
_UNSET = ("", "default")
"""Volcano's CRD fills in `default`."""


def _parent_queues(namespaces: Version[Namespace]) -> dict[str, str]:
    return {each.name: queue for each in namespaces.values() if (queue := each.annotations.get(_PARENT_QUEUE))}


class Membership:
    """Besides the pod, its PodGroup and its namespace have a say. This holds them, and no session."""

    def __init__(self, session: Session) -> None:
        self.policy: Policy = session.policy
        self.tree: QueueTree | None = session.queues
        self.groups = session.snapshot.objects(VOLCANO_GROUPS)
        reads = self.tree and self.tree.reads_parent_queues
        self.parent_queues = session.derived(NAMESPACES, _parent_queues) if reads else {}

    def asked_by(self, pod: Pod) -> str:
        """The name that the `provided` rule gets."""
        named = queue_named_by(pod)
        if self.tree and pod.annotations and (name := group_named_by(pod)) and name[0] is VOLCANO_GROUPS:
            group = self.groups.get(name[1])
            if group and not (named and group.queue in _UNSET):
                return self.tree.path_of_flat_name(group.queue)
        return named

    def of(self, pod: Pod) -> Queue | None:
        if self.tree is None or not self.policy.schedules(pod):
            return None
        submission = submission_of(pod, self.asked_by(pod), self.parent_queues.get(pod.namespace, ""))
        return self.tree.place(submission) or (self.tree.recovery if pod.node else None)

    def of_group(self, group: PodGroup) -> Queue | None:
        """For a group that has no pods to ask."""
        if self.tree is None:
            return None
        parent_queue = self.parent_queues.get(group.namespace, "")
        return self.tree.place(Submission(self.tree.path_of_flat_name(group.queue), group.namespace, parent_queue))


def membership(session: Session) -> Membership:
    found: Membership | None = session.scratch.get(Membership)
    return found or session.scratch.setdefault(Membership, Membership(session))


def queue_of(session: Session, pod: Pod) -> Queue | None:
    """None without a queues file, for another scheduler's pod, and for a pending pod that no rule places."""
    return membership(session).of(pod)


class QueueIndex(PodIndex):
    """A sum over pods by queue. When a PodGroup names another queue, only its members are counted again."""

    def __init__(self, members: Membership) -> None:
        super().__init__()
        self.members = members
        self._grouped: dict[str, dict[tuple[str, str], Pod]] = {}

    @abstractmethod
    def count_in(self, members: Membership, pod: Pod, times: int) -> None:
        """Like `count`. `members` gives the same queue for a pod when it is taken away as when it was added."""

    def count(self, pod: Pod, times: int) -> None:
        if pod.annotations and (name := group_named_by(pod)) and name[0] is VOLCANO_GROUPS:
            group = self._grouped.setdefault(name[1], {})
            if times > 0:
                group[pod.uid, pod.node] = pod
            else:
                del group[pod.uid, pod.node]
                if not group:
                    del self._grouped[name[1]]
        self.count_in(self.members, pod, times)

    def follow(self, members: Membership) -> None:
        before, self.members = self.members, members
        for key in members.groups.changed_since(before.groups):
            old, new = before.groups.get(key), members.groups.get(key)
            if (old and old.queue) != (new and new.queue):
                for pod in self._grouped.get(key, {}).values():
                    self.count_in(before, pod, -1)
                    self.count_in(members, pod, 1)


Index = TypeVar("Index", bound=QueueIndex)


def queue_index(session: Session, make: Callable[[Membership], Index]) -> Index:
    members = membership(session)
    key = make, session.policy, frozenset(members.parent_queues.items())
    index = session.view(key, lambda: make(members))
    if index.members is not members:
        index.follow(members)
    return index
