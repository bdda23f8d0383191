"""Keeps a job's first pods from starting while the rest of its `minResources` is promised to jobs that have started.

A Spark job's driver starts alone, and creates its executors. If drivers took all of a queue or a cluster, no job could
ever finish. So what a started gang has not yet used of its `minResources` counts as promised to it.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from berthd.decide.filters.room import room
from berthd.decide.gangs.members import Gang, group_for, observed_members, placed_members
from berthd.decide.gangs.refusals import MinResourcesShort
from berthd.decide.queues.membership import queue_of
from berthd.decide.queues.order import standing
from berthd.decide.queues.shares import shares_of
from berthd.decide.queues.usage import QueueAmounts, usage_of
from berthd.model.formats.quantity import Resources, added
from berthd.model.formats.selectors import selector_for
from berthd.model.groups import PodGroup
from berthd.model.pod import Pod
from berthd.state.session import Session


def unused_minimum(group: PodGroup, members: Iterable[Pod]) -> Resources:
    """Return the part of the group's `minResources` that these members do not ask for."""
    unused = dict(group.min_resources)
    for pod in members if unused else ():
        for resource in unused:
            unused[resource] -= pod.shape.requests.get(resource, 0)
    return {resource: amount for resource, amount in unused.items() if amount > 0}


def _promises(session: Session, gang: Gang) -> Iterator[tuple[Pod, Resources]]:
    """Yield a member and the unused minimum of each other gang that has started."""
    for name, members in placed_members(session).items():
        group = group_for(session, name) if name != gang.name else None
        if group and unused_minimum(group, members.values()):
            succeeded = [pod for pod in observed_members(session, name) if pod.phase == "Succeeded"]
            member = next(iter(members.values()))
            if session.policy.schedules(member) and (unused := unused_minimum(group, [*members.values(), *succeeded])):
                yield member, unused


def min_resources_refusal(session: Session, gang: Gang, members: list[Pod]) -> MinResourcesShort | None:
    """Return why a gang may not start with these members, for which the session is charged."""
    group = gang.group
    if gang.placed or not (unused := unused_minimum(group, members + gang.counted(session))):
        return None
    queue, priority = queue_of(session, members[0]), members[0].shape.priority
    by_queue, in_cluster = QueueAmounts(), dict[str, int]()
    for member, promised in _promises(session, gang):
        by_queue.add(queue_of(session, member), promised)
        if member.shape.priority >= priority:
            in_cluster = added(in_cluster, promised)
    if queue:
        by_queue.add(queue, unused)
        for (full, resource, *_), over in shares_of(session).excesses(
            queue, usage_of(session).staying, by_queue, unused
        ):
            needed = group.min_resources[resource]
            return MinResourcesShort(group.key, resource, needed, needed - over, full.path)
    if standing(session, queue, members[0])[0] < 1:
        return None  # it can preempt for the rest
    # One gang may always start: it cannot deadlock alone, and an autoscaler must see the pods that it then creates.
    pool = session.table.selected(selector_for(session.policy.cluster.node_selector))
    for resource in sorted(unused.keys() & in_cluster.keys()):
        free = int(np.maximum(room(session, resource).free, 0)[pool].sum(dtype=np.float64))
        if (over := unused[resource] + in_cluster[resource] - free) > 0:
            needed = group.min_resources[resource]
            return MinResourcesShort(group.key, resource, needed, needed - over, "")
    return None
