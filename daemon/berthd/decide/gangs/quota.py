"""Checks that a transaction leaves no gang with fewer members than it needs."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from berthd.decide.gangs.members import Gang, gang_named
from berthd.decide.gangs.refusals import GangWouldBreak
from berthd.decide.refusal import Refusal
from berthd.model.groups import GroupName, group_named_by
from berthd.model.pod import Pod
from berthd.state.session import Session


def by_gang(session: Session, pods: Sequence[Pod]) -> list[tuple[Gang, list[Pod]]]:
    """Return each gang that some of the pods belong to, with those pods."""
    members: dict[GroupName, list[Pod]] = defaultdict(list)
    for pod in pods:
        if name := group_named_by(pod):
            members[name].append(pod)
    gangs = {(gang.name, gang.group.partners): gang for name in members if (gang := gang_named(session, name))}
    return [(gang, [pod for name in gang.names for pod in members.get(name, ())]) for gang in gangs.values()]


def incomplete_gang(session: Session, arriving: Sequence[Pod]) -> Refusal | None:
    """Return a gang that these pods would join without completing it."""
    for gang, pods in by_gang(session, arriving):
        if not gang.can_spare(()) and gang.group.members_short(gang.counted(session) + pods) > 0:
            return GangWouldBreak(gang.group.key)
    return None


def broken_gang(session: Session, victims: Sequence[Pod]) -> Refusal | None:
    """Return a gang that would lose members that it needs, and not all of them."""
    for gang, pods in by_gang(session, victims):
        if gang.group.binds_together and len(pods) < len(gang.placed) and not gang.can_spare(pods):
            return GangWouldBreak(gang.group.key)
    return None


def least_part(members: Sequence[Pod]) -> Pod:
    """Return a pod that asks for one unit of each resource that the members use.

    A gang can only go whole. If its queue could lose this much, the gang runs partly on borrowed room, and may be taken
    even though that leaves the queue below its guarantee.
    """
    requests = {resource: 1 for pod in members for resource in pod.shape.requests}
    return replace(members[0], shape=replace(members[0].shape, requests=requests))
