"""The queue tree: one model for YuniKorn's file, Volcano's Queues and both kinds of ElasticQuota."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from berthd.model.annotations import pod_annotation
from berthd.model.formats.quantity import Resources
from berthd.model.pod import Pod
from berthd.model.queues.users import AccessList, UserLimit

ROOT = "root"
MAX_DEPTH = 32
DEFAULT_DELAY_SECONDS = 30.0
ANY_RESOURCE = "*"

_APPLICATION = pod_annotation("yunikorn.apache.org/app-id")


class QueueSettings(Struct, frozen=True):
    """What one queue sets. A resource that an amount omits is not judged: absent is not zero."""

    guaranteed: Resources = {}
    """The floor, below which the queue is never preempted."""
    base: Resources = {}
    """What the queue gets before weights divide the rest."""
    weights: Mapping[str, float] = {}
    """By resource, or under `ANY_RESOURCE`. In a resource that has no weight, the share is the floor or the base."""
    maximum: Resources = {}
    capped: bool = False
    """Its pods are not placed above its weighted share."""
    lends: bool = True
    """Other queues may use its guarantee while it is idle."""
    outside_shares: bool = False
    """What its pods use is deducted from the cluster before the other queues divide it."""
    rank: int = 0
    """A queue of a higher rank is served first, and reclaimed from last."""
    closed: str = ""
    """Why it takes no new pods, as a clause that follows its name."""

    reclaimable: bool = True
    """Other queues may preempt its pods while it is above its share."""
    reclaims_any_priority: bool = False
    preempts_within: bool = False
    """Its pods may preempt its own pods of lower priority."""
    min_runtime_seconds: float | None = None
    fenced: bool = False
    disabled: bool = False
    delay_seconds: float | None = None
    priority_offset: int = 0
    priority_fenced: bool = False

    access: AccessList | None = None
    user_limits: tuple[UserLimit, ...] = ()
    max_applications: int = 0
    """0 is unlimited."""
    bounds_non_preemptible: bool = False
    """The pods that may not be preempted must together fit its guarantee."""
    sorts_by_priority: bool | None = None
    sorts_fairly: bool | None = None

    def weight_in(self, resource: str) -> float | None:
        return self.weights.get(resource, self.weights.get(ANY_RESOURCE))


@dataclass(frozen=True, eq=False)
class Queue:
    """One queue, with what it inherits from its ancestors. Queues are compared and hashed by path."""

    path: str
    parent: "Queue | None" = field(repr=False)
    settings: QueueSettings
    is_leaf: bool
    template: QueueSettings | None = None
    """The settings of the leaves that placement rules create below it."""
    is_dynamic: bool = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Queue) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    @cached_property
    def lineage(self) -> tuple["Queue", ...]:
        """The queue and its ancestors, with root last."""
        return (self, *self.parent.lineage) if self.parent else (self,)

    @cached_property
    def entitlement(self) -> Resources:
        """The part of the queue's share that does not depend on demand: the larger of its floor and its base."""
        floor, base = self.settings.guaranteed, self.settings.base
        return {resource: max(floor.get(resource, 0), base.get(resource, 0)) for resource in {**floor, **base}}

    @cached_property
    def limited(self) -> tuple["Queue", ...]:
        """The queues of the lineage that have a maximum."""
        return tuple(queue for queue in self.lineage if queue.settings.maximum)

    @cached_property
    def guarantor(self) -> "Queue | None":
        """The nearest queue of the lineage that has a share of its own, fixed or weighted."""
        return next((queue for queue in self.lineage if queue.entitlement or queue.settings.weights), None)

    @cached_property
    def closed_by(self) -> "Queue | None":
        """The nearest queue of the lineage that takes no new pods."""
        return next((queue for queue in self.lineage if queue.settings.closed), None)

    @cached_property
    def is_shielded(self) -> bool:
        """Whether its pods are never victims."""
        return any(queue.settings.disabled for queue in self.lineage)

    @cached_property
    def is_reclaimable(self) -> bool:
        return all(queue.settings.reclaimable for queue in self.lineage)

    @cached_property
    def is_outside_shares(self) -> bool:
        return any(queue.settings.outside_shares for queue in self.lineage)

    @cached_property
    def has_account_limits(self) -> bool:
        """Whether anything besides a maximum or a share limits its pods."""
        lineage = (queue.settings for queue in self.lineage)
        return any(own.user_limits or own.max_applications or own.bounds_non_preemptible for own in lineage)

    @cached_property
    def delay_seconds(self) -> float:
        if self.settings.delay_seconds is not None:
            return self.settings.delay_seconds
        return self.parent.delay_seconds if self.parent else DEFAULT_DELAY_SECONDS

    @cached_property
    def min_runtime_seconds(self) -> float | None:
        if self.settings.min_runtime_seconds is None and self.parent:
            return self.parent.min_runtime_seconds
        return self.settings.min_runtime_seconds

    @cached_property
    def sorts_by_priority(self) -> bool:
        """Whether priority orders its pods, or for a parent its children."""
        if self.settings.sorts_by_priority is not None:
            return self.settings.sorts_by_priority
        return self.parent.sorts_by_priority if self.parent else True

    @cached_property
    def sorts_fairly(self) -> bool:
        """Whether the application that uses least goes first, instead of the oldest pod."""
        if self.settings.sorts_fairly is not None:
            return self.settings.sorts_fairly
        return self.parent.sorts_fairly if self.parent else False

    def priority_from_above(self, priority: int) -> int:
        """Return a pod's priority as the queue's parent sees it."""
        return self.settings.priority_offset + (0 if self.settings.priority_fenced else priority)


class Submission(NamedTuple):
    """Everything about a pod that can decide its queue."""

    queue: str
    """The name that the pod or its PodGroup gives, if any."""
    namespace: str
    namespace_annotations: tuple[tuple[str, str], ...] = ()
    user_info: str = ""
    user_name: str = ""
    needs_named_queue: bool = False
    """It names a Volcano queue, which has no fallback: a mistyped name must not escape into the default queue."""


class QueueTree(ABC):
    """One version of the queues, and the way to find a pod's leaf. Trees are compared and hashed by identity."""

    reads_namespaces = False
    """Whether annotations of a Namespace can change a pod's queue."""

    def __init__(self, queues: Mapping[str, Queue], preempts: bool, reclaims: bool = True) -> None:
        self.queues = queues
        """By path, parents first. Queues that placement rules create follow from the pods, and are not listed."""
        self.preempts = preempts
        self.reclaims = reclaims
        """Whether a queue may preempt pods of another."""
        self.recovery = Queue(f"{ROOT}.@recovery@", queues[ROOT], QueueSettings(), is_leaf=True, is_dynamic=True)
        """The leaf of running pods that belong to no queue any more."""
        self.remembered_leaves: dict[Hashable, tuple[Queue | None, object, object]] = {}
        """A cache for `Membership.of`, which lasts as long as this version of the tree."""
        settings = (own for queue in queues.values() for own in (queue.settings, queue.template) if own)
        self.has_dynamic_shares = any(own.weights or not own.lends for own in settings)
        """Whether any share or limit depends on the demand or on the size of the cluster."""

    @abstractmethod
    def name_given_by(self, pod: Pod | None, volcano_queue: str) -> str:
        """Return the queue name that a pod gives. `volcano_queue` is from its PodGroup or its Volcano annotation."""

    @abstractmethod
    def place(self, submission: Submission) -> Queue | None:
        """Return the leaf for the submission, or None if no queue takes it."""

    @abstractmethod
    def why_unplaced(self, submission: Submission) -> str:
        """Say why `place` finds no leaf, without naming anything of one pod's."""

    @abstractmethod
    def defines(self, name: str) -> bool:
        """Return whether a name without a path, such as a PodGroup gives, stands for one of the leaves."""


def application_named_by(pod: Pod) -> str:
    """Return the application that the pod's labels or annotations name, if any."""
    labels = pod.labels
    named = labels.get(_APPLICATION) or pod.annotations.get(_APPLICATION)
    return named or labels.get("applicationId") or labels.get("spark-app-selector", "")


def application_of(pod: Pod) -> str:
    return application_named_by(pod) or f"yunikorn-{pod.namespace}-autogen"
