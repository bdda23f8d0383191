"""A gang as a session sees it."""

from collections.abc import Generator, Iterable

from msgspec import Struct

from berthd.model.groups import POD_GROUP_KINDS, GroupName, PodGroup, group_named_by
from berthd.model.pod import PODS, Pod
from berthd.state.session import Session
from berthd.state.store import EMPTY, Version
from berthd.state.views import PodIndex


class _ByGroup(dict[GroupName, dict[str, Pod]]):
    def count(self, pod: Pod, key: str, times: int) -> None:
        if name := group_named_by(pod):
            members = self.setdefault(name, {})
            if times > 0:
                members[key] = pod
            else:
                members.pop(key, None)
                if not members:
                    del self[name]


class _OnNodes(PodIndex):
    def __init__(self) -> None:
        super().__init__()
        self.members = _ByGroup()

    def count(self, pod: Pod, times: int) -> None:
        if not (pod.leaving or pod.reserved_for):
            self.members.count(pod, pod.uid, times)


class _Observed:
    """Every pod that names a group, pending and finished ones too."""

    def __init__(self) -> None:
        self.members = _ByGroup()
        self._pods: Version[Pod] = EMPTY

    def follow(self, pods: Version[Pod]) -> None:
        for key in pods.changed_since(self._pods):
            for pod, times in ((self._pods.get(key), -1), (pods.get(key), 1)):
                if pod:
                    self.members.count(pod, key, times)
        self._pods = pods


def observed_members(session: Session, name: GroupName) -> list[Pod]:
    observed = session.memo.get(_Observed, _Observed)
    observed.follow(session.snapshot.objects(PODS))
    return list(observed.members.get(name, {}).values())


class Gang(Struct, frozen=True):
    name: GroupName
    group: PodGroup
    placed: list[Pod]
    """The members on nodes, less those that are leaving."""

    def can_spare(self, pods: Iterable[Pod]) -> bool:
        """Whether the gang has all the members that it needs without these."""
        gone = {pod.uid for pod in pods}
        return self.group.members_short([pod for pod in self.placed if pod.uid not in gone]) <= 0

    def counted(self, session: Session) -> list[Pod]:
        """Members that have succeeded count too, or a job's last pod could never be replaced."""
        return self.placed + [pod for pod in observed_members(session, self.name) if pod.phase == "Succeeded"]

    def is_complete(self, session: Session) -> bool:
        return self.can_spare(()) or self.group.members_short(self.counted(session)) <= 0

    def is_broken(self, session: Session) -> bool:
        """It holds room, and has too few members to make use of it."""
        return bool(self.placed) and not self.is_complete(session)

    def pending(self, session: Session) -> list[Pod]:
        """berthd's members that wait for a node, by name."""
        unplaced, placed = session.snapshot.unplaced, {pod.uid for pod in self.placed}
        waiting = (pod for pod in observed_members(session, self.name) if pod.uid in unplaced and pod.uid not in placed)
        return sorted(filter(session.policy.schedules, waiting), key=lambda pod: pod.key)


def gang_named(session: Session, name: GroupName) -> Gang | None:
    group = session.snapshot.objects(name[0]).get(name[1])
    if group is None:
        return None
    return Gang(name, group, list(session.view(_OnNodes, _OnNodes).members.get(name, {}).values()))


def gang_of(session: Session, pod: Pod) -> Gang | None:
    """None if the pod names no PodGroup, or one that does not exist."""
    name = group_named_by(pod)
    return gang_named(session, name) if name else None


def broken_gangs(session: Session) -> Generator[None, None, list[Gang]]:
    """Return berthd's gangs that hold room and have too few members to use it."""
    broken = []
    for kind in POD_GROUP_KINDS:
        for group in session.snapshot.objects(kind).values():
            gang = gang_named(session, (kind, group.key)) if group.binds_together else None
            if gang and gang.is_broken(session) and all(map(session.policy.schedules, gang.placed)):
                broken.append(gang)
            yield
    return broken
