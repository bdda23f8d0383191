"""Compares two plans, pod by pod and node by node."""

from collections.abc import Mapping

from berthd.decide.gangs.members import Gang, gang_named, gang_names
from berthd.model.pod import PODS, Pod
from berthd.model.replies.plans import BatchDifference, ClusterPlan, Differences, Fate, PodDifference
from berthd.model.replies.pod_groups import GangDifference
from berthd.state.cache import Facts
from berthd.state.session import Session
from berthd.state.store import EMPTY


def _fates(plan: ClusterPlan) -> dict[str, Fate]:
    fates = {entry.pod: Fate("pending", "", entry.why) for entry in plan.pending}
    for placed in plan.placements:
        cpus = "; ".join(placed.cpusets.values())
        fates[placed.pod] = Fate("placed", placed.node, f"CPUs {cpus}" if cpus else "")
    for preemption in plan.preemptions:
        fates[preemption.pod] = Fate("preempts", preemption.node, f"evicts {', '.join(sorted(preemption.victims))}")
        fates |= dict.fromkeys(preemption.victims, Fate("preempted", "", f"for {preemption.pod}"))
    fates |= {entry.pod: Fate("evicted", "", f"to relieve {entry.node}") for entry in plan.relief}
    return fates | {move.pod: Fate("moved", move.to, f"from {move.source}") for move in plan.moves}


def _fate(key: str, fates: Mapping[str, Fate], facts: Facts) -> Fate:
    pod = facts.objects.get(PODS.id, EMPTY).get(key)
    return fates.get(key) or (Fate("stays", pod.node) if pod else Fate("absent"))


def _running_after(session: Session, gang: Gang, fates: Mapping[str, Fate]) -> list[Pod]:
    """Return the members that have a node once the plan is carried out."""
    outcomes = {pod.key: fates[pod.key].outcome for pod in gang.observed(session) if pod.key in fates}
    staying = [pod for pod in gang.placed if outcomes.get(pod.key) != "preempted"]
    return staying + [pod for pod in gang.pending(session) if outcomes.get(pod.key) in ("placed", "preempts")]


def _gang_states(session: Session, fates: dict[str, Fate]) -> dict[str, tuple[str, bool]]:
    """Return each gang's state in words, and whether it is broken. Notes in `fates` the members that then idle."""
    states = {}
    for name in gang_names(session):
        gang = gang_named(session, name)
        if gang is None or not gang.group.binds_together:
            continue
        running, succeeded = _running_after(session, gang, fates), gang.counted(session)[len(gang.placed) :]
        missing, new = gang.group.members_short(running + succeeded), sum(1 for pod in running if not pod.node)
        if not running:
            states[name[1]] = "does not run", False
        elif missing <= 0:
            states[name[1]] = f"runs with {len(running)} members" + (f", {new} of them new" if new else ""), False
        else:
            states[name[1]] = f"is broken: {len(running)} of the {len(running) + missing} members it needs run", True
            fates |= {pod.key: Fate("stays", pod.node, f"idle, as gang {name[1]} is broken") for pod in running}
    return states


def differences(before: tuple[Session, ClusterPlan], after: tuple[Session, ClusterPlan]) -> Differences:
    """List what changed. A pod that is pending in both plans is left out, even if the figures in its reason differ.

    Each plan comes with a session as it was before the plan.
    """
    (old_session, old_plan), (new_session, new_plan) = before, after
    old_facts, new_facts = old_session.snapshot.facts, new_session.snapshot.facts
    old_fates, new_fates = _fates(old_plan), _fates(new_plan)
    old_gangs, new_gangs = _gang_states(old_session, old_fates), _gang_states(new_session, new_fates)
    gangs = [
        GangDifference(name, old_gangs.get(name, ("absent", False))[0], *state)
        for name, state in sorted(new_gangs.items())
        if old_gangs.get(name) != state
    ]
    pods = []
    for key in sorted({*old_facts.objects.get(PODS.id, ()), *new_facts.objects.get(PODS.id, ())}):
        old, new = _fate(key, old_fates, old_facts), _fate(key, new_fates, new_facts)
        if old != new and not old.outcome == new.outcome == "pending":
            pods.append(PodDifference(key, old, new))
    batch = [
        BatchDifference(node, old_plan.batch[node], figures)
        for node, figures in sorted(new_plan.batch.items())
        if old_plan.batch.get(node, figures) != figures
    ]
    return Differences(pods, batch, gangs)
