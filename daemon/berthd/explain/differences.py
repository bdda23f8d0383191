"""Compares two plans, pod by pod and node by node."""

from collections.abc import Mapping

from berthd.model.pod import PODS
from berthd.model.replies.plans import BatchDifference, ClusterPlan, Differences, Fate, PodDifference
from berthd.state.cache import Facts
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


def differences(before: tuple[Facts, ClusterPlan], after: tuple[Facts, ClusterPlan]) -> Differences:
    """List what changed. A pod that is pending in both plans is left out, even if the figures in its reason differ."""
    (old_facts, old_plan), (new_facts, new_plan) = before, after
    old_fates, new_fates = _fates(old_plan), _fates(new_plan)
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
    return Differences(pods, batch)
