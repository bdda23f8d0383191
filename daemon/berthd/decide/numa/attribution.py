"""Works out which pod holds what a report shows as held, and so what a pod gives back when it leaves.

A report may say so, or berthd may have predicted it. For the other pods, the *unattributed* ones, every answer that
the figures allow is kept, so that a verdict can be asked to hold under all of them.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.numa.single_zone import single_zone_requests
from berthd.kubelet.demand import AlignmentDemand, Amounts, aligned_on
from berthd.kubelet.machine import ByZone, Free, Machine, machine_of
from berthd.model.formats.cpuset import parse_cpuset
from berthd.model.formats.quantity import CPU
from berthd.model.policy.numa import NumaPool
from berthd.model.topology.merging import Merged
from berthd.model.topology.prediction import Prediction
from berthd.model.topology.report import NODE_RESOURCE_KIND, OWN_KIND, PodResources, is_memory
from berthd.state.numa.entries import TrackedPod
from berthd.state.numa.ledger import Ledger

_PACKING_STEPS = 2000
_MAX_ANSWERS = 64

Stock = tuple[tuple[str, ByZone], ...]


class Unattributed(Struct, frozen=True, gc=False, cache_hash=True):
    """What no known pod holds, with the demands of the pods that may hold some of it."""

    stock: Stock
    demands: tuple[AlignmentDemand, ...]


class Base(Struct, frozen=True, gc=False):
    """A node as its reports describe it."""

    machine: Machine
    free: Free
    holdings: Mapping[str, PodResources]
    """By uid, for the pods in the figures whose holdings are known."""
    unattributed: Unattributed
    unattributed_cpus: int


def is_plausible(machine: Machine, holding: PodResources, demand: AlignmentDemand) -> bool:
    """Return whether a holding agrees with the pod's demand. Whoever creates a pod can forge a prediction on it."""
    held = Counter[str]()
    for resource, _, amount in machine.itemized(holding):
        held[resource] += amount
    least, most = dict(demand.lasting), dict(demand.most)
    return all(least.get(name, 0) <= held[name] <= most.get(name, 0) for name in {*held, *most})


def _stated(ledger: Ledger, merged: Merged, names: Iterable[str]) -> PodResources:
    """Return what the reports say that a pod holds. Each report counts for the resources whose figures it gives."""
    cpus, amounts = 0, []
    for source in ledger.sources:
        report = source.report
        if holding := next((report.holdings[name] for name in names if name in report.holdings), None):
            cpus |= holding.cpus if merged.sources.get(CPU) == report.kind else 0
            amounts += [item for item in holding.amounts if merged.sources.get(item[0]) == report.kind]
    return PodResources(cpus, tuple(sorted(amounts)))


def _completed(stated: PodResources, predicted: PodResources, machine: Machine) -> PodResources:
    """Return the stated holding, with the prediction filling in the resources that no report covers."""
    told = {resource for resource, _, _ in machine.itemized(stated)}
    amounts = stated.amounts + tuple(item for item in predicted.amounts if item[0] not in told)
    return PodResources(stated.cpus if CPU in told else predicted.cpus, tuple(sorted(amounts)))


def base_of(ledger: Ledger, merged: Merged, pool: NumaPool | None) -> Base:
    """Read the node's state from its reports, and attribute to each pod what it is known to hold."""
    machine, free = machine_of(merged.figures, pool)
    residents = [
        (uid, tenant, demand)
        for uid, tenant in ledger.tracked_pods.items()
        if (demand := aligned_on(machine, tenant.demand)) and not tenant.released and ledger.counts(tenant, demand)
    ]
    free, leftovers = _without_init_leftovers(machine, free, merged, ledger, residents)
    # `unclaimed` is what is held, seen as a pool from which each known holding is taken out.
    unheld = zip(machine.allocatable, free.amounts, strict=True)
    amounts = tuple(tuple(most - left for most, left in zip(*rows, strict=True)) for rows in unheld)
    unclaimed = Free(machine.canonical(machine.empty.cpus & ~free.cpus), amounts, free.groups)
    known = {name for tenant in ledger.tracked_pods.values() for name in (tenant.kubelet_uid, tenant.key)}
    for name in {name for source in ledger.sources for name in source.report.holdings} - known:
        unclaimed = machine.take(unclaimed, _stated(ledger, merged, [name]))
    holdings, demands, guesses = {}, [], []
    for uid, tenant, demand in residents:
        stated = _stated(ledger, merged, (tenant.kubelet_uid, tenant.key))
        told = {resource for resource, _, _ in machine.itemized(stated)}
        if all(resource in told for resource, _ in demand.lasting) and told:
            holdings[uid] = replace(stated, cpus=stated.cpus | leftovers.get(uid, 0))
            unclaimed = machine.take(unclaimed, holdings[uid])
        else:
            guesses.append((uid, tenant, demand, stated))
    for uid, tenant, demand, stated in guesses:
        if tenant.prediction and not tenant.contested:
            holding = _completed(stated, tenant.prediction.holding, machine)
            if is_plausible(machine, holding, demand) and machine.has(unclaimed, holding):
                holdings[uid], unclaimed = holding, machine.take(unclaimed, holding)
                continue
        demands.append(demand)
    stock = tuple((resource, machine.by_zone(unclaimed, resource)) for resource in sorted(machine.aligned))
    return Base(machine, free, holdings, Unattributed(stock, tuple(demands)), unclaimed.cpus)


def _without_init_leftovers(
    machine: Machine,
    free: Free,
    merged: Merged,
    ledger: Ledger,
    residents: list[tuple[str, TrackedPod, AlignmentDemand]],
) -> tuple[Free, dict[str, int]]:
    """Return the free state without the CPUs that finished init containers still hold, and those CPUs by uid.

    Exporters other than berthd's agent leave out init containers, so such CPUs look free in their reports.
    """
    leftovers: dict[str, int] = {}
    for uid, tenant, demand in residents if merged.sources.get(CPU) != OWN_KIND else ():
        lasting, prediction = dict(demand.lasting).get(CPU, 0), tenant.prediction
        if lasting == dict(demand.most).get(CPU, 0):
            continue
        if prediction and not is_plausible(machine, prediction.holding, demand):
            prediction = None
        if machine.has_ids:
            if prediction and _was_right(prediction, free, _stated(ledger, merged, (tenant.kubelet_uid, tenant.key))):
                leftovers[uid] = prediction.holding.cpus & free.cpus
                free = replace(free, cpus=free.cpus & ~leftovers[uid])
        elif merged.sources.get(CPU) == NODE_RESOURCE_KIND:
            predicted = {zone: n for name, zone, n in prediction.holding.amounts if name == CPU} if prediction else {}
            hidden = (sum(predicted.values()) or demand.peak.cpus) - lasting
            zones = predicted if predicted and not tenant.contested else machine.zone_ids
            free = machine.take(free, PodResources(amounts=tuple((CPU, zone, hidden) for zone in zones)))
    return free, leftovers


def _was_right(prediction: Prediction, free: Free, stated: PodResources) -> bool:
    """Return whether the pod's last container has its predicted CPUs, as far as the report shows."""
    cpus = parse_cpuset(next(reversed(list(prediction.cpusets.values())), ""))
    return not cpus & (~stated.cpus if stated.cpus else free.cpus)


def _less(stock: Stock, taken: Iterable[tuple[str, int, int]]) -> Stock | None:
    """Return the stock without what is taken, or None if it does not have that much."""
    rows = {resource: list(amounts) for resource, amounts in stock}
    for resource, zone, amount in taken:
        rows[resource][zone] -= amount
        if rows[resource][zone] < 0:
            return None
    return tuple((resource, tuple(amounts)) for resource, amounts in rows.items())


def _can_hold(stock: Stock, requests: list[Amounts]) -> bool:
    """Return False only if the requests certainly cannot each lie in one zone of the stock."""
    names = [resource for resource, _ in stock]
    sizes = sorted((tuple(dict(request).get(name, 0) for name in names) for request in requests), reverse=True)
    start = (0, tuple(sorted(zip(*(amounts for _, amounts in stock), strict=True))))
    stack, seen = [start], {start}
    while stack and len(seen) < _PACKING_STEPS:
        placed, zones = stack.pop()
        if placed == len(sizes):
            return True
        for at, zone in enumerate(zones):
            left = tuple(have - size for have, size in zip(zone, sizes[placed], strict=True))
            if (
                min(left) >= 0
                and (state := (placed + 1, tuple(sorted((*zones[:at], left, *zones[at + 1 :]))))) not in seen
            ):
                seen.add(state)
                stack.append(state)
    return bool(stack)


@lru_cache(maxsize=4096)
def releases(
    machine: Machine, pool: Unattributed, demand: AlignmentDemand
) -> tuple[tuple[PodResources, Unattributed], ...]:
    """Return everything that an unattributed pod with this demand may give back, each with what then remains."""
    at = pool.demands.index(demand)
    others = pool.demands[:at] + pool.demands[at + 1 :]
    answers = {pool.stock: list[tuple[str, int, int]]()}
    requests = single_zone_requests(machine, demand)
    for request in requests or ():
        answers = {
            rest: held + taken
            for stock, held in answers.items()
            for zone in machine.zone_ids
            if (rest := _less(stock, taken := [(resource, zone, amount) for resource, amount in request]))
        }
        if len(answers) > _MAX_ANSWERS:
            answers = {}
    staying = [request for other in others for request in single_zone_requests(machine, other) or ()]
    possible = [(held, stock) for stock, held in answers.items() if requests and _can_hold(stock, staying)]
    if not possible:
        held = _at_least(machine, pool.stock, demand, others)
        possible = [(held, _less(pool.stock, held) or pool.stock)]
    return tuple((PodResources(amounts=tuple(sorted(held))), Unattributed(stock, others)) for held, stock in possible)


def _at_least(
    machine: Machine, stock: Stock, demand: AlignmentDemand, others: tuple[AlignmentDemand, ...]
) -> list[tuple[str, int, int]]:
    """Return what the pod must hold in each zone, because the other pods cannot account for it."""
    held, rows = [], dict(stock)
    for resource, asked in demand.lasting:
        total = sum(rows[resource])
        own = max(0, min(asked, total - sum(dict(other.lasting).get(resource, 0) for other in others)))
        amounts = [max(0, amount - (total - own)) for amount in rows[resource]]
        if not machine.strict and not is_memory(resource):
            # Such a policy admits by the machine's total, so it does no harm to guess the zones.
            for zone, amount in enumerate(rows[resource]):
                amounts[zone] += min(own - sum(amounts), amount - amounts[zone])
        held += [(resource, zone, amount) for zone, amount in enumerate(amounts) if amount]
    return held
