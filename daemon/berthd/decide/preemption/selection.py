"""Builds a set of victims one by one, refusing each that a guarantee, budget or gang protects beside the others."""

from collections.abc import Collection, Iterable
from enum import IntEnum

from berthd.decide.eviction.budgets import Disruptions
from berthd.decide.eviction.protections import PROTECTIONS, Spared
from berthd.decide.gangs.members import Gang, gang_named
from berthd.decide.gangs.quota import least_part
from berthd.decide.preemption.victim_policy import VictimPolicy
from berthd.model.groups import GroupName, group_named_by
from berthd.model.pod import Pod
from berthd.state.session import Session

Unit = tuple[Pod, ...]
"""Pods that are evicted or spared together: one, or all of a gang."""


class Reach(IntEnum):
    """What a search may evict. It reaches further only when it must."""

    SINGLE_PODS = 0
    """Lone pods, and the members above their gang's minimum."""
    WHOLE_GANGS = 1
    BORROWING_GANGS = 2
    """Also a gang whose queue is above its guarantee with it, and below without it."""


class Selection:
    def __init__(self, session: Session, policy: VictimPolicy) -> None:
        self.units: list[Unit] = []
        self.pods: dict[str, Pod] = {}
        self.change = policy.no_change()
        self.short: Collection[str] = ()
        self.reach = Reach.SINGLE_PODS
        self._session, self._policy, self._disruptions = session, policy, Disruptions(session)
        self._gangs: dict[GroupName, Gang | None] = {}

    def restart(self, short: Collection[str]) -> None:
        """Put everybody back. `short` has the resources in which guarantees must hold."""
        for pod in list(self.pods.values()):
            self._count(pod, -1)
        self.units, self.short = [], short

    def reset(self, units: Iterable[Unit]) -> None:
        """Make these the victims, which `add` has accepted together before."""
        self.restart(self.short)
        for unit in units:
            self.add_again(len(self.units), unit)

    def gang_of(self, pod: Pod) -> Gang | None:
        name = group_named_by(pod)
        if name is None:
            return None
        if name not in self._gangs:
            gang = gang_named(self._session, name)
            self._gangs[name] = gang if gang and gang.group.binds_together else None
        return self._gangs[name]

    def add(self, unit: Unit) -> Spared | None:
        """Add the unit, or change nothing and say why not. A whole gang replaces its members added before."""
        gang = self.gang_of(unit[0])
        if gang and len(unit) < len(gang.placed) and Spared.GANG in PROTECTIONS[self._policy.cause]:
            has_surplus = len(gang.placed) > gang.group.min_member
            if not (has_surplus and gang.can_spare((*self.pods.values(), *unit))):
                return Spared.GANG
        is_borrowing = self.reach is Reach.BORROWING_GANGS and len(unit) > 1
        if is_borrowing and (why := self._objection_to_least_part(unit)):
            return why
        added = []
        for pod in unit:
            if pod.uid not in self.pods:
                why = Spared.BUDGET if self._disruptions.refusal(pod) else None
                self._count(pod, 1)
                added.append(pod)
                if why := why or (None if is_borrowing else self._policy.objection(pod, self.change, self.short)):
                    for member in added:
                        self._count(member, -1)
                    return why
        if len(added) < len(unit):
            self.units = [earlier for earlier in self.units if earlier[0] not in unit]
        self.units.append(unit)
        return None

    def _objection_to_least_part(self, unit: Unit) -> Spared | None:
        part = least_part(unit)
        queue = self._policy.members.of(part)
        self.change.add(queue, part.shape.requests, -1)
        why = self._policy.objection(part, self.change, self.short)
        self.change.add(queue, part.shape.requests)
        return why

    def objection(self, unit: Unit) -> Spared | None:
        """Return what `add` would say of a unit none of whose pods is in the set yet."""
        why = self.add(unit)
        if why is None:
            self.put_back(len(self.units) - 1)
        return why

    def put_back(self, position: int) -> Unit:
        unit = self.units.pop(position)
        for pod in unit:
            self._count(pod, -1)
        return unit

    def add_again(self, position: int, unit: Unit) -> None:
        """Undo `put_back`."""
        self.units.insert(position, unit)
        for pod in unit:
            self._count(pod, 1)

    def _count(self, pod: Pod, times: int) -> None:
        if times > 0:
            self.pods[pod.uid] = pod
        else:
            del self.pods[pod.uid]
        self._disruptions.spend(pod, times)
        self.change.add(self._policy.members.of(pod), pod.shape.requests, -times)
