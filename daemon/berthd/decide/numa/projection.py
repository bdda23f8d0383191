"""What may be free on a node now: its reports, with everything that has happened since played on top.

The kubelet handles arrivals and departures one at a time, but berthd knows only part of their order. One order, that
of placement, gives the *expected* state, and from it come scores and predictions. A verdict has to hold in all the
others too; `orders` sees to that.
"""

from collections.abc import Mapping
from math import inf
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.numa.attribution import Base, Unattributed, base_of, is_plausible, releases
from berthd.kubelet.admission import admit
from berthd.kubelet.demand import Demand, demand_of, narrowed
from berthd.kubelet.machine import Free, Machine
from berthd.kubelet.verdicts import Admitted, Rejected
from berthd.model.pod import Pod
from berthd.model.policy.numa import NumaPool
from berthd.model.topology.prediction import Prediction, prediction_of
from berthd.model.topology.report import PodResources
from berthd.state.node_state import NodeState
from berthd.state.numa.ledger import Ledger

_LATEST = "latest outlook"


class Transition(Struct, gc=False):
    """A pod's arrival or departure that the reports do not show. It is open until it is known to have happened."""

    uid: str
    demand: Demand
    arrives: bool
    begun: float
    done: float = inf
    predicted: PodResources | None = None
    supposed: bool = False
    """A departure that only this session has decided on, or an arrival that comes after those."""
    reserved: bool = False
    """Room that is held for a pod, which arrives once all that are leaving have left."""
    as_predicted: bool = False
    """It may hold what was predicted for it, although that is not what admitting it now would give."""
    partly_reported: bool = False
    """One report includes it and another does not, so admitting it again would take its CPUs twice."""
    doomed: bool = False
    """It is refused in the expected order, through no fault of any later pod."""


class Projection(Struct, gc=False):
    """Changed only while it is being made."""

    base: Base
    free: Free
    """The expected state: pods in flight admitted, those that are leaving still there, held room not yet taken."""
    unattributed: Unattributed
    before_flight: Free
    """The expected state before the pods in flight."""
    events: tuple[Transition, ...] = ()
    """In the expected order."""
    holdings: dict[str, PodResources] = {}
    """In the expected state, of the pods that the reports do not show."""
    in_flight: tuple[Demand, ...] = ()
    mixed: bool = False
    """The pods in flight are not all alike."""
    irregular: bool = False
    """More is in doubt than the order of the pods in flight."""
    devices_guessed: bool = False
    latest_done: dict[Demand | None, float] = {}
    """Of the arrivals of each demand that are not in flight, and of departures."""
    verdicts: dict[Demand, Any] = {}
    quick_checks: dict[Demand, Any] = {}
    """Two memos."""

    @property
    def is_settled(self) -> bool:
        """Whether the next pod is certain to find the expected state, down to the CPU ids."""
        return not (self.irregular or self.in_flight) and self.unattributed is self.base.unattributed


def projection_of(state: NodeState, ledger: Ledger, pool: NumaPool | None) -> Projection:
    """For a node whose reports have no problem."""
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
        for event in _events(state, ledger, base.machine):
            _play(projection, event)
    ledger.memo[_LATEST] = pods, pool, projection
    return projection


def _with_one_more(projection: Projection, pod: Pod, others: Mapping[str, Pod], ledger: Ledger) -> Projection | None:
    """The step that a burst takes for each pod. None unless the pod comes last in the expected order."""
    if pod.uid in others or pod.uid in ledger.tracked_pods:
        return None
    event = _coming(pod, ledger, projection.base.machine)
    if event is None:
        return projection
    if projection.irregular or (
        projection.events and projection.events[-1].arrives and projection.events[-1].begun > event.begun
    ):
        return None
    longer = replace(projection)
    longer.holdings, longer.latest_done = projection.holdings.copy(), projection.latest_done.copy()
    longer.verdicts, longer.quick_checks = {}, {}
    _play(longer, event)
    return longer


def _coming(pod: Pod, ledger: Ledger, machine: Machine) -> Transition | None:
    """The arrival of a pod that berthd has added to the node, if the reports do not show it yet."""
    asked, again = demand_of(pod.shape), pod.uid in ledger.tracked_pods
    demand = narrowed(asked, machine.aligned) if asked else None
    if demand is None or (not again and ledger.lists(pod.uid)):
        return None
    prediction = prediction_of(pod)
    name, begun = f"{pod.uid} again" if again else pod.uid, prediction.placed_at if prediction else inf
    return Transition(name, demand, True, begun, inf, _holding(prediction), True, bool(pod.reserved_for))


def _holding(prediction: Prediction | None) -> PodResources | None:
    return prediction.holding if prediction else None


def _events(state: NodeState, ledger: Ledger, machine: Machine) -> list[Transition]:
    happened, supposed, coming = [], [], []
    pods, tenants, aligned = state.pods, ledger.tracked_pods, machine.aligned
    for uid, tenant in tenants.items():
        demand = narrowed(tenant.demand, aligned)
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
            supposed.append(Transition(uid, demand, False, inf, inf, supposed=True))
        elif departure or pod.evicting:
            happened.append(Transition(uid, demand, False, departure.begun if departure else inf))
    for uid, pod in pods.items():
        if (uid not in tenants or pod.binding or pod.reserved_for) and (event := _coming(pod, ledger, machine)):
            coming.append(event)
    if len(happened) > 1:
        happened.sort(key=lambda event: event.begun if event.arrives else event.done)
    if len(coming) > 1:
        coming.sort(key=lambda event: event.begun)
    return happened + supposed + coming


def departed(
    base: Base, event: Transition, free: Free, holding: PodResources | None, unattributed: Unattributed
) -> list[tuple[Free, Unattributed]]:
    """The states that a departure may lead to. `holding` is the pod's, if the reports do not show the pod."""
    machine, holding = base.machine, holding or base.holdings.get(event.uid)
    if holding:
        return [(machine.give(free, holding), unattributed)]
    if event.demand not in unattributed.demands:
        return [(free, unattributed)]
    answers = releases(machine, unattributed, event.demand)
    return [(machine.give(free, each, base.unattributed_cpus), rest) for each, rest in answers]


def forced(machine: Machine, free: Free, event: Transition) -> PodResources:
    """What to charge a pod instead of replaying its admission; never more than is there, as it may be given back."""
    if predicted := event.predicted:
        wanted = [item for item in predicted.amounts if item in machine.itemized(predicted)]
    else:  # berthd may be wrong to expect a refusal, and then the pod may be in any zone
        wanted = [(name, zone, n) for name, n in event.demand.lasting for zone in machine.zone_ids]
    amounts = tuple((name, zone, min(amount, machine.by_zone(free, name)[zone])) for name, zone, amount in wanted)
    if predicted:
        return PodResources(predicted.cpus & free.cpus, amounts, predicted.memory_groups)
    return PodResources(amounts=amounts)


def _arrived(
    machine: Machine, free: Free, event: Transition, verdict: Admitted | Rejected
) -> tuple[Free, PodResources]:
    """The expected outcome for a pod that is not simply admitted as predicted. Notes the doubt on the event."""
    event.doomed = isinstance(verdict, Rejected)
    if event.predicted and not is_plausible(machine, event.predicted, event.demand):
        event.predicted, event.partly_reported = None, False
    event.as_predicted = event.predicted is not None
    if isinstance(verdict, Rejected) or (
        event.predicted and (event.partly_reported or machine.has(free, event.predicted))
    ):
        holding = forced(machine, free, event)
        return machine.take(free, holding), holding
    return verdict.left, verdict.holding


def _play(projection: Projection, event: Transition) -> None:
    projection.events += (event,)
    demand, arrives, latest_done = event.demand, event.arrives, projection.latest_done
    # Order is in doubt where an event may have begun before an earlier one was done, unless they are alike.
    kind = demand if arrives else None
    for other, done in latest_done.items():
        projection.irregular |= event.begun < done and kind != other
    if arrives and event.done == inf and not event.reserved:
        projection.in_flight += (demand,)
        projection.mixed |= demand != projection.in_flight[0]
    else:
        projection.irregular |= bool(projection.in_flight)
        latest_done[kind] = max(latest_done.get(kind, -inf), -inf if event.supposed else event.done)
    if event.reserved or not (arrives or event.supposed or event.done < inf):
        projection.irregular = True
    elif arrives:
        machine = projection.base.machine
        verdict = admit(machine, projection.free, demand)
        if isinstance(verdict, Admitted) and not event.partly_reported and event.predicted in (None, verdict.holding):
            projection.free, projection.holdings[event.uid] = verdict.left, verdict.holding
        else:
            projection.irregular = True
            projection.free, projection.holdings[event.uid] = _arrived(machine, projection.free, event, verdict)
        projection.devices_guessed |= isinstance(verdict, Admitted) and verdict.devices_guessed
    else:
        holding = projection.holdings.pop(event.uid, None)
        ways = departed(projection.base, event, projection.free, holding, projection.unattributed)
        projection.free, projection.unattributed = ways[0]
        # A pod that the reports do not show may have swapped places with its like.
        projection.irregular |= len(ways) > 1 or holding is not None
    if not projection.in_flight:
        projection.before_flight = projection.free
