"""The table of protections: which pods each cause of eviction must leave alone.

A protection either belongs to one pod, such as "it is a static pod", or depends on who else is evicted, such as a
PodDisruptionBudget. Planners call `why_protected` to find their candidates. `eviction_refusal` judges a whole set of
victims, and the allocator calls it for every transaction, so no planner can evict a pod that this table protects.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import ClassVar

from msgspec import Struct

from berthd.decide.eviction.budgets import Disruptions
from berthd.decide.eviction.opt_outs import do_not_move_annotation, is_not_preemptible
from berthd.decide.gangs.quota import broken_gang, by_gang, least_part
from berthd.decide.queues.membership import Membership, membership
from berthd.decide.queues.quota import guarantee_refusal
from berthd.decide.queues.reclaim import Claimant, is_within_min_runtime, summed_requests
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Cause
from berthd.model.batch.colocation_node import is_batch_pod
from berthd.model.kinds import Change
from berthd.model.pod import Pod, is_daemon_set_pod, is_static_pod, is_system_critical, requires_its_node
from berthd.model.queues.tree import Queue
from berthd.model.topology.report import is_device
from berthd.state.session import Session


class Spared(Enum):
    """Why a pod is not evicted. The values are shown to users."""

    # Protections of one pod.
    OVERDUE = "it is long past its deletion time"
    LEAVING = "it is leaving already"
    HELD = "it is room held for another pod"
    ARRIVING = "it is only now being bound"
    STATIC_POD = "it is a static pod"
    DAEMON_SET = "it belongs to a DaemonSet"
    SYSTEM_CRITICAL = "it is a system-critical pod in kube-system"
    OTHER_SCHEDULER = "another scheduler placed it"
    NO_QUEUE = "another scheduler placed it, so it is in no queue"
    DISABLED = "its queue has preemption disabled"
    NOT_PREEMPTIBLE = "it is marked as not preemptible"
    DO_NOT_MOVE = "an annotation forbids moving it"
    MIN_RUNTIME = "it has not yet run for its minimum run time"

    # Protections that depend on the preemptor, or on the other victims.
    BUDGET = "its PodDisruptionBudget allows no more disruptions"
    GANG = "its gang needs it, and is taken only whole"
    GUARANTEE = "losing it would take a queue below its guarantee"
    OUTSIDE_FENCE = "its queue is outside the fence"
    NOT_RECLAIMABLE = "other queues may not reclaim from its queue"
    WITHIN_GUARANTEE = "its queue is not above its guarantee"
    WITHIN_SHARE = "its queue is not above its share"
    SERVICE = "it is a service, and the pending pod runs on batch capacity alone"

    # Reasons that a planner has for passing over a pod that it could evict.
    PRIORITY = "its priority is too high"
    SAME_QUEUE = "it is in the same queue"
    SAME_APPLICATION = "it belongs to the same application or gang"
    SHARE = "losing it would take its queue too far below its share"
    NOT_ENTITLED = "it is in another queue, and the pending pod is not within its own queue's share"
    COMPANION = "the pending pod's affinity needs it"
    REFUSED = "its eviction was refused a moment ago"
    OPTED_OUT = "it opted out, and others made enough room"
    NOT_NEEDED = "others made enough room"
    OTHER_NODE = "another node was the better choice"
    NOT_ENOUGH = "it may go, but that would not be enough"


_ALWAYS = {Spared.OVERDUE, Spared.LEAVING, Spared.HELD, Spared.ARRIVING, Spared.STATIC_POD, Spared.BUDGET}
_PREEMPTION = {*_ALWAYS, Spared.DAEMON_SET, Spared.NOT_PREEMPTIBLE, Spared.DISABLED, Spared.GANG, Spared.SERVICE}
_UNDER_QUEUES = {*_PREEMPTION, Spared.SYSTEM_CRITICAL, Spared.OTHER_SCHEDULER, Spared.NO_QUEUE}
_BETWEEN_QUEUES = {*_UNDER_QUEUES, Spared.GUARANTEE, Spared.OUTSIDE_FENCE, Spared.NOT_RECLAIMABLE}

PROTECTIONS: dict[Cause, set[Spared]] = {
    Cause.PRIORITY: {*_PREEMPTION, Spared.OTHER_SCHEDULER, Spared.MIN_RUNTIME},
    Cause.QUEUE: {*_BETWEEN_QUEUES, Spared.WITHIN_SHARE, Spared.MIN_RUNTIME},
    Cause.GANG_DEADLOCK: _BETWEEN_QUEUES,
    Cause.DAEMON_SET: _UNDER_QUEUES,  # the pod can run on no other node, so guarantees and fences give way
    # Any tenant can create a DaemonSet or set a label, and neither may keep the cluster's DNS pending.
    Cause.SYSTEM_CRITICAL: {*_ALWAYS, Spared.OTHER_SCHEDULER, Spared.GANG},
    Cause.EXTENDER: {*_PREEMPTION, Spared.GUARANTEE},
    Cause.EXTENDER_SYSTEM_CRITICAL: _ALWAYS,
    Cause.RESCHEDULING: {*_ALWAYS, Spared.DAEMON_SET, Spared.DO_NOT_MOVE},
    Cause.PRESSURE: {*_ALWAYS, Spared.DAEMON_SET, Spared.SYSTEM_CRITICAL},  # a node's health outranks queues and gangs
    Cause.BATCH_STARVED: {*_ALWAYS, Spared.DAEMON_SET, Spared.SYSTEM_CRITICAL, Spared.DO_NOT_MOVE},
}


class Eviction(Struct, frozen=True):
    """Pods that are to be evicted together."""

    cause: Cause
    victims: Sequence[Pod]
    preemptors: Sequence[tuple[Pod, str]] = ()
    """The pending pods that get the room, each with its node."""


class Protected(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.TIME
    pod: str
    why: Spared

    def summary(self) -> str:
        return f"pod {self.pod} may not be evicted: {self.why.value}"


def protections_of(members: Membership, pod: Pod) -> tuple[Spared, ...]:
    """Return the protections that the pod has by itself, whether or not a given cause honours them."""
    if pod.leaving:
        return (Spared.OVERDUE if pod.overdue else Spared.LEAVING,)
    if pod.reserved_for:
        return (Spared.HELD,)
    if pod.binding:
        return (Spared.ARRIVING,)
    is_foreign, queue = not members.policy.schedules(pod), members.of(pod)
    applies = (
        (Spared.STATIC_POD, is_static_pod(pod)),
        (Spared.DAEMON_SET, is_daemon_set_pod(pod)),
        (Spared.SYSTEM_CRITICAL, is_system_critical(pod)),
        (Spared.OTHER_SCHEDULER, is_foreign and members.policy.preemption.spare_other_schedulers),
        (Spared.NO_QUEUE, is_foreign and members.tree is not None),
        (Spared.DISABLED, queue is not None and queue.is_shielded),
        (Spared.NOT_PREEMPTIBLE, is_not_preemptible(pod)),
        (Spared.DO_NOT_MOVE, pod.annotations and do_not_move_annotation(pod)),
    )
    return tuple([protection for protection, holds in applies if holds])


def first_honoured(cause: Cause, protections: Iterable[Spared]) -> Spared | None:
    """Return the first of a pod's protections that the cause must honour."""
    return next(filter(PROTECTIONS[cause].__contains__, protections), None)


def why_protected(session: Session, cause: Cause, pod: Pod) -> Spared | None:
    """Return what keeps this pod from being evicted for the cause, whoever else is."""
    return first_honoured(cause, protections_of(membership(session), pod)) or why_too_young(session, cause, pod)


def why_too_young(session: Session, cause: Cause, pod: Pod) -> Spared | None:
    """Return the one protection that ends with time, and that an index of pods therefore cannot hold."""
    is_honoured = Spared.MIN_RUNTIME in PROTECTIONS[cause]
    return Spared.MIN_RUNTIME if is_honoured and is_within_min_runtime(membership(session), pod, session.now) else None


def preemption_cause(session: Session, preemptor: Pod) -> Cause:
    """Return the cause under which one of berthd's pending pods preempts."""
    if is_system_critical(preemptor):
        return Cause.SYSTEM_CRITICAL
    if session.queues is None:
        return Cause.PRIORITY
    return Cause.DAEMON_SET if requires_its_node(preemptor) else Cause.QUEUE


def eviction_refusal(session: Session, eviction: Eviction) -> Refusal | None:
    """Return why these victims may not be evicted together. The session must not show them as leaving yet."""
    for victim in eviction.victims:
        if why := why_protected(session, eviction.cause, victim):
            return Protected(victim.key, why)
    for protection, check in _JOINT_CHECKS.items():
        if protection in PROTECTIONS[eviction.cause] and (refusal := check(session, eviction)):
            return refusal
    return None


def _budget_refusal(session: Session, eviction: Eviction) -> Refusal | None:
    disruptions = Disruptions(session)
    for victim in eviction.victims:
        if refusal := disruptions.refusal(victim):
            return refusal
        disruptions.spend(victim)
    return None


def must_spare_services(cause: Cause, preemptor: Pod) -> bool:
    """Return whether the preemptor may evict batch pods only. One that also needs a device competes like any other."""
    wants_device = any(map(is_device, preemptor.shape.requests))
    return Spared.SERVICE in PROTECTIONS[cause] and is_batch_pod(preemptor) and not wants_device


def _service_refusal(session: Session, eviction: Eviction) -> Refusal | None:
    if not eviction.preemptors or not all(must_spare_services(eviction.cause, pod) for pod, _ in eviction.preemptors):
        return None
    return next(
        (Protected(victim.key, Spared.SERVICE) for victim in eviction.victims if not is_batch_pod(victim)), None
    )


def _guarantee_refusal(session: Session, eviction: Eviction) -> Refusal | None:
    refusal = guarantee_refusal(session, eviction.preemptors, eviction.victims)
    if refusal is None or eviction.cause is not Cause.QUEUE:
        return refusal
    # The largest gang that a queue loses whole may take it below its guarantee.
    gangs = by_gang(session, eviction.victims)
    whole = [pods for gang, pods in gangs if gang.group.binds_together and 1 < len(pods) == len(gang.placed)]
    totals: Counter[str] = Counter()
    for victim in eviction.victims:
        totals.update(victim.shape.requests)
    whole.sort(key=lambda pods: sum(n / totals[name] for pod in pods for name, n in pod.shape.requests.items()))
    borrowing = {membership(session).of(pods[0]): pods for pods in whole}.values()
    excused = {pod.uid for pods in borrowing for pod in pods}
    others = [victim for victim in eviction.victims if victim.uid not in excused]
    return guarantee_refusal(session, eviction.preemptors, [*others, *map(least_part, borrowing)])


def _fence_refusal(session: Session, eviction: Eviction) -> Refusal | None:
    members = membership(session)
    for leaf in filter(None, {members.of(preemptor) for preemptor, _ in eviction.preemptors}):
        fence = next((queue for queue in leaf.lineage if queue.settings.fenced), None)
        for victim in eviction.victims if fence else ():
            if (queue := members.of(victim)) and fence not in queue.lineage:
                return Protected(victim.key, Spared.OUTSIDE_FENCE)
    return None


def _from_other_queues(session: Session, eviction: Eviction) -> dict[Queue, Pod]:
    """Return one victim of each queue that no preemptor is in."""
    members = membership(session)
    own = {members.of(preemptor) for preemptor, _ in eviction.preemptors}
    return {queue: victim for victim in eviction.victims if (queue := members.of(victim)) and queue not in own}


def _reclaim_refusal(session: Session, eviction: Eviction) -> Refusal | None:
    for queue, victim in _from_other_queues(session, eviction).items():
        if session.queues and not (session.queues.reclaims and queue.is_reclaimable):
            return Protected(victim.key, Spared.NOT_RECLAIMABLE)
    return None


def _share_refusal(session: Session, eviction: Eviction) -> Refusal | None:
    """Shares follow demand, so a queue that was above its share when the plan was made may not be any more."""
    members, preemptors = membership(session), [preemptor for preemptor, _ in eviction.preemptors]
    requests = summed_requests(preemptors)
    claimants = [Claimant(session, leaf, requests) for leaf in set(map(members.of, preemptors)) if leaf]
    for queue, victim in _from_other_queues(session, eviction).items():
        if claimants and not any(claimant.is_above_share(queue) for claimant in claimants):
            return Protected(victim.key, Spared.WITHIN_SHARE)
    return None


_JOINT_CHECKS: dict[Spared, Callable[[Session, Eviction], Refusal | None]] = {
    Spared.SERVICE: _service_refusal,
    Spared.OUTSIDE_FENCE: _fence_refusal,
    Spared.GANG: lambda session, eviction: broken_gang(session, eviction.victims),
    Spared.GUARANTEE: _guarantee_refusal,
    Spared.NOT_RECLAIMABLE: _reclaim_refusal,
    Spared.WITHIN_SHARE: _share_refusal,
    Spared.BUDGET: _budget_refusal,
}
