"""Works out the status that each PodGroup should have. Job controllers create no pods while theirs is `Pending`."""

from collections import Counter
from collections.abc import Generator, Mapping

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.eviction.protections import first_honoured
from berthd.decide.eviction.victim_index import victim_index_of
from berthd.decide.filters.room import room
from berthd.decide.gangs.members import observed_members
from berthd.decide.gangs.refusals import GangDoesNotFit
from berthd.decide.placement.cycle import Waiting
from berthd.decide.placement.space import allocatable
from berthd.decide.queues.admission import GroupQuotas, is_ours_to_admit
from berthd.decide.queues.membership import membership
from berthd.decide.steps import Cause
from berthd.model.formats.quantity import added, format_amount
from berthd.model.formats.selectors import selector_for
from berthd.model.groups import (
    GODEL_GROUPS,
    NATIVE_GROUPS,
    POD_GROUP_KINDS,
    PRIORITY_CLASSES,
    VOLCANO_GROUPS,
    GroupName,
    PodGroup,
)
from berthd.model.groups.pod_group import GroupStatus
from berthd.model.pod import Pod
from berthd.model.queues.tree import Queue
from berthd.state.session import Session

PENDING, INQUEUE = "Pending", "Inqueue"


class StatusChange(Struct, frozen=True):
    name: GroupName
    group: PodGroup
    status: GroupStatus


def status_changes(session: Session, waiting: Mapping[str, Waiting]) -> Generator[None, None, list[StatusChange]]:
    """Return the statuses to write, for the groups that have no pod of another scheduler's. `waiting` is by uid."""
    wanted, applicants, admission = [], [], _Admission(session)
    for kind in POD_GROUP_KINDS:
        for group in session.snapshot.objects(kind).values():
            yield
            name, members = (kind, group.key), observed_members(session, (kind, group.key))
            if kind is NATIVE_GROUPS or not all(map(session.policy.schedules, members)):
                continue
            if kind is not VOLCANO_GROUPS:
                wanted.append(StatusChange(name, group, _advanced(name, group, members)))
            elif members or is_ours_to_admit(session, group):
                refusals = [found.refusal for pod in members if (found := waiting.get(pod.uid))]
                change = StatusChange(
                    name, group, _volcano_status(group, members, refusals[0].summary() if refusals else "")
                )
                queue = membership(session).of(members[0]) if members else membership(session).of_group(group)
                if change.status.phase == PENDING:
                    applicants.append((change, queue))
                    continue
                wanted.append(change)
                # A gang that has tried and does not fit holds nothing, not even its place.
                if change.status.phase == INQUEUE and not any(isinstance(why, GangDoesNotFit) for why in refusals):
                    admission.promise(group, queue)
    applicants.sort(key=lambda pair: (-_priority(session, pair[0].group), pair[0].group.created_at, pair[0].group.key))
    for change, queue in applicants:
        admission.quotas.expect(queue, change.group.min_resources)
    for change, queue in applicants:
        if why := (yield from admission.objection(change.group, queue)):
            wanted.append(replace(change, status=replace(change.status, unschedulable=why)))
        else:
            admission.promise(change.group, queue)
            wanted.append(replace(change, status=replace(change.status, phase=INQUEUE)))
    return [change for change in wanted if change.status != change.group.status]


def _priority(session: Session, group: PodGroup) -> int:
    found = session.snapshot.objects(PRIORITY_CLASSES).get(group.priority_class)
    return found.value if found else 0


def _bound(members: list[Pod]) -> list[Pod]:
    return [pod for pod in members if pod.phase == "Succeeded" or (pod.node and not pod.finished and not pod.leaving)]


def _volcano_status(group: PodGroup, members: list[Pod], why_waiting: str) -> GroupStatus:
    phases, bound = Counter(pod.phase for pod in members), _bound(members)
    is_over = all(pod.finished for pod in members)
    # Pods that have succeeded may be deleted. They go on counting until the job is over or starts again with no pods.
    succeeded = max(phases["Succeeded"], group.status.succeeded if members else 0)
    gone = succeeded - phases["Succeeded"]
    if is_over and (len(members) + gone >= max(1, group.min_member) or group.phase == "Completed"):
        phase = "Completed"
    elif bound and group.members_short(bound) <= gone:
        phase, why_waiting = "Running", ""
    elif bound and group.phase in ("Running", "Unknown"):
        phase = "Unknown"
    else:
        phase = INQUEUE if bound or group.phase == INQUEUE else PENDING
    return GroupStatus(phase, phases["Running"], succeeded, phases["Failed"], why_waiting)


def _advanced(name: GroupName, group: PodGroup, members: list[Pod]) -> GroupStatus:
    """Return the status with its phase moved on, and never back: these kinds may have controllers of their own."""
    is_godel = name[0] is GODEL_GROUPS
    ready = _bound(members) if is_godel else [pod for pod in members if pod.phase in ("Running", "Succeeded")]
    if ready and group.members_short(ready) <= 0 and group.phase in ("", PENDING, "PreScheduling", "Scheduling"):
        return replace(group.status, phase="Scheduled" if is_godel else "Running")
    return group.status


class _Admission:
    """Admits a group whose `minResources` are free, or could be had by preemption, beside earlier groups'.

    Autoscalers and reservations act only on pods. So a group that its queue allows is also admitted if it is larger
    than the cluster, or has waited for `starvation_after`.
    """

    def __init__(self, session: Session) -> None:
        self._session, self.quotas, self._total = session, GroupQuotas(session), dict[str, int]()
        self._pool = session.table.selected(selector_for(session.policy.cluster.node_selector))

    def promise(self, group: PodGroup, queue: Queue | None) -> None:
        self.quotas.promise(queue, group.min_resources)
        if not self._outgrows_cluster(group):  # it would keep every other group out
            self._total = added(self._total, group.min_resources)

    def _outgrows_cluster(self, group: PodGroup) -> bool:
        totals = (
            allocatable(self._session, resource)[self._pool].sum(dtype=np.float64) for resource in group.min_resources
        )
        return any(amount > total for amount, total in zip(group.min_resources.values(), totals, strict=True))

    def objection(self, group: PodGroup, queue: Queue | None) -> Generator[None, None, str]:
        session, asked = self._session, group.min_resources
        if why := self.quotas.objection(group, queue):
            return why
        if queue and self.quotas.can_reclaim(queue, asked):
            return ""
        has_waited = 0 < group.created_at <= session.now - session.policy.queues.starvation_after
        if has_waited or self._outgrows_cluster(group):
            return ""
        for resource, amount in asked.items():
            lacking = amount + self._total.get(resource, 0)
            lacking -= int(np.maximum(room(session, resource).free, 0)[self._pool].sum(dtype=np.float64))
            if lacking > 0 and lacking > (yield from self._preemptible(group, queue, resource)):
                return f"the cluster has less than {format_amount(resource, amount)} of {resource} to spare"
        return ""

    def _preemptible(self, group: PodGroup, queue: Queue | None, resource: str) -> Generator[None, None, float]:
        priority = _priority(self._session, group)
        if not (group.priority_class and self._session.policy.preemption.enable):
            return 0.0
        if queue and not queue.settings.preempts_within:
            return 0.0
        index = yield from victim_index_of(self._session)
        cause = Cause.PRIORITY if self._session.queues is None else Cause.QUEUE
        lower = [
            number
            for victims, number in index.victim_classes.items()
            if not first_honoured(cause, victims.protections) and victims.priority < priority and victims.queue == queue
        ]
        return float(index.requests(resource)[np.isin(index.codes >> 1, lower)].sum())
