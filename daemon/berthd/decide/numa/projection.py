"""Projects what is free in a node's NUMA zones now, from its last reports and all that has happened since.

Terms:

- The *base* is the node as its reports show it (`attribution.py`).
- A *transition* is a pod's arrival or departure that the reports do not show. It happens at some moment between its
  `begun` and `done` times. While `done` is infinite, berthd does not know that it has happened.
- A pod is *in flight* if berthd has placed it and has not yet seen the kubelet admit it.
- The *expected order* is that in which berthd placed the pods and saw them leave.
- The *expected state* is the base with the transitions applied in that order. Scores and predicted CPUs come from it.

Invariant: the kubelet handles transitions one at a time, but in any order that their times allow. A projection lists
every transition, so that a pod is accepted only if it is safe in all those orders. `interleavings.py` checks that.

Example: under `single-numa-node`, a report shows 6 free CPUs in zone 0 and 4 in zone 1. Pod A, of 6 CPUs, is in flight,
so the expected state has 0 and 4. Pod B, of 4 CPUs, fits that. But if the kubelet handles B first, B takes zone 0, the
lowest with room, and leaves 2 and 4, where A is rejected. So B waits until A has been admitted.
"""

from collections.abc import Mapping
from math import inf
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.numa.attribution import Base, Unattributed, base_of, is_plausible, releases
from berthd.kubelet.admission import admit
from berthd.kubelet.demand import AlignmentDemand, aligned_on, demand_of
from berthd.kubelet.machine import Free, Machine
from berthd.kubelet.verdicts import Admitted, Rejected
from berthd.model.pod import Pod
from berthd.model.policy.numa import NumaPool
from berthd.model.topology.prediction import Prediction, prediction_of
from berthd.model.topology.report import PodResources
from berthd.state.node_state import NodeState
from berthd.state.numa.ledger import Ledger

_LATEST = "latest projection"


class Transition(Struct, gc=False):
    """A pod's arrival or departure that the reports do not show."""

    uid: str
    demand: AlignmentDemand
    arrives: bool
    begun: float
    done: float = inf
    predicted: PodResources | None = None
    simulated: bool = False
    """A departure that only this session has decided on, or an arrival that comes after those."""
    reserved: bool = False
    """Room that is held for a pod, which arrives once all that are leaving have left."""
    as_predicted: bool = False
    """It may hold what was predicted for it, although that is not what admitting it now would give."""
    partly_reported: bool = False
    """One report includes it and another does not, so admitting it again would take its CPUs twice."""
    rejected_anyway: bool = False
    """It is refused in the expected order, through no fault of any later pod."""


class Projection(Struct, gc=False):
    """A node's expected state, and the transitions that lead to it. It changes only while it is being built."""

    base: Base
    free: Free
    """The expected state: pods in flight admitted, those that are leaving still there, held room not yet taken."""
    unattributed: Unattributed
    before_flight: Free
    """The expected state before the pods in flight."""
    transitions: tuple[Transition, ...] = ()
    """They are in the expected order."""
    holdings: dict[str, PodResources] = {}
    """What the pods that the reports do not show hold in the expected state, by uid."""
    in_flight: tuple[AlignmentDemand, ...] = ()
    in_flight_differ: bool = False
    """The pods in flight do not all have the same demand."""
    needs_full_search: bool = False
    """More is in doubt than the order of the pods in flight."""
    devices_guessed: bool = False
    latest_done: dict[AlignmentDemand | None, float] = {}
    """When the last finished arrival of released demand ended. The key None is for departures."""
    verdicts: dict[AlignmentDemand, Any] = {}
    quick_checks: dict[AlignmentDemand, Any] = {}
    """Both remember what `verdict.py` found for released demand."""

    @property
    def is_settled(self) -> bool:
        """Whether the next pod is certain to find the expected state, down to the CPU ids."""
        return not (self.needs_full_search or self.in_flight) and self.unattributed is self.base.unattributed


def projection_of(state: NodeState, ledger: Ledger, pool: NumaPool | None) -> Projection:
    """Return the node's projection, reusing the last one where it can. The node's reports must be usable."""
    pods, projection = state.pods, None
    latest: tuple[Mapping[str, Pod], NumaPool | None, Projection] | None = ledger.memo.get(_LATEST)
    if latest and latest[1] is pool:
        if latest[0] is pods:
            return latest[2]
        if len(pods) == len(latest[0]) + 1 and latest[0].items() <= pods.items():
            projection = _with_one_more(latest[2], [*pods.values()][-1], latest[0], ledger)
    if projection is None:
        base: Base | None = ledger.memo.get(pool)
        if base is None:
            assert ledger.merged
            base = ledger.memo[pool] = base_of(ledger, ledger.merged, pool)
        projection = Projection(base, base.free, base.unattributed, base.free)
        for transition in _transitions(state, ledger, base.machine):
            _apply(projection, transition)
    ledger.memo[_LATEST] = pods, pool, projection
    return projection


def _with_one_more(projection: Projection, pod: Pod, others: Mapping[str, Pod], ledger: Ledger) -> Projection | None:
    """Extend a projection by one placed pod. Return None unless the pod comes last in the expected order."""
    if pod.uid in others or pod.uid in ledger.tracked_pods:
        return None
    transition = _planned_arrival(pod, ledger, projection.base.machine)
    if transition is None:
        return projection
    if projection.needs_full_search or (
        projection.transitions
        and projection.transitions[-1].arrives
        and projection.transitions[-1].begun > transition.begun
    ):
        return None
    longer = replace(projection)
    longer.holdings, longer.latest_done = projection.holdings.copy(), projection.latest_done.copy()
    longer.verdicts, longer.quick_checks = {}, {}
    _apply(longer, transition)
    return longer


def _planned_arrival(pod: Pod, ledger: Ledger, machine: Machine) -> Transition | None:
    """Return the arrival of a pod that berthd has added to the node, if the reports do not show it yet."""
    asked, again = demand_of(pod.shape), pod.uid in ledger.tracked_pods
    demand = aligned_on(machine, asked)
    if demand is None or (not again and ledger.lists(pod.uid)):
        return None
    prediction = prediction_of(pod)
    name, begun = f"{pod.uid} again" if again else pod.uid, prediction.placed_at if prediction else inf
    return Transition(name, demand, True, begun, inf, _holding(prediction), True, bool(pod.reserved_for))


def _holding(prediction: Prediction | None) -> PodResources | None:
    return prediction.holding if prediction else None


def _transitions(state: NodeState, ledger: Ledger, machine: Machine) -> list[Transition]:
    """List the node's transitions in the expected order: observed ones, simulated departures, then planned arrivals."""
    happened, simulated, coming = [], [], []
    pods, tenants = state.pods, ledger.tracked_pods
    for uid, tenant in tenants.items():
        demand = aligned_on(machine, tenant.demand)
        if demand is None or tenant.released:
            continue
        if not ledger.counts(tenant, demand):
            predicted, span = _holding(tenant.prediction), tenant.arrival
            partly = predicted is not None and ledger.counts_part_of(tenant, demand)
            happened.append(Transition(uid, demand, True, span.begun, span.done, predicted, partly_reported=partly))
        pod, departure = pods.get(uid), tenant.departure
        if departure and not departure.open:
            happened.append(Transition(uid, demand, False, departure.begun, departure.done))
        elif pod is None or pod.binding or pod.reserved_for:
            simulated.append(Transition(uid, demand, False, inf, inf, simulated=True))
        elif departure or pod.evicting:
            happened.append(Transition(uid, demand, False, departure.begun if departure else inf))
    for uid, pod in pods.items():
        if (uid not in tenants or pod.binding or pod.reserved_for) and (
            transition := _planned_arrival(pod, ledger, machine)
        ):
            coming.append(transition)
    if len(happened) > 1:
        happened.sort(key=lambda transition: transition.begun if transition.arrives else transition.done)
    if len(coming) > 1:
        coming.sort(key=lambda transition: transition.begun)
    return happened + simulated + coming


def states_after_departure(
    base: Base, transition: Transition, free: Free, holding: PodResources | None, unattributed: Unattributed
) -> list[tuple[Free, Unattributed]]:
    """Return the states that a departure may lead to. `holding` is the pod's, if the reports do not show it."""
    machine, holding = base.machine, holding or base.holdings.get(transition.uid)
    if holding:
        return [(machine.give(free, holding), unattributed)]
    if transition.demand not in unattributed.demands:
        return [(free, unattributed)]
    answers = releases(machine, unattributed, transition.demand)
    return [(machine.give(free, released, base.unattributed_cpus), rest) for released, rest in answers]


def assumed_holding(machine: Machine, free: Free, transition: Transition) -> PodResources:
    """Return what to charge a pod whose admission cannot be replayed.

    It is never more than is free, since the pod gives it back when it leaves.
    """
    if predicted := transition.predicted:
        wanted = [item for item in predicted.amounts if item in machine.itemized(predicted)]
    else:  # berthd may be wrong to expect a refusal, and then the pod may be in any zone
        wanted = [(name, zone, n) for name, n in transition.demand.lasting for zone in machine.zone_ids]
    amounts = tuple((name, zone, min(amount, machine.by_zone(free, name)[zone])) for name, zone, amount in wanted)
    if predicted:
        return PodResources(predicted.cpus & free.cpus, amounts, predicted.memory_groups)
    return PodResources(amounts=amounts)


def _arrived(
    machine: Machine, free: Free, transition: Transition, verdict: Admitted | Rejected
) -> tuple[Free, PodResources]:
    """Return the expected outcome for a pod that is not admitted as predicted, and mark its transition as in doubt."""
    transition.rejected_anyway = isinstance(verdict, Rejected)
    if transition.predicted and not is_plausible(machine, transition.predicted, transition.demand):
        transition.predicted, transition.partly_reported = None, False
    transition.as_predicted = transition.predicted is not None
    if isinstance(verdict, Rejected) or (
        transition.predicted and (transition.partly_reported or machine.has(free, transition.predicted))
    ):
        holding = assumed_holding(machine, free, transition)
        return machine.take(free, holding), holding
    return verdict.left, verdict.holding


def _apply(projection: Projection, transition: Transition) -> None:
    """Append a transition to the projection, and update the expected state and what is in doubt about it."""
    projection.transitions += (transition,)
    demand, arrives, latest_done = transition.demand, transition.arrives, projection.latest_done
    # Order is in doubt where an transition may have begun before an earlier one was done, unless they are alike.
    kind = demand if arrives else None
    for other, done in latest_done.items():
        projection.needs_full_search |= transition.begun < done and kind != other
    if arrives and transition.done == inf and not transition.reserved:
        projection.in_flight += (demand,)
        projection.in_flight_differ |= demand != projection.in_flight[0]
    else:
        projection.needs_full_search |= bool(projection.in_flight)
        latest_done[kind] = max(latest_done.get(kind, -inf), -inf if transition.simulated else transition.done)
    if transition.reserved or not (arrives or transition.simulated or transition.done < inf):
        projection.needs_full_search = True
    elif arrives:
        machine = projection.base.machine
        verdict = admit(machine, projection.free, demand)
        if (
            isinstance(verdict, Admitted)
            and not transition.partly_reported
            and transition.predicted in (None, verdict.holding)
        ):
            projection.free, projection.holdings[transition.uid] = verdict.left, verdict.holding
        else:
            projection.needs_full_search = True
            projection.free, projection.holdings[transition.uid] = _arrived(
                machine, projection.free, transition, verdict
            )
        projection.devices_guessed |= isinstance(verdict, Admitted) and verdict.devices_guessed
    else:
        holding = projection.holdings.pop(transition.uid, None)
        ways = states_after_departure(projection.base, transition, projection.free, holding, projection.unattributed)
        projection.free, projection.unattributed = ways[0]
        # A pod that the reports do not show may have swapped places with its like.
        projection.needs_full_search |= len(ways) > 1 or holding is not None
    if not projection.in_flight:
        projection.before_flight = projection.free
