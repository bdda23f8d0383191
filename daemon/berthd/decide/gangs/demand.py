"""Works out which pending members are decided together, how many of them are needed, and how close they must be."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from berthd.decide.gangs.members import Gang
from berthd.decide.gangs.refusals import TooFewMembers, UnsupportedGroup
from berthd.decide.refusal import Refusal
from berthd.model.groups import PodGroup
from berthd.model.groups.kueue import pod_set_of
from berthd.model.groups.pod_group import SubGroupPolicy, TopologyRule
from berthd.model.groups.yunikorn import slot_key, template_pod
from berthd.model.pod import Pod
from berthd.state.session import Session


@dataclass(eq=False, slots=True)
class Demand:
    """What a search must place: `count` of `pods`, and each subgroup in a domain of its own inside this one's."""

    name: str
    pods: list[Pod]
    count: int
    tasks: Mapping[str, int] = field(default_factory=dict)
    """How many of the `count` each task must supply."""
    placed: Sequence[Pod] = ()
    """The members that run already, and so fix the domain."""
    topology: TopologyRule = field(default_factory=TopologyRule)
    subgroups: Sequence["Demand"] = ()
    has_more: bool = False
    """More members wait than any domain holds, so the roomiest domain is best."""

    def flattened(self) -> "Demand":
        """Return the same members as one set, as if the subgroups had no topology."""
        if not self.subgroups:
            return self
        pods = [pod for demand in (*self.subgroups, self) for pod in demand.pods]
        count = self.count + sum(subgroup.count for subgroup in self.subgroups)
        return Demand(self.name, pods, count, self.tasks, self.placed, self.topology, has_more=self.has_more)


class Quorum:
    """Tracks what a gang still lacks as members are added."""

    def __init__(self, group: PodGroup, count: int, tasks: Mapping[str, int]) -> None:
        self._group, self._count, self.tasks = group, count, dict(tasks)

    @property
    def missing(self) -> int:
        return max(self._count, sum(self.tasks.values()))

    def wants(self, pod: Pod) -> bool:
        return self.tasks.get(self._group.task_of(pod), 0) > 0 or self._count > sum(self.tasks.values())

    def add(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            self._count -= 1
            if self.tasks.get(task := self._group.task_of(pod)):
                self.tasks[task] -= 1

    def copy(self) -> "Quorum":
        return Quorum(self._group, self._count, self.tasks)


def has_topology(gang: Gang, pod: Pod) -> bool:
    group = gang.group
    return bool(group.topology or group.subgroup_policies or group.node_rule or pod_set_of(pod))


def companions(session: Session, gang: Gang, pod: Pod) -> list[Pod] | None:
    """Return the pending members that are decided together with the pod, itself included; None if it goes alone."""
    group = gang.group
    # The first members choose the domain for all, so they look at the whole gang.
    if group.unsupported or not gang.is_complete(session) or (not gang.placed and has_topology(gang, pod)):
        pending = gang.pending(session)
    elif (key := next(iter(group.subgroups([pod])), None)) and _is_incomplete(session, gang, key):
        pending = group.subgroups(gang.pending(session)).get(key, [])
    else:
        return None
    return pending if any(other.uid == pod.uid for other in pending) else [*pending, pod]


def _is_incomplete(session: Session, gang: Gang, subgroup: tuple[SubGroupPolicy, str]) -> bool:
    return len(gang.group.subgroups(gang.counted(session)).get(subgroup, ())) < subgroup[0].size


def missing_slots(group: PodGroup, members: Iterable[Pod]) -> list[Pod]:
    """Return a template pod for each member that the task groups call for and that does not exist yet."""
    existing, slots = Counter(map(group.task_of, members)), []
    for template in group.templates:
        pod = template_pod(template.manifest)
        key = slot_key(pod) or ""
        numbers = range(group.min_task_member[template.task] - existing[template.task])
        slots += [replace(pod, uid=f"{key}/{number}", reserved_for=key) for number in numbers]
    return slots


def held_slots(session: Session, group: PodGroup) -> list[Pod]:
    """Return the placeholders that hold room for the task groups' members."""
    keys = (slot_key(template_pod(template.manifest)) or "" for template in group.templates)
    return [held for key in keys for held in session.snapshot.reservations.get(key, ()) if session.charged(held)]


def demands_for(session: Session, gang: Gang, pending: list[Pod]) -> list[Demand] | Refusal:
    """Return what to try in turn: all pending members, where that can matter, and then only those that are needed."""
    group, counted = gang.group, gang.counted(session)
    if group.unsupported:
        return UnsupportedGroup(f"the {group.unsupported} of PodGroup {group.key}")
    pending = pending + missing_slots(group, counted + pending)
    members = counted + pending
    if (missing := group.members_short(members)) > 0:
        return TooFewMembers(group.key, len(members), missing, tuple(sorted(group.tasks_short(members))))
    split = _Split(gang, counted, pending)
    least = split.least(Quorum(group, max(1, group.min_member - len(counted)), group.tasks_short(counted)))
    if least is None:
        return TooFewMembers(group.key, len(members), split.missing_in_subgroups(), ())
    everything = split.everything()
    is_mixed = group.binds_together and any(pod.shape is not pending[0].shape for pod in pending)
    can_matter = is_mixed or everything.topology or everything.subgroups
    least.has_more = bool(can_matter) and everything.flattened().count > least.flattened().count
    return [everything, least] if least.has_more else [least]


def demand_for_one(session: Session, gang: Gang, pod: Pod) -> Demand:
    """Return the demand of a member that its gang can do without."""
    return _Split(gang, gang.counted(session) if gang.group.subgroup_policies else gang.placed, [pod]).everything()


@dataclass(slots=True)
class _Subgroup:
    name: str
    topology: TopologyRule
    size: int
    pending: list[Pod]
    counted: list[Pod]
    is_mandatory: bool = False

    @property
    def short(self) -> int:
        return max(0, self.size - len(self.counted))

    def demand(self, pods: list[Pod]) -> Demand:
        placed = [pod for pod in self.counted if not pod.finished]
        return Demand(self.name, pods, len(pods), placed=placed, topology=self.topology)


class _Split:
    """Sorts the pending members into Volcano's subgroups, Kueue's pod sets, and the rest."""

    def __init__(self, gang: Gang, counted: list[Pod], pending: list[Pod]) -> None:
        group = gang.group
        self._gang, self._topology = gang, group.topology
        self._subgroups: list[_Subgroup] = []
        running, waiting = group.subgroups(counted), group.subgroups(pending)
        for policy in group.subgroup_policies:
            keys = sorted({key for key in (*running, *waiting) if key[0] is policy}, key=lambda key: key[1])
            found = [
                _Subgroup(key[1], policy.topology, policy.size, waiting.get(key, []), running.get(key, []))
                for key in keys
            ]
            found.sort(key=lambda subgroup: (subgroup.short > len(subgroup.pending), subgroup.short))
            for subgroup in found[: policy.min_subgroups]:
                subgroup.is_mandatory = True
            self._subgroups += found
        grouped = {pod.uid for pods in waiting.values() for pod in pods}
        pod_sets: dict[tuple[str, TopologyRule] | None, list[Pod]] = {}
        for pod in pending:
            if pod.uid not in grouped:
                pod_sets.setdefault(pod_set_of(pod), []).append(pod)
        self._loose = pod_sets.pop(None, [])
        for pod_set, pods in pod_sets.items():
            assert pod_set
            placed = [pod for pod in gang.placed if pod_set_of(pod) == pod_set]
            if len(pods) == len(pending) and len(placed) == len(gang.placed):
                self._topology, self._loose = self._topology & pod_set[1], pods
            else:
                self._subgroups.append(_Subgroup(pod_set[0] or "pod set", pod_set[1], 0, pods, placed))
        self._ready = [found for found in self._subgroups if len(found.pending) >= max(1, found.short)]

    def missing_in_subgroups(self) -> int:
        shorts = (subgroup.short - len(subgroup.pending) for subgroup in self._subgroups)
        return min((short for short in shorts if short > 0), default=1)

    def everything(self) -> Demand:
        subgroups = [subgroup.demand(subgroup.pending) for subgroup in self._ready]
        return self._demand(len(self._loose), {}, subgroups)

    def least(self, quorum: Quorum) -> Demand | None:
        """Return the fewest members that reach the quorum; None if that takes a subgroup that lacks pods."""
        chosen = [subgroup.pending[: subgroup.short] if subgroup.is_mandatory else [] for subgroup in self._ready]
        quorum.add(pod for pods in chosen for pod in pods)
        with_loose = quorum.copy()
        for pod in filter(with_loose.wants, self._loose):
            with_loose.add([pod])
        for subgroup, pods in zip(self._ready, chosen, strict=True):
            for pod in subgroup.pending[len(pods) :]:
                if with_loose.wants(pod) or 0 < len(pods) < subgroup.short:
                    pods.append(pod)
                    with_loose.add([pod])
                    quorum.add([pod])
        if with_loose.missing > 0:
            return None
        subgroups = [subgroup.demand(pods) for subgroup, pods in zip(self._ready, chosen, strict=True) if pods]
        return self._demand(max(0, quorum.missing), quorum.tasks, subgroups)

    def _demand(self, count: int, tasks: Mapping[str, int], subgroups: list[Demand]) -> Demand:
        gang, wanted = self._gang, {task: count for task, count in tasks.items() if count}
        subgroups.sort(key=lambda subgroup: (not subgroup.placed, -subgroup.count))
        return Demand(
            gang.group.key, self._loose if count else [], count, wanted, gang.placed, self._topology, subgroups
        )
