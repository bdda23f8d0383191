"""Which queue a pod is in, and the base class of indexes that sum pods by queue."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TypeVar

from berthd.model.groups import VOLCANO_GROUPS, PodGroup, volcano_group_of
from berthd.model.node import NAMESPACES, Namespace
from berthd.model.pod import Pod
from berthd.model.policy.root import Policy
from berthd.model.queues.rules import NAMESPACE_QUOTA_KEYS, PARENT_QUEUE
from berthd.model.queues.tree import Queue, QueueTree, Submission
from berthd.model.queues.users import USER_INFO, USER_NAME
from berthd.model.queues.volcano import DEFAULT_QUEUE, QUEUE_ANNOTATION
from berthd.state.session import Session
from berthd.state.store import Version
from berthd.state.views import PodIndex

_REMEMBERED_LEAVES = 32768
_NO_NAMESPACES: dict[str, tuple[tuple[str, str], ...]] = {}


def _queue_annotations(namespaces: Version[Namespace]) -> dict[str, tuple[tuple[str, str], ...]]:
    keys = (PARENT_QUEUE, *NAMESPACE_QUOTA_KEYS)
    return {
        namespace.name: found
        for namespace in namespaces.values()
        if (found := tuple((key, namespace.annotations[key]) for key in keys if key in namespace.annotations))
    }


class Membership:
    """Finds a pod's queue. It holds the tree, the PodGroups and the Namespaces' annotations, and no session."""

    def __init__(self, session: Session) -> None:
        self.policy: Policy = session.policy
        self.tree: QueueTree | None = session.queues
        self.groups = session.snapshot.objects(VOLCANO_GROUPS)
        reads = self.tree and self.tree.reads_namespaces
        self.namespaces = session.derived(NAMESPACES, _queue_annotations) if reads else _NO_NAMESPACES

    def volcano_queue(self, pod: Pod) -> str:
        """Return the queue of the pod's Volcano PodGroup, or else the one in its annotation."""
        if not pod.annotations:
            return ""
        group = self.groups.get(key) if (key := volcano_group_of(pod)) else None
        return (group.queue if group else "") or pod.annotations.get(QUEUE_ANNOTATION, "")

    def submission_of(self, tree: QueueTree, pod: Pod) -> Submission:
        volcano_queue = self.volcano_queue(pod)
        return Submission(
            tree.name_given_by(pod, volcano_queue),
            pod.namespace,
            self.namespaces.get(pod.namespace, ()),
            pod.annotations.get(USER_INFO, ""),
            pod.labels.get(USER_NAME, ""),
            volcano_queue not in ("", DEFAULT_QUEUE) and not pod.node,
        )

    def submission_of_group(self, tree: QueueTree, group: PodGroup) -> Submission:
        name, annotations = tree.name_given_by(None, group.queue), self.namespaces.get(group.namespace, ())
        return Submission(name, group.namespace, annotations, needs_named_queue=group.queue not in ("", DEFAULT_QUEUE))

    def of(self, pod: Pod) -> Queue | None:
        """Return the pod's leaf; None without queues, for another scheduler's pod, or if no queue takes it."""
        tree = self.tree
        if tree is None or not self.policy.schedules(pod):
            return None
        # Every index asks this for every change of every pod. Replicas share their labels and annotations.
        volcano_queue, namespace = self.volcano_queue(pod) if self.groups else "", pod.namespace
        key = (
            id(pod.labels),
            id(pod.annotations),
            namespace,
            self.namespaces.get(namespace),
            volcano_queue,
            not pod.node,
        )
        known = tree.remembered_leaves.get(key)
        if known is None:
            if len(tree.remembered_leaves) >= _REMEMBERED_LEAVES:
                tree.remembered_leaves.clear()
            leaf = tree.place(self.submission_of(tree, pod)) or (tree.recovery if pod.node else None)
            known = tree.remembered_leaves[key] = (
                leaf,
                pod.labels,
                pod.annotations,
            )  # they must live, or their ids could recur
        return known[0]

    def of_group(self, group: PodGroup) -> Queue | None:
        """Return the leaf of a PodGroup that has no pods yet."""
        return self.tree.place(self.submission_of_group(self.tree, group)) if self.tree else None

    def differs_only_in_groups(self, other: "Membership") -> bool:
        same_namespaces = self.namespaces is other.namespaces or self.namespaces == other.namespaces
        return self.policy is other.policy and self.tree is other.tree and same_namespaces


def asks_alike(pod: Pod, other: Pod) -> bool:
    """Return whether two versions of a pod request the same, and name their queue in the same way."""
    return pod.shape is other.shape and pod.labels is other.labels and pod.annotations is other.annotations


def membership(session: Session) -> Membership:
    found: Membership | None = session.scratch.get(Membership)
    return found or session.scratch.setdefault(Membership, Membership(session))


def queue_of(session: Session, pod: Pod) -> Queue | None:
    """Return the pod's leaf; None without queues, for another scheduler's pod, or if no queue takes it."""
    return membership(session).of(pod)


class QueueIndex(PodIndex):
    """A sum over pods by queue. When a PodGroup names another queue, only its members are counted again."""

    def __init__(self, members: Membership) -> None:
        super().__init__()
        self.members = members
        self._grouped: dict[str, dict[tuple[str, str], Pod]] = {}

    @abstractmethod
    def count_in(self, members: Membership, pod: Pod, times: int) -> None:
        """Add the pod (1) or take it away (-1). `members` gives it the same queue on both occasions."""

    def count(self, pod: Pod, times: int) -> None:
        if pod.annotations and (key := volcano_group_of(pod)):
            group = self._grouped.setdefault(key, {})
            if times > 0:
                group[pod.uid, pod.node] = pod
            else:
                del group[pod.uid, pod.node]
                if not group:
                    del self._grouped[key]
        self.count_in(self.members, pod, times)

    def sync_groups(self, members: Membership) -> None:
        """Move the members of each PodGroup whose queue has changed."""
        before, self.members = self.members, members
        for key in members.groups.changed_since(before.groups) if members.groups is not before.groups else ():
            old, new = before.groups.get(key), members.groups.get(key)
            if (old and old.queue) != (new and new.queue):
                for pod in self._grouped.get(key, {}).values():
                    self.count_in(before, pod, -1)
                    self.count_in(members, pod, 1)


Index = TypeVar("Index", bound=QueueIndex)


def remembered_index(session: Session, make: Callable[[Membership], Index]) -> Index:
    """Return the memo's index of this class, with its pods as last seen. A new version of the tree starts a new one."""
    members = membership(session)
    index = session.memo.get(make, lambda: make(members))
    if index.members is not members:
        if not index.members.differs_only_in_groups(members):
            session.memo.discard(make)
            return session.memo.get(make, lambda: make(members))
        index.sync_groups(members)
    return index


def queue_index(session: Session, make: Callable[[Membership], Index]) -> Index:
    """Return the index of this class, up to date with the pods on the session's nodes."""
    index = remembered_index(session, make)
    return session.view(make, lambda: index)
