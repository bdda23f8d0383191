"""Finds a gang's members in a session, and judges whether they are enough."""

from collections import Counter
from collections.abc import Generator, Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from berthd.model.groups import KOORDINATOR_GROUPS, POD_GROUP_KINDS, GroupName, PodGroup, declared_group, group_named_by
from berthd.model.pausing import shared_checkpoint
from berthd.model.pod import PODS, Pod
from berthd.state.session import Session
from berthd.state.store import EMPTY, Version
from berthd.state.views import PodIndex


class _MembersByGang(dict[GroupName, dict[str, Pod]]):
    def count(self, pod: Pod, key: str, times: int) -> None:
        if name := group_named_by(pod):
            members = self.setdefault(name, {})
            if times > 0:
                members[key] = pod
            else:
                members.pop(key, None)
                if not members:
                    del self[name]


class _PlacedMembers(PodIndex):
    """The members on nodes, less those that are leaving."""

    def __init__(self) -> None:
        super().__init__()
        self.members = _MembersByGang()

    def count(self, pod: Pod, times: int) -> None:
        if not (pod.leaving or pod.reserved_for):
            self.members.count(pod, pod.uid, times)


class _ObservedMembers:
    """Every pod that names a gang, pending and finished ones too."""

    def __init__(self) -> None:
        self.members = _MembersByGang()
        self._pods: Version[Pod] = EMPTY

    def sync(self, pods: Version[Pod]) -> None:
        for key in pods.changed_since(self._pods) if pods is not self._pods else ():
            shared_checkpoint()
            for pod, times in ((self._pods.get(key), -1), (pods.get(key), 1)):
                if pod:
                    self.members.count(pod, key, times)
        self._pods = pods


def _observed(session: Session) -> _MembersByGang:
    observed = session.memo.get(_ObservedMembers, _ObservedMembers)
    session.memo.discard(_ObservedMembers)  # the update may be paused, and nobody must find it half done
    observed.sync(session.snapshot.objects(PODS))
    session.memo.put(_ObservedMembers, observed)
    return observed.members


def observed_members(session: Session, name: GroupName) -> list[Pod]:
    return list(_observed(session).get(name, {}).values())


def gang_names(session: Session) -> list[GroupName]:
    """Return every gang that a PodGroup declares or a pod names."""
    objects = ((kind, key) for kind in POD_GROUP_KINDS for key in session.snapshot.objects(kind))
    return list({*objects, *_observed(session)})


def placed_members(session: Session) -> dict[GroupName, dict[str, Pod]]:
    """Return each gang's members on nodes, by uid. The result is valid until the session next changes."""
    return session.view(_PlacedMembers, _PlacedMembers).members


class Gang(Struct, frozen=True):
    name: GroupName
    group: PodGroup
    """With the minimums that apply now, which are lower than those declared once members have finished and gone."""
    placed: list[Pod]
    """The members on nodes, less those that are leaving."""

    @property
    def names(self) -> list[GroupName]:
        """The names that its members give: several for a gang group."""
        return [(self.name[0], key) for key in self.group.partners] if self.group.is_merged else [self.name]

    def can_spare(self, pods: Iterable[Pod]) -> bool:
        """Whether the gang has all the members that it needs without these, and no subgroup is left in part."""
        gone, group = {pod.uid for pod in pods}, self.group
        if not gone:
            return group.members_short(self.placed) <= 0
        staying = [pod for pod in self.placed if pod.uid not in gone]
        if group.is_disrupted_whole and len(staying) < len(self.placed):
            return False
        touched = group.subgroups(pod for pod in self.placed if pod.uid in gone)
        subgroups = group.subgroups(staying) if touched else {}
        if any(0 < len(subgroups.get(key, ())) < key[0].size for key in touched):
            return False
        return group.members_short(staying) <= 0

    def observed(self, session: Session) -> Iterator[Pod]:
        return (pod for name in self.names for pod in observed_members(session, name))

    def counted(self, session: Session) -> list[Pod]:
        """Return the members that count towards the minimum. Without those that succeeded, none could be retried."""
        return self.placed + [pod for pod in self.observed(session) if pod.phase == "Succeeded"]

    def is_complete(self, session: Session) -> bool:
        return self.can_spare(()) or self.group.members_short(self.counted(session)) <= 0

    def is_broken(self, session: Session) -> bool:
        """Whether it holds room, and has too few members to make use of it."""
        return bool(self.placed) and not self.is_complete(session)

    def pending(self, session: Session) -> list[Pod]:
        """Return berthd's members that wait for a node, sorted by name."""
        unplaced, placed = session.snapshot.unplaced, {pod.uid for pod in self.placed}
        waiting = (pod for pod in self.observed(session) if pod.uid not in placed and pod.uid in unplaced)
        return sorted(filter(session.policy.schedules, waiting), key=lambda pod: pod.key)


def group_for(session: Session, name: GroupName) -> PodGroup | None:
    """Return the gang as its PodGroup or its pods declare it, or None if neither does."""
    source, key = name
    found: PodGroup | None = session.snapshot.facts.objects.get(source.id, EMPTY).get(key)
    if found and source in POD_GROUP_KINDS:
        return found
    declared: dict[GroupName, PodGroup | None] = session.scratch.setdefault(group_for, {})
    if name not in declared:
        declared[name] = declared_group(name, observed_members(session, name), session.snapshot.objects)
    return declared[name]


def gang_named(session: Session, name: GroupName) -> Gang | None:
    group = group_for(session, name)
    if group is None:
        return None
    if group.partners and name[0] is KOORDINATOR_GROUPS:
        name, group = (name[0], group.partners[0]), _merged(session, group)
    gang, index = Gang(name, group, []), placed_members(session)
    for part in gang.names:
        gang.placed.extend(index.get(part, {}).values())
    if group.is_declared_by_pods or group.status.succeeded:
        return replace(gang, group=_with_present_minimums(session, gang))
    return gang


def gang_of(session: Session, pod: Pod) -> Gang | None:
    """Return the pod's gang, or None if it names none, or one that nothing declares."""
    name = group_named_by(pod)
    return gang_named(session, name) if name else None


def is_missing_member(session: Session, pod: Pod) -> bool:
    """Whether the pod's gang holds room that is of no use until more members are placed. Such pods go first."""
    name = group_named_by(pod)
    if name is None or name not in placed_members(session):
        return False
    version, broken = session.scratch.get(is_missing_member, (-1, {}))
    if version != session.version:
        _, broken = session.scratch[is_missing_member] = session.version, {}
    if name not in broken:
        gang = gang_named(session, name)
        broken[name] = gang is not None and gang.is_broken(session)
    return bool(broken[name])


def broken_gangs(session: Session) -> Generator[None, None, list[Gang]]:
    """Return berthd's gangs that hold room and have too few members to use it."""
    broken: dict[GroupName, Gang] = {}
    for name in sorted(placed_members(session), key=lambda name: (name[1], name[0].id)):
        group = group_for(session, name)
        gang = gang_named(session, name) if group and (group.binds_together or group.partners) else None
        if gang and gang.is_broken(session) and all(map(session.policy.schedules, gang.placed)):
            broken[gang.name] = gang
        yield
    return list(broken.values())


def _merged(session: Session, group: PodGroup) -> PodGroup:
    """Turn a gang group into one gang. A partner that does not exist yet needs at least one member."""
    partners = {key: group_for(session, (KOORDINATOR_GROUPS, key)) for key in group.partners}
    minimums = {key: partner.min_member if partner else 1 for key, partner in partners.items()}
    return replace(
        group, min_member=sum(minimums.values()), min_task_member=minimums, is_merged=True, is_declared_by_pods=True
    )


def _with_present_minimums(session: Session, gang: Gang) -> PodGroup:
    """Lower the minimums to the members that exist, as far as the others may have succeeded and been deleted."""
    group, counted = gang.group, gang.counted(session)
    if not group.is_declared_by_pods:
        gone = group.status.succeeded - (len(counted) - len(gang.placed))
    elif counted or (group.is_soft and 0 < group.created_at <= session.now - group.slot_seconds):
        gone = group.min_member
    else:
        gone = 0
    if gone <= 0:
        return group
    # Once task groups have started, their room is held and each member takes its share alone.
    existing = counted if group.templates else counted + gang.pending(session)
    by_task = Counter(map(group.task_of, existing))
    return replace(
        group,
        min_member=max(group.min_member - gone, min(group.min_member, len(existing))),
        min_task_member={
            task: max(count - gone, min(count, by_task[task])) for task, count in group.min_task_member.items()
        },
    )
