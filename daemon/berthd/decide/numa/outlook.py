"""What may be free on a node now: its reports, with everything that has happened since played on top.

The kubelet handles arrivals and departures one at a time, but berthd knows only part of their order. One order, that
of placement, gives the *expected* state, and from it come scores and predictions. A verdict has to hold in all the
others too; `orders` sees to that.
"""

from collections.abc import Iterable
from math import inf

from msgspec import Struct

from berthd.decide.numa.attribution import Base, Unattributed, base_of, is_plausible, releases
from berthd.kubelet.admission import admit
from berthd.kubelet.demand import Demand, demand_of, narrowed
from berthd.kubelet.machine import Free, Machine
from berthd.kubelet.verdicts import Admitted
from berthd.model.policy.numa import NumaPool
from berthd.model.topology.prediction import Prediction, prediction_of
from berthd.model.topology.report import Holding
from berthd.state.ledger import Ledger
from berthd.state.node_state import NodeState

_LATEST = "latest outlook"


class Event(Struct, gc=False):
    """A pod's arrival or departure that the reports do not show. It is open until it is known to have happened."""

    uid: str
    demand: Demand
    arrives: bool
    begun: float
    done: float = inf
    predicted: Holding | None = None
    supposed: bool = False
    """A departure that only this session has decided on, or an arrival that comes after those."""
    reserved: bool = False
    """Room that is held for a pod, which arrives once all that are leaving have left."""
    as_predicted: bool = False
    """It may hold what was predicted for it, although that is not what admitting it now would give."""
    replayed: bool = True
    """False if it cannot be admitted in the expected order, or is partly in the figures already."""


class Outlook(Struct, gc=False):
    base: Base
    events: list[Event]
    """In the expected order."""
    free: Free
    """The expected state: pods in flight admitted, those that are leaving still there, held room not yet taken."""
    holdings: dict[str, Holding]
    """In that state, of the pods that the reports do not show."""
    forks: bool
    """Whether there are other states to fear, even if nothing more is added."""
    devices_guessed: bool
    verdicts: dict[Demand, object] = {}
    """A memo."""

    @property
    def is_settled(self) -> bool:
        """Whether the next pod is certain to find the expected state, down to the CPU ids."""
        if not self.events:
            return True
        known = self.base.holdings
        return not self.forks and all(each.done < inf and (each.arrives or each.uid in known) for each in self.events)


def outlook_of(state: NodeState, ledger: Ledger, pool: NumaPool | None) -> Outlook:
    """For a node whose reports have no problem."""
    latest = ledger.memo.get(_LATEST)
    if latest and latest[0] == state.stamp and latest[1] is pool:
        outlook: Outlook = latest[2]
        return outlook
    base: Base | None = ledger.memo.get(pool)
    if base is None:
        assert ledger.merged
        base = ledger.memo[pool] = base_of(ledger, ledger.merged, pool)
    outlook = _played(base, _events(state, ledger, base.machine))
    ledger.memo[_LATEST] = state.stamp, pool, outlook
    return outlook


def _holding(prediction: Prediction | None) -> Holding | None:
    return prediction.holding if prediction else None


def _events(state: NodeState, ledger: Ledger, machine: Machine) -> list[Event]:
    happened, supposed, coming = [], [], []
    pods, tenants, aligned = state.pods, ledger.tenants, machine.aligned
    for uid, tenant in tenants.items():
        demand = narrowed(tenant.demand, aligned)
        if demand is None or tenant.released:
            continue
        if not ledger.counts(tenant, demand):
            predicted, span = _holding(tenant.prediction), tenant.arrival
            partly = predicted is not None and ledger.counts_part_of(tenant, demand)
            happened.append(Event(uid, demand, True, span.begun, span.done, predicted, replayed=not partly))
        pod, departure = pods.get(uid), tenant.departure
        if departure and not departure.open:
            happened.append(Event(uid, demand, False, departure.begun, departure.done))
        elif pod is None or pod.binding or pod.reserved_for:
            supposed.append(Event(uid, demand, False, inf, inf, supposed=True))
        elif departure or pod.evicting:
            happened.append(Event(uid, demand, False, departure.begun if departure else inf))
    for uid, pod in pods.items():
        if (uid not in tenants or pod.binding or pod.reserved_for) and (asked := demand_of(pod.shape)):
            demand = narrowed(asked, aligned)
            if demand and (uid in tenants or not ledger.lists(uid)):
                prediction = prediction_of(pod)
                begun = prediction.placed_at if prediction else inf
                name = f"{uid} again" if uid in tenants else uid
                coming.append(Event(name, demand, True, begun, inf, _holding(prediction), True, bool(pod.reserved_for)))
    if len(happened) > 1:
        happened.sort(key=lambda event: event.begun if event.arrives else event.done)
    if len(coming) > 1:
        coming.sort(key=lambda event: event.begun)
    return happened + supposed + coming


def departed(
    base: Base, event: Event, free: Free, holding: Holding | None, unattributed: Unattributed
) -> Iterable[tuple[Free, Unattributed]]:
    """The states that a departure may lead to. `holding` is the pod's, if the reports do not show the pod."""
    machine, holding = base.machine, holding or base.holdings.get(event.uid)
    if holding:
        return [(machine.give(free, holding), unattributed)]
    if event.demand not in unattributed.demands:
        return [(free, unattributed)]
    answers = releases(machine, unattributed, event.demand)
    return [(machine.give(free, each, base.unattributed_cpus), rest) for each, rest in answers]


def forced(machine: Machine, free: Free, event: Event) -> Holding:
    """What to charge a pod that berthd expects to be refused. Once it is running, it has that much somewhere."""
    if event.predicted or event.done == inf:
        return event.predicted or Holding()
    amounts = []
    for resource, owed in event.demand.lasting:
        by_zone = machine.by_zone(free, resource)
        amounts += [(resource, zone, min(owed, by_zone[zone])) for zone in machine.zone_ids]
    return Holding(amounts=tuple(sorted(amounts)))


def _played(base: Base, events: list[Event]) -> Outlook:
    machine, free, unattributed = base.machine, base.free, base.unattributed
    holdings: dict[str, Holding] = {}
    forks = devices_guessed = False
    latest_done: dict[Demand | None, float] = {}
    for event in events:
        # Order is in doubt where an event may have begun before an earlier one was done, unless they are alike.
        kind = event.demand if event.arrives else None
        for other, done in latest_done.items():
            forks |= event.begun < done and other != kind
        latest_done[kind] = max(latest_done.get(kind, -inf), event.done)
        if event.reserved or not (event.arrives or event.supposed or event.done < inf):
            forks = True
        elif not event.arrives:
            # A pod that the reports do not show may have swapped places with its like.
            forks |= event.uid in holdings
            (free, unattributed), *others = departed(base, event, free, holdings.pop(event.uid, None), unattributed)
            forks |= bool(others)
        else:
            verdict, predicted = admit(machine, free, event.demand), event.predicted
            if isinstance(verdict, Admitted) and event.replayed and predicted in (None, verdict.holding):
                free, holdings[event.uid] = verdict.left, verdict.holding
            else:
                if predicted and not is_plausible(machine, predicted, event.demand):
                    predicted = event.predicted = None
                event.as_predicted, forks = predicted is not None, True
                event.replayed = isinstance(verdict, Admitted) and (event.replayed or predicted is None)
                if (
                    isinstance(verdict, Admitted)
                    and event.replayed
                    and not (predicted and machine.has(free, predicted))
                ):
                    free, holdings[event.uid] = verdict.left, verdict.holding
                else:
                    holdings[event.uid] = forced(machine, free, event)
                    free = machine.take(free, holdings[event.uid])
            devices_guessed |= isinstance(verdict, Admitted) and verdict.devices_guessed
    return Outlook(base, events, free, holdings, forks, devices_guessed)
