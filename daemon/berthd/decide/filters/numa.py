"""Filters nodes by whether their kubelet would admit the pod into its NUMA zones, and scores how well it would fit."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import inf

import numpy as np

from berthd.decide.filters.base import TOP_SCORE, Filter, Scorer, Scores
from berthd.decide.numa.interleavings import Race
from berthd.decide.numa.projection import Projection, projection_of
from berthd.decide.numa.refusals import NotAdmitted, NoUsableReport, OtherPolicy, RejectedBefore, Unsettled
from berthd.decide.numa.verdict import REFUSED, UNALIGNED, needs_search, rank_of, verdict_of
from berthd.decide.refusal import Refusal, Unsupported
from berthd.kubelet.admission import admit
from berthd.kubelet.demand import POD_LEVEL_MANAGERS, AlignmentDemand, aligned_on, demand_of, narrowed
from berthd.kubelet.verdicts import Admitted, Rejected
from berthd.model.annotations import pod_annotation
from berthd.model.assignments import Assignment
from berthd.model.formats.cpuset import format_cpuset
from berthd.model.formats.errors import quoted
from berthd.model.formats.quantity import CPU
from berthd.model.pod import Pod
from berthd.model.policy.numa import NumaPool
from berthd.model.topology.known import known_to_align
from berthd.model.topology.prediction import Prediction, prediction_of
from berthd.model.topology.report import TopologyPolicy, is_memory
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.table import Mask

POLICY_ANNOTATION = pod_annotation("volcano.sh/numa-topology-policy")

# Touching the fewest zones, and then cutting the best hole, each outweigh how full a node is.
_HOLE_POINTS = 150.0
_TURN_SECONDS = 1e-6
_ALIGNS, _LISTS_MEMORY = 1, 2

_formatted = lru_cache(maxsize=4096)(format_cpuset)


def predicted_cpusets(pod: Pod) -> dict[str, str]:
    """Return the CPUs predicted for each container, if berthd placed the pod on a node that reports CPU ids."""
    prediction = prediction_of(pod)
    return dict(prediction.cpusets) if prediction else {}


def _traits(state: NodeState) -> int:
    known = known_to_align(state.node)
    if state.ledger is None and not known:
        return 0
    merged = state.ledger.merged if state.ledger else None
    return _ALIGNS | _LISTS_MEMORY if any(map(is_memory, [*known, *(merged.sources if merged else ())])) else _ALIGNS


class _Aligner:
    """Ranks nodes for one demand. It outlives its session inside a column, so it must not refer to one."""

    def __init__(
        self, pools: Mapping[str, NumaPool], demand: AlignmentDemand | None, policy: TopologyPolicy | None
    ) -> None:
        self._pools, self._demand, self._policy = pools, demand, policy
        self._stamp = 0
        self._found: tuple[Projection, AlignmentDemand] | Refusal | None = None

    def project(self, state: NodeState) -> tuple[Projection, AlignmentDemand] | Refusal | None:
        """Return the node's projection and what it aligns of the demand; None if it aligns nothing."""
        if state.stamp != self._stamp:
            self._found, self._stamp = self._project(state), state.stamp
        return self._found

    def _project(self, state: NodeState) -> tuple[Projection, AlignmentDemand] | Refusal | None:
        ledger, pool, demand = state.ledger, self._pools.get(state.node.name), self._demand
        merged = ledger.merged if ledger else None
        if ledger is None or merged is None or merged.problem:
            known = known_to_align(state.node)
            is_unknown = (merged or pool) and (self._policy or (demand and _may_be_aligned(demand, pool)))
            if is_unknown or (known and (self._policy or (demand and _asks_for_any(demand, known)))):
                return NoUsableReport(merged.problem if merged else "")
            return OtherPolicy(self._policy.value, "no topology report") if self._policy else None
        projection = projection_of(state, ledger, pool)
        machine = projection.base.machine
        if self._policy and (machine.policy is not self._policy or CPU not in machine.aligned):
            found = f"policy {machine.policy.value}" if CPU in machine.aligned else "no static CPU manager"
            return OtherPolicy(self._policy.value, found)
        aligned = aligned_on(machine, demand)
        return (projection, aligned) if aligned else None

    def rank(self, state: NodeState) -> float:
        found = self.project(state)
        return rank_of(*found) if isinstance(found, tuple) else REFUSED if found else UNALIGNED

    def is_unsure(self, state: NodeState) -> bool:
        if state.ledger and state.ledger.rejections:
            return True
        found = self.project(state)
        return isinstance(found, tuple) and self.rank(state) > REFUSED and needs_search(*found)


def _may_be_aligned(demand: AlignmentDemand, pool: NumaPool | None) -> bool:
    return any(not is_memory(name) or (pool and pool.memory_policy == "Static") for name, _ in demand.most)


def _asks_for_any(demand: AlignmentDemand, resources: frozenset[str]) -> bool:
    return bool(demand.pod_level and POD_LEVEL_MANAGERS in resources) or narrowed(demand, resources) is not None


class _Zones(Filter):
    exact = False

    def __init__(self, session: Session, pod: Pod, policy: TopologyPolicy | None, pins_memory: bool) -> None:
        self._session, self._containers, self._demand = session, pod.shape.containers, demand_of(pod.shape)
        section, table, demand = session.policy.numa, session.table, self._demand
        if (
            demand and not pins_memory and not demand.pod_level
        ):  # so that pods which differ only in memory share a column
            demand = narrowed(demand, frozenset(name for name, _ in demand.most if not is_memory(name)))

        def pools_by_node() -> dict[str, NumaPool]:
            found = ((state.node.name, section.pool_of(state.node.labels)) for state in session.states)
            return {name: pool for name, pool in found if pool}

        pools = table.remember((NumaPool, section.pools), pools_by_node) if section.pools else {}
        self._aligner = _Aligner(pools, demand, policy)
        # An aligner holds the pools of one table's nodes, so a column is kept only while those stay the same.
        self._key = (_Zones, demand, policy, table.remember((_Zones, section.pools), lambda: frozenset(pools.items())))

    def ranks(self) -> Scores:
        return self._session.column(self._key, self._aligner.rank, np.float64, ignores_use=True)

    def mask(self) -> Mask:
        return self.ranks() > REFUSED

    def unsure(self) -> Mask:
        return self._session.column((self._key, "unsure"), self._aligner.is_unsure, np.bool_, ignores_use=True)

    def nearest(self, refused: Mask) -> int:
        """Return a node where evictions would help, if there is one among the first few that have a ledger."""
        session = self._session
        reporting = refused & (session.column(_traits, _traits, ignores_use=True) != 0)
        rows = (reporting if reporting.any() else refused).nonzero()[0][:32].tolist()
        return int(
            next((row for row in rows if (refusal := self.check(row)) and refusal.resolvable_by_preemption), rows[0])
        )

    def check(self, row: int) -> Refusal | None:
        state = self._session.states[row]
        found = self._aligner.project(state)
        if isinstance(found, tuple):
            verdict = verdict_of(*found)
            if isinstance(verdict, Rejected):
                return self._not_admitted(*found, verdict)
            if isinstance(verdict, Race):
                return _unsettled(found[0], verdict)
        elif found:
            return found
        for rejection in state.ledger.rejections if state.ledger else ():
            until = rejection.at + self._session.policy.numa.backoff_seconds(rejection.count)
            if rejection.demand == self._demand and self._session.now < until:
                return RejectedBefore(rejection.reason, rejection.count, until)
        return None

    def _not_admitted(self, projection: Projection, demand: AlignmentDemand, rejected: Rejected) -> Refusal:
        machine = projection.base.machine
        container = "" if rejected.container is None else self._containers[rejected.container].name
        return NotAdmitted(machine, rejected, container, isinstance(admit(machine, machine.empty, demand), Admitted))

    def assign(self, pod: Pod, row: int, earlier: Sequence[Assignment]) -> Assignment | None:
        state = self._session.states[row]
        found = self._aligner.project(state)
        if not (isinstance(found, tuple) and state.ledger and isinstance(verdict := verdict_of(*found), Admitted)):
            return None
        projection, cpusets = found[0], {}
        for index, share in enumerate(verdict.shares if projection.base.machine.has_ids else ()):
            if share.cpus:
                cpusets[self._containers[index].name] = _formatted(share.cpus)
        uncertain = not verdict.exact or not projection.is_settled
        # A session has one time, but the order of its placements on a node must be known too.
        now, basis = self._session.now + len(projection.transitions) * _TURN_SECONDS, state.ledger.basis
        return Prediction(state.node.name, now, basis, cpusets, verdict.holding, uncertain)


def _unsettled(projection: Projection, race: Race) -> Refusal:
    under_way = [
        transition for transition in projection.transitions if transition.done == inf and not transition.reserved
    ]
    arriving = sum(transition.arrives for transition in under_way)
    return Unsettled(race, arriving, len(under_way) - arriving, len(projection.transitions))


def numa_filter(session: Session, pod: Pod) -> Filter | Refusal | None:
    policy = None
    if pod.shape.qos == "Guaranteed" and (named := pod.annotations.get(POLICY_ANNOTATION, "none")) not in ("", "none"):
        policy = next((known for known in TopologyPolicy if known.value == named), None)
        if policy is None:
            return Unsupported(f"{POLICY_ANNOTATION} {quoted(named)}: it names no topology policy")
    if policy is None and demand_of(pod.shape) is None:
        return None
    pools = session.policy.numa.pools
    traits = int(np.bitwise_or.reduce(session.column(_traits, _traits, ignores_use=True)))
    if not (policy or pools or traits):
        return None
    pins_memory = bool(traits & _LISTS_MEMORY) or any(pool.memory_policy == "Static" for pool in pools)
    return _Zones(session, pod, policy, pins_memory)


def volcano_scores(zones: Scores, most_zones: float) -> Scores:
    """Apply Volcano's formula: 0 for the candidate that would touch the most zones, and towards 100 for fewer."""
    return TOP_SCORE - np.floor(TOP_SCORE * zones / most_zones)


def numa_score(session: Session, pod: Pod) -> Scorer | None:
    """Prefer the fewest zones, and then the smallest hole that holds the pod, to keep large ones for large pods."""
    zones, weight = numa_filter(session, pod), session.policy.numa.weight
    if not (weight and isinstance(zones, _Zones)):
        return None

    def score(candidates: Mask) -> Scores | None:
        ranks = zones.ranks()
        among = ranks[candidates]
        least, most = among.item(among.argmin()), among.item(among.argmax())
        if least == most or most < 1:
            return None
        if int(least) == int(most):
            return (most - ranks) * (weight * _HOLE_POINTS / (most - least))
        counts, aligned = np.floor(ranks), ranks >= 1
        least = float(ranks[candidates & aligned].min())
        fewest = counts == int(least)
        spread = float(ranks[candidates & fewest].max()) - least
        snugness = 1 - (ranks - least) / spread if spread else 1.0
        points: Scores = volcano_scores(counts, int(most)) * aligned + (TOP_SCORE + snugness * _HOLE_POINTS) * fewest
        return points * weight

    return score
