"""The checkers, which can each refuse a move. Every simulation makes its own, so none sees another's counts."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import ClassVar

import numpy as np
from msgspec.structs import replace

from berthd.decide.devices.gpus import gpu_kinds, gpus_of, nodes_with_gpus
from berthd.decide.eviction.budgets import Disruptions
from berthd.decide.filters.base import Scores
from berthd.decide.gangs.demand import demand_for_one, has_topology
from berthd.decide.gangs.members import gang_of
from berthd.decide.moves.history import history_of, workload_key
from berthd.decide.moves.protection import why_not_movable
from berthd.decide.moves.replicas import spare_replicas
from berthd.decide.moves.values import Blame, MoveRefusal, PlanInputs, Tally
from berthd.decide.placeholders import reservations_for
from berthd.decide.placement.domains import present_domains
from berthd.decide.queues.membership import queue_of
from berthd.decide.queues.quota import quota_refusal
from berthd.decide.queues.unread import unread_sources
from berthd.decide.refusal import Refusal
from berthd.model.annotations import pod_annotation
from berthd.model.formats.times import format_duration, format_time
from berthd.model.pod import Pod, is_system_critical
from berthd.model.policy.rescheduling import MovePolicy, Throttle
from berthd.model.workloads import Budget
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.table import Mask

_CAN_BE_PREEMPTED = pod_annotation("godel.bytedance.com/can-be-preempted")
_GPU_WEIGHT = 4.0
"""In a node's fullness, unless the policy gives weights. CPU and memory have 1 each."""
LACKS_A_RESOURCE = -1.0


class Checker:
    name: ClassVar[str]
    optional: ClassVar[bool] = False
    """Whether it runs only if the policy's `checkers` lists it. A limit that the policy sets always applies."""

    def __init__(self, session: Session, policy: MovePolicy, inputs: PlanInputs) -> None:
        self.session, self.policy = session, policy

    def check_pod(self, pod: Pod) -> MoveRefusal | None:
        """Return why the pod may not move, whatever the target."""
        return None

    def targets(self, pod: Pod) -> Mask | None:
        """Return the rows that the pod may go to, or None for all. The session shows it gone from its node."""
        return None

    def why_not(self, pod: Pod, row: int) -> str:
        """Explain a row that `targets` leaves out."""
        raise NotImplementedError

    def count(self, pod: Pod, row: int, times: int) -> None:
        """Count an accepted move, or with -1 take it back."""

    def against(self, why: str, blame: Blame = Blame.POD) -> MoveRefusal | None:
        return MoveRefusal(self.name, blame, why) if why else None


class Protection(Checker):
    name = "protection"

    def __init__(self, session: Session, policy: MovePolicy, inputs: PlanInputs) -> None:
        super().__init__(session, policy, inputs)
        self._short = {pod.owner.uid for pod in inputs.pending if pod.owner}
        self._verdicts: dict[Hashable, MoveRefusal | None] = {}
        self._admitted: set[Hashable] = set()

    def check_pod(self, pod: Pod) -> MoveRefusal | None:
        if pod.reserved_for or pod.binding or pod.evicting or pod.terminating:
            return self._judge(pod)
        key = pod.equivalence_key, pod.has_local_storage, pod.ready, pod.starting_since
        try:
            return self._verdicts[key]
        except KeyError:
            return self._verdicts.setdefault(key, self._judge(pod))

    def _judge(self, pod: Pod) -> MoveRefusal | None:
        why = why_not_movable(self.session, self.policy, pod)
        if not why and pod.owner and pod.owner.uid in self._short:
            # That pod would take the held room, and the replacement would be left pending in its place.
            why = f"its {pod.owner.kind} has a pending pod"
        if not why and pod.owner and spare_replicas(self.session, self.policy, pod) == 0:
            why = f"it is the last ready pod of its {pod.owner.kind}, and min_replicas is not 1"
        if not why and (refusal := self._queue_refusal(pod)):
            why = f"its replacement would not be admitted: {refusal}"
        return self.against(why)

    def _queue_refusal(self, pod: Pod) -> Refusal | None:
        """Ask the queues about the replacement: a maximum may have been lowered, or a placement rule removed."""
        has_unread_objects = bool(unread_sources(self.session))
        if self.session.queues is None and not has_unread_objects:
            return None
        replacement = replace(pod, node="")
        queue = queue_of(self.session, replacement)
        key = queue, self.session.policy.schedules(pod), is_system_critical(pod), *pod.shape.requests
        if key in self._admitted and not (has_unread_objects or (queue and queue.has_account_limits)):
            return None
        refusal = quota_refusal(self.session, [replacement], victims=[pod])
        if refusal is None and not reservations_for(self.session, pod):
            self._admitted.add(key)  # it takes what the pod gives back, so the amounts do not matter
        return refusal


class MoveDisruptions(Disruptions):
    """Counts a pod that is not ready too, unless its budget says `unhealthyPodEvictionPolicy: AlwaysAllow`.

    That is stricter than the Eviction API. No move is urgent, and the pod may be ready by the time its turn comes.
    """

    def __init__(self, session: Session) -> None:
        self._by_uid: dict[str, tuple[Budget, ...]] = {}
        super().__init__(session)

    def charged_budgets(self, pod: Pod) -> tuple[Budget, ...]:
        found = self._by_uid.get(pod.uid)
        if found is None:
            found = super().charged_budgets(replace(pod, phase="Running", ready=True))
            if not pod.ready and len(found) == 1 and found[0].always_allows_unready:
                found = ()
            self._by_uid[pod.uid] = found
        return found


class Budgets(Checker):
    name = "budgets"

    def __init__(self, session: Session, policy: MovePolicy, inputs: PlanInputs) -> None:
        super().__init__(session, policy, inputs)
        self.may_wait = False
        """Whether a move may count on a disruption that an earlier move gives back."""
        self._disruptions = MoveDisruptions(session)
        for goal in inputs.earlier:
            for move in goal.moves:
                self._disruptions.spend(move.pod)

    def check_pod(self, pod: Pod) -> MoveRefusal | None:
        refusal = self._disruptions.refusal(pod)
        if refusal is None:
            return None
        budgets = self._disruptions.charged_budgets(pod)
        if len(budgets) > 1:
            return self.against(str(refusal))
        return (
            None if self.may_wait and budgets[0].disruptions_allowed > 0 else self.against(str(refusal), Blame.BUDGET)
        )

    def awaited(self, pod: Pod) -> str:
        """Return the budget that has nothing left for the pod now, if any."""
        return self._disruptions.charged_budgets(pod)[0].key if self.may_wait and self._disruptions.refusal(pod) else ""

    def count(self, pod: Pod, row: int, times: int) -> None:
        self._disruptions.spend(pod, times)


class Backoff(Checker):
    name = "back-off"

    def __init__(self, session: Session, policy: MovePolicy, inputs: PlanInputs) -> None:
        super().__init__(session, policy, inputs)
        self._history = history_of(session)

    def check_pod(self, pod: Pod) -> MoveRefusal | None:
        failures, until = self._history.backoff(
            workload_key(pod.namespace, pod.owner), self.session.policy.rescheduling
        )
        if until <= self.session.now:
            return None
        moves = "move" if failures == 1 else f"{failures} moves"
        return self.against(f"its workload's last {moves} failed, so it is left alone until {format_time(until)}")


class Limits(Checker):
    name = "limits"

    def __init__(self, session: Session, policy: MovePolicy, inputs: PlanInputs) -> None:
        super().__init__(session, policy, inputs)
        self._tally = Tally(policy.limits)

    def check_pod(self, pod: Pod) -> MoveRefusal | None:
        limit = self._tally.reached(pod)
        return self.against(f"the plan has reached {limit}") if limit else None

    def count(self, pod: Pod, row: int, times: int) -> None:
        self._tally.count(pod, times)


class _Throttling(Checker):
    def __init__(self, session: Session, policy: MovePolicy, inputs: PlanInputs) -> None:
        super().__init__(session, policy, inputs)
        self.plan_id = inputs.plan_id
        self._past: dict[tuple[str, str, str], list[tuple[float, str]]] = defaultdict(list)
        labels = {throttle.label for throttle in policy.throttles}
        for past in history_of(session).moves:
            for label in labels.intersection(past.spec.pod_labels):
                key = past.spec.pod.namespace, label, past.spec.pod_labels[label]
                self._past[key].append((past.started_at, past.spec.plan))

    def applying(self, pod: Pod, throttles: Iterable[Throttle]) -> list[Throttle]:
        """Return the throttles for the pod. One that names its preemptibility shadows the label's others."""
        stated = {"true": True, "false": False}.get(pod.annotations.get(_CAN_BE_PREEMPTED, ""))
        matching = [
            entry for entry in throttles if entry.label in pod.labels and entry.can_be_preempted in (None, stated)
        ]
        shadowed = {entry.label for entry in matching if entry.can_be_preempted is not None}
        return [entry for entry in matching if entry.can_be_preempted is not None or entry.label not in shadowed]

    def recent(self, pod: Pod, throttle: Throttle) -> list[str]:
        """Return the plan of each move in the window."""
        past = self._past.get((pod.namespace, throttle.label, pod.labels[throttle.label]), ())
        return [plan for at, plan in past if at > self.session.now - throttle.window]

    def over(self, pod: Pod, throttle: Throttle, what: str, count: int, limit: int | None) -> MoveRefusal | None:
        if limit is None or count < limit:
            return None
        group = f"{throttle.label}={pod.labels[throttle.label]}"
        return self.against(f"{what} of {group} in {format_duration(throttle.window)}: {count} of {limit} allowed")


class PodThrottle(_Throttling):
    name = "throttle"

    def __init__(self, session: Session, policy: MovePolicy, inputs: PlanInputs) -> None:
        super().__init__(session, policy, inputs)
        self._planned: Counter[tuple[str, str, str]] = Counter()
        for goal in inputs.earlier:
            for move in goal.moves:
                self.count(move.pod, -1, 1)

    def check_pod(self, pod: Pod) -> MoveRefusal | None:
        for throttle in self.applying(pod, (entry for entry in self.policy.throttles if entry.moves is not None)):
            planned = self._planned[pod.namespace, throttle.label, pod.labels[throttle.label]]
            if refusal := self.over(pod, throttle, "moves", len(self.recent(pod, throttle)) + planned, throttle.moves):
                return refusal
        return None

    def count(self, pod: Pod, row: int, times: int) -> None:
        for label in {throttle.label for throttle in self.policy.throttles}.intersection(pod.labels):
            self._planned[pod.namespace, label, pod.labels[label]] += times


class GroupThrottle(_Throttling):
    """Counts plans, not pods, so that one plan may move a whole group."""

    name = "group-throttle"

    def check_pod(self, pod: Pod) -> MoveRefusal | None:
        for throttle in self.applying(pod, (entry for entry in self.policy.throttles if entry.plans is not None)):
            plans = set(self.recent(pod, throttle)) - {self.plan_id}
            if refusal := self.over(pod, throttle, "earlier plans with moves", len(plans), throttle.plans):
                return refusal
        return None


def sub_cluster_of(pod: Pod, label: str) -> str:
    return next((term.values[0] for term in pod.shape.node_rule.selector.requirements if term.key == label), "")


class PendingPods(Checker):
    name = "pending-pods"

    def __init__(self, session: Session, policy: MovePolicy, inputs: PlanInputs) -> None:
        super().__init__(session, policy, inputs)
        self._label = session.policy.rescheduling.sub_cluster_label
        self._pending = Counter(sub_cluster_of(pod, self._label) for pod in inputs.pending)

    def check_pod(self, pod: Pod) -> MoveRefusal | None:
        name = sub_cluster_of(pod, self._label)
        limit = self.policy.max_pending_pods_in.get(name, self.policy.max_pending_pods)
        if limit is None or self._pending[name] <= limit:
            return None
        where = f" in sub-cluster {name}" if name else ""
        return self.against(f"pending pods{where}: {self._pending[name]}, which is more than {limit}")


def fullness(session: Session, policy: MovePolicy) -> Scores:
    """Return for each node the weighted mean of requested over allocatable, or `LACKS_A_RESOURCE`."""
    weights = tuple(policy.weights.items())
    whole = sum(policy.weights.values())

    def of(state: NodeState) -> float:
        total, allocatable, requested = 0.0, state.node.allocatable, state.requested
        for resource, weight in weights:
            if not allocatable.get(resource):
                return LACKS_A_RESOURCE
            total += weight * requested.get(resource, 0) / allocatable[resource]
        return round(total / whole, 12)  # so that a node at exactly the threshold counts as at it

    full = session.column(("fullness", weights), of, np.float64)
    if policy.resources is not None or not gpu_kinds(session):
        return full
    kinds = gpus_of(session).kinds.values()
    gpus, free = sum(kind.total for kind in kinds), sum(kind.free for kind in kinds)
    with_gpus = (full * whole + (1 - free / np.maximum(gpus, 1)) * _GPU_WEIGHT) / (whole + _GPU_WEIGHT)
    return np.where(nodes_with_gpus(session) & (full != LACKS_A_RESOURCE), with_gpus.round(12), full)


class SameTopology(Checker):
    """A member stays in its present domain for each of its group's topology keys, and within its node selector."""

    name = "same-topology"
    optional = True

    def _rules(self, pod: Pod) -> dict[str, Mask]:
        session, table = self.session, self.session.table
        gang = gang_of(session, pod)
        if gang is None or not has_topology(gang, pod):
            return {}
        group, whole, rules = gang.group, demand_for_one(session, gang, pod), {}
        for demand in (whole, *whole.subgroups):
            for level, mask in present_domains(session, demand.topology, pod, demand.placed).items():
                rules[f"it is in another {level} than group {demand.name}"] = mask
        if group.node_rule:
            rules[f"it is outside the node selector of group {group.key}"] = table.matching(group.node_rule)
        return rules

    def targets(self, pod: Pod) -> Mask | None:
        passing = None
        for mask in self._rules(pod).values():
            passing = mask if passing is None else passing & mask
        return passing

    def why_not(self, pod: Pod, row: int) -> str:
        return next(why for why, mask in self._rules(pod).items() if not mask[row])
