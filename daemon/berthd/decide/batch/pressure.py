"""Measures a node against relief's thresholds: is it short of CPU or memory, or are its batch pods starved of CPU?

Relief and the filter that keeps batch pods off such nodes both read `NodeLoad`, so that they cannot disagree. Mid pods
count as batch pods here.
"""

from msgspec import Struct

from berthd.decide.batch.pinning import shared_cpus_left_milli
from berthd.decide.usage import Amounts
from berthd.model.batch.colocation_node import RECLAIMED_RESOURCES, batch_requests, is_batch_pod
from berthd.model.batch.relief_rules import ReliefRules
from berthd.model.batch.usage import NodeUsage, amounts_of, summed
from berthd.model.formats.quantity import CPU, MEMORY
from berthd.model.pod import Pod
from berthd.model.policy.root import Policy
from berthd.state.node_state import NodeState

_CERTAINLY_STARVED_MILLI = 1000
"""Under a quota this small, pods' measured use says too little about what they want."""


class NodeLoad(Struct, frozen=True, gc=False):
    """What is in use on a node, without the pods that are leaving. CPU is a mean, and memory the newest sample.

    It is summed from its parts: the node's own figure would go on counting a pod after its eviction, and so cause the
    next one. The pool of huge pages is left out of both use and capacity.
    """

    capacity: Amounts
    services: Amounts
    """Measured: the system, and every pod that relief may not evict."""
    batch: Amounts
    """Measured: the pods that relief may evict."""
    expected: Amounts
    """All use, once each batch pod uses its request and each service that the report does not show uses its own."""
    batch_requested_milli: int
    batch_allowed_milli: int | None
    """The CPU that suppression leaves to batch pods. None without suppression."""
    surge_milli: int
    """How far the services' newest CPU use is above their mean. It keeps new pods away, but evicts none."""

    @property
    def used(self) -> Amounts:
        return summed([self.services, self.batch])


class Pressure(Struct, frozen=True, gc=False):
    """A node that its newest report shows above a threshold, or with starved batch pods."""

    reported_at: float
    load: NodeLoad
    since: tuple[float | None, float | None]
    """For CPU and memory: the time of the first report in the unbroken run above the threshold."""
    starved_since: float | None

    @property
    def began_at(self) -> float:
        return min(at for at in (*self.since, self.starved_since) if at is not None)


def measured_use(usage: NodeUsage, pod: Pod) -> Amounts | None:
    """Return a pod's mean CPU use and newest memory use, or None if the report does not show the pod."""
    mean, newest = usage.pods.get(pod.key), usage.newest_sample
    newest_bytes = newest.pod_bytes.get(pod.key) if newest else None
    if pod.binding or pod.reserved_for or (mean is None and newest_bytes is None):
        return None
    cpu_milli, mean_bytes = amounts_of(mean or (0, 0))
    return cpu_milli, mean_bytes if newest_bytes is None else newest_bytes


def _outside_pods_and_capacity(state: NodeState, usage: NodeUsage) -> tuple[Amounts, Amounts]:
    cpu_milli, memory_bytes = amounts_of(usage.outside_pods or (0, 0))
    if usage.newest_sample:
        memory_bytes = usage.newest_sample.outside_pods_bytes
    capacity = amounts_of(state.node.capacity_nanos)
    outside_bytes = max(memory_bytes - usage.huge_pages_counted(state.node), 0)
    return (cpu_milli, outside_bytes), (capacity[0], max(capacity[1] - state.node.huge_pages_bytes, 0))


def load_on(state: NodeState, policy: Policy) -> NodeLoad | None:
    """Sum up a node's newest report, however old it is. None if it has no figures."""
    usage = state.usage
    if usage is None or usage.outside_pods is None:
        return None
    outside_pods, capacity = _outside_pods_and_capacity(state, usage)
    services, batch, to_come, requested_milli = [outside_pods], [], [], 0
    for pod in state.pods.values():
        if pod.leaving:
            continue
        used = measured_use(usage, pod)
        if is_batch_pod(pod):
            requests, used = batch_requests(pod), used or (0, 0)
            batch.append(used)
            to_come.append((max(requests[0] - used[0], 0), max(requests[1] - used[1], 0)))
            requested_milli += requests[0]
        elif used is not None:
            services.append(used)
        elif not pod.reserved_for:
            to_come.append((pod.shape.requests.get(CPU, 0), pod.shape.requests.get(MEMORY, 0)))
    of_services, of_batch = summed(services), summed(batch)
    rules, allowed_milli = policy.relief_for(state.node), None
    if rules.suppress_cpu_percent is not None and usage.enforces is not False:
        allowed_milli = capacity[0] * rules.suppress_cpu_percent // 100 - of_services[0]
        if (shared_milli := shared_cpus_left_milli(state, policy)) is not None:
            allowed_milli = min(allowed_milli, shared_milli)
        allowed_milli = max(allowed_milli, capacity[0] * rules.suppress_min_percent // 100)
    surge_milli = max(usage.newest_sample.service_cpu_milli - of_services[0], 0) if usage.newest_sample else 0
    expected = summed([of_services, of_batch, *to_come])
    return NodeLoad(capacity, of_services, of_batch, expected, requested_milli, allowed_milli, surge_milli)


def _is_starved(load: NodeLoad, rules: ReliefRules) -> bool:
    """Return whether batch pods are held to a small share of their requests, and use what they are allowed."""
    allowed_milli, used_milli = load.batch_allowed_milli, load.batch[0]
    if allowed_milli is None or not rules.evicts_starved_pods or not load.batch_requested_milli:
        return False
    if max(allowed_milli, used_milli) * 100 > load.batch_requested_milli * rules.starved_below_percent:
        return False
    return allowed_milli < _CERTAINLY_STARVED_MILLI or used_milli * 100 >= allowed_milli * rules.starved_use_percent


def _is_plainly_calm(state: NodeState, usage: NodeUsage, rules: ReliefRules) -> bool:
    """Rule out most nodes by the report's sums alone, without a look at their pods."""
    (cpu_milli, memory_bytes), capacity = _outside_pods_and_capacity(state, usage)
    in_pods = amounts_of(summed(usage.pods.values()))
    cpu_milli += in_pods[0]
    memory_bytes += max(in_pods[1], sum(usage.newest_sample.pod_bytes.values()) if usage.newest_sample else 0)
    may_starve = rules.evicts_starved_pods and not state.requested.keys().isdisjoint(RECLAIMED_RESOURCES)
    is_cpu_calm = cpu_milli * 100 <= capacity[0] * rules.cpu_threshold_percent
    return is_cpu_calm and not may_starve and memory_bytes * 100 <= capacity[1] * rules.memory_threshold_percent


def pressure_on(state: NodeState, before: Pressure | None, policy: Policy, now: float) -> Pressure | None:
    """Return the node's pressure, given what the report before showed, or None if it has none or relief is off."""
    usage, rules = state.usage, policy.relief_for(state.node)
    if not rules.enable or usage is None or usage.updated_at is None:
        return None
    reported_at = usage.updated_at
    if abs(now - reported_at) > rules.max_report_age or _is_plainly_calm(state, usage, rules):
        return None
    if (load := load_on(state, policy)) is None:
        return None
    if before and not 0 <= reported_at - before.reported_at <= rules.max_report_age:
        before = None

    def since(holds: bool, earlier: float | None) -> float | None:
        return (reported_at if earlier is None else earlier) if holds else None

    thresholds = rules.cpu_threshold_percent, rules.memory_threshold_percent
    cpu, memory = (
        since(capacity > 0 and used * 100 > capacity * percent, earlier)
        for used, capacity, percent, earlier in zip(
            load.used, load.capacity, thresholds, before.since if before else (None, None), strict=True
        )
    )
    starved = since(_is_starved(load, rules), before.starved_since if before else None)
    return None if (cpu, memory, starved) == (None, None, None) else Pressure(reported_at, load, (cpu, memory), starved)
