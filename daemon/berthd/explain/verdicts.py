"""Says of each added workload as a whole whether it would run: now, after evictions, later, or never."""

from berthd.explain.plan import finish, offline_session, simulate
from berthd.explain.template_pods import TemplatePods
from berthd.explain.what_if import Supposition
from berthd.model.pod import PODS
from berthd.model.policy.root import Policy
from berthd.model.replies.plans import ClusterPlan, WorkloadVerdict
from berthd.state.cache import Facts


def judge(workload: TemplatePods, facts: Facts, plan: ClusterPlan, policy: Policy, now: float) -> WorkloadVerdict:
    """Judge a workload, given the facts that include it and a plan for them that skips preemption delays."""
    keys = {pod.key for pod in workload.pods}

    def placed_in(plan: ClusterPlan) -> int:
        return len(keys.intersection(entry.pod for entry in plan.placements))

    def why_pending(plan: ClusterPlan) -> str:
        return next((entry.why for entry in plan.pending if entry.pod in keys), "")

    def verdict(outcome: str, why: str = "", victims: tuple[str, ...] = ()) -> WorkloadVerdict:
        return WorkloadVerdict(workload.workload, len(keys), placed_in(plan), outcome, why, victims)

    if placed_in(plan) >= workload.needed:
        return verdict("now")
    preemptions = [entry for entry in plan.preemptions if entry.pod in keys]
    if preemptions and placed_in(plan) + len(preemptions) >= workload.needed:
        return verdict("afterEvictions", victims=tuple(sorted({pod for entry in preemptions for pod in entry.victims})))
    supposition = Supposition(facts, policy, now)
    supposition.vacate(keys)
    alone = finish(simulate(offline_session(supposition.facts(), policy, now)))
    terms = (term for key in keys for term in facts.objects[PODS.id][key].shape.pod_terms)
    needs_other_pods = any(not term.repels and not term.weight for term in terms)
    if placed_in(alone) >= workload.needed or needs_other_pods:
        return verdict("later", why_pending(plan))
    return verdict("never", why_pending(alone))
