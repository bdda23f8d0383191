"""Checks that a transaction leaves no gang with fewer members than it needs."""

from collections import defaultdict
from collections.abc import Sequence

from berthd.decide.gangs.members import gang_named
from berthd.decide.gangs.refusals import GangWouldBreak
from berthd.decide.refusal import Refusal
from berthd.model.groups import GroupName, group_named_by
from berthd.model.pod import Pod
from berthd.state.session import Session


def _by_gang(pods: Sequence[Pod]) -> dict[GroupName, list[Pod]]:
    members = defaultdict(list)
    for pod in pods:
        if name := group_named_by(pod):
            members[name].append(pod)
    return members


def incomplete_gang(session: Session, arriving: Sequence[Pod]) -> Refusal | None:
    for name, pods in _by_gang(arriving).items():
        gang = gang_named(session, name)
        if gang and not gang.can_spare(()) and gang.group.members_short(gang.counted(session) + pods) > 0:
            return GangWouldBreak(gang.group.key)
    return None


def broken_gang(session: Session, victims: Sequence[Pod]) -> Refusal | None:
    for name, pods in _by_gang(victims).items():
        gang = gang_named(session, name)
        if gang and gang.group.binds_together and len(pods) < len(gang.placed) and not gang.can_spare(pods):
            return GangWouldBreak(gang.group.key)
    return None
