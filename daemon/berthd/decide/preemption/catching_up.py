"""Brings a gang's preemption up to date just before it is submitted.

Planning for thousands of members takes long enough that, in a busy cluster, some victim will have ended and a new pod
taken its place. Planning again would meet the same fate. This takes only as long as the changed nodes need.
"""

from collections import defaultdict
from collections.abc import Container, Generator

from msgspec.structs import replace

from berthd.decide.eviction.victim_index import victim_index_of
from berthd.decide.preemption.gang import as_one_pod
from berthd.decide.preemption.justification import reasons_for
from berthd.decide.preemption.planning import eviction_step
from berthd.decide.preemption.search import Search
from berthd.decide.preemption.verdicts import PreemptionPlan
from berthd.decide.preemption.victim_policy import victim_policy_for
from berthd.decide.queues.quota import shortfall
from berthd.decide.steps import Cause, Release
from berthd.model.formats.quantity import added
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.snapshot import Snapshot


def caught_up(
    session: Session, planned_on: Snapshot, plan: PreemptionPlan, barred: Container[Pod]
) -> Generator[None, None, PreemptionPlan]:
    """Return the plan with further victims on the nodes where pods that arrived since have taken the members' room.

    Where that does not help, the allocator refuses the plan as it would have.
    """
    members: dict[str, list[Pod]] = defaultdict(list)
    for pod, node in plan.preemptors:
        if session.state(node) is not planned_on.state(node):
            members[node].append(pod)
    if not members or plan.cause is Cause.GANG_DEADLOCK:
        return plan
    going = {victim.uid for victim, _ in plan.victims}
    going.update(step.hold_id for step in plan.transaction if isinstance(step, Release))
    lacking = {node: short for node, pods in members.items() if (short := _lacking(session, node, pods, going))}
    if not lacking:
        return plan
    policy = victim_policy_for(session, as_one_pod([pod for pod, _ in plan.preemptors]))
    search = Search(session, policy, (yield from victim_index_of(session)), barred)
    search.selection.restart({resource for short in lacking.values() for resource in short})
    present = filter(None, (session.charged(victim) for victim, _ in plan.victims))
    search.selection.reset((victim,) for victim in present if not victim.leaving)
    further = []
    for node, short in lacking.items():
        for (victim,) in search.units(session.states[session.table.rows[node]].pods.values()):
            if victim.uid not in going and short.keys() & victim.shape.requests and search.add((victim,)):
                further.append((victim, members[node][0]))
                going.add(victim.uid)
                short = _lacking(session, node, members[node], going)
    evictions = tuple(eviction_step(session, plan.cause, victim, preemptor) for victim, preemptor in further)
    return replace(
        plan,
        victims=(*plan.victims, *further),
        transaction=(*plan.transaction, *evictions),
        reasons=plan.reasons | reasons_for(session, replace(plan, victims=tuple(further))),
    )


def _lacking(session: Session, node: str, members: list[Pod], going: set[str]) -> dict[str, int]:
    if (state := session.state(node)) is None:
        return {}
    wanted = dict(as_one_pod(members).shape.requests)
    asked = set(wanted)
    for pod in state.pods.values():
        if pod.uid in going and not pod.frees_room:
            wanted = added(wanted, pod.shape.requests, -1)
    return shortfall(state, {resource: wanted.get(resource, 0) for resource in asked})
