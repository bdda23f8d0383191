"""A policy run over recorded use: how much batch capacity it offers, and how often that would have been too much.

At every sample the daemon's calculator makes an offer, and batch pods take all of it and use all that they take.
They keep it for their run time even if the offer falls, because a falling figure evicts nobody. That load is then
held against what the services use at the *next* sample, which the calculator could not know.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from berthd.decide.batch.calculator import figures, fresh_until
from berthd.decide.batch.sync import differs
from berthd.decide.batch.terms import Terms
from berthd.model.batch.colocation import ColocationStrategy
from berthd.model.batch.colocation_node import CLASS_LABEL
from berthd.model.batch.recording import Recording, Sample
from berthd.model.batch.usage import Nanos, NodeUsage, amounts_of, summed
from berthd.model.formats.quantity import CPU, MEMORY
from berthd.model.formats.wire import ObjectMeta
from berthd.model.node import Node
from berthd.model.pod import Pod, pod_from
from berthd.model.pod_json import ContainerJson, PodJson, Requirements, SpecJson, StatusJson
from berthd.model.policy.root import Policy
from berthd.state.node_state import NodeState


class ReplayResult(Struct, rename="camel"):
    """One resource under one threshold, over all nodes and samples."""

    offered_percent: float = 0.0
    """The mean offer, as a share of capacity."""
    exceeded_samples: int = 0
    exceeded_percent: float = 0.0
    peak_percent: float = 0.0
    """The highest that services plus batch came on any node, as a share of its capacity."""


class Row(Struct, rename="camel"):
    threshold_percent: int | None
    """None for the policy as it is written, in which each node may have its own."""
    cpu: ReplayResult
    memory: ReplayResult


class Replay(Struct, rename="camel"):
    nodes: int
    nodes_not_enabled: int
    samples: int
    """Those that follow a fresh one on the same node, and so can be judged."""
    services_alone: Row
    policy: Row
    thresholds: list[Row]


class _Step(Struct, gc=False):
    time: float
    terms: tuple[Terms, Terms]
    next_time: float | None
    """None if the next sample comes after this one has gone stale, or never."""
    next_used: tuple[int, int]


def _service(name: str, request: Nanos) -> Pod:
    resources = Requirements({CPU: f"{request[0]}n", MEMORY: f"{request[1]}n"})
    meta = ObjectMeta(name, labels={CLASS_LABEL: "koord-prod"})
    return pod_from(PodJson(meta, SpecJson((ContainerJson("app", resources),)), StatusJson("Running")))


def _steps(
    node: Node, samples: Mapping[float, Sample], services: Mapping[str, Pod], system: Nanos, policy: Policy
) -> Iterator[_Step]:
    times = sorted(samples)
    for time, following in pairwise(times):
        sample, after = samples[time], samples[following]
        pods = {name: services[name] for name in sample if name}
        usage = NodeUsage(node.name, time, sample.get("", system), pods={pods[name].key: sample[name] for name in pods})
        verdict = figures(NodeState(node, pods, {}, 0, {}, None, usage, 0), policy, time)
        assert verdict.terms is not None
        judged = following <= fresh_until(time, verdict.strategy.strategy)
        used = amounts_of(summed({"": system, **after}.values()))
        yield _Step(time, verdict.terms, following if judged else None, used)


def _published(
    steps: Sequence[_Step], threshold: int | None, strategy: ColocationStrategy
) -> Iterator[tuple[int, int]]:
    """The figures on the Node after each step, in the node's own CPUs: small changes wait for a timed write."""
    shown, written_at, band = (0, 0), -float("inf"), strategy.resource_diff_threshold
    for step in steps:
        cpu, memory = step.terms
        if threshold is not None:
            cpu, memory = replace(cpu, reclaim_percent=threshold), replace(memory, reclaim_percent=threshold)
        new = cpu.capped, memory.capped
        due = step.time - written_at > strategy.update_time_threshold_seconds
        if due or differs(shown[0], new[0], band) or differs(shown[1], new[1], band):
            shown, written_at = new, step.time
        yield shown


def _tally(
    outcome: ReplayResult,
    steps: Sequence[_Step],
    offers: Iterable[int],
    resource: int,
    capacity: int,
    run_seconds: float,
) -> None:
    """Adds a node to the outcome, whose `offered_percent` holds a plain sum until the end."""
    running: deque[tuple[float, int]] = deque()  # offers whose pods still run, in falling order
    offered = peak = 0
    for step, offer in zip(steps, offers, strict=True):
        while running and running[-1][1] <= offer:
            running.pop()
        running.append((step.time, offer))
        if step.next_time is None:
            continue
        while len(running) > 1 and running[0][0] + run_seconds < step.next_time:
            running.popleft()
        load = step.next_used[resource] + running[0][1]
        offered += offer
        peak = max(peak, load)
        outcome.exceeded_samples += load > capacity
    outcome.offered_percent += offered
    outcome.peak_percent = max(outcome.peak_percent, 100 * peak / capacity)


def replay(
    recording: Recording,
    nodes: Mapping[str, Node],
    policy: Policy,
    thresholds: Sequence[int],
    system: Nanos,
    run_seconds: float,
) -> Replay:
    """`nodes` has every recorded node, each with some CPU and memory. `system` stands in where a sample has none."""
    names = {name for samples in recording.nodes.values() for sample in samples.values() for name in sample}
    services = {name: _service(name, recording.requests.get(name, (0, 0))) for name in names if name}
    alone, *rows = (Row(threshold, ReplayResult(), ReplayResult()) for threshold in (None, None, *thresholds))
    not_enabled, judged, capacity_seen = 0, 0, [0, 0]
    for name, samples in recording.nodes.items():
        node = nodes[name]
        strategy = policy.colocation.for_node(node).strategy
        if not strategy.enable:
            not_enabled += 1
            continue
        steps, capacity = list(_steps(node, samples, services, system, policy)), amounts_of(node.capacity_nanos)
        count = sum(step.next_time is not None for step in steps)
        judged += count
        capacity_seen = [seen + count * each for seen, each in zip(capacity_seen, capacity, strict=True)]
        for row in (alone, *rows):
            offers = [(0, 0)] * len(steps) if row is alone else list(_published(steps, row.threshold_percent, strategy))
            for resource, outcome in enumerate((row.cpu, row.memory)):
                _tally(outcome, steps, [each[resource] for each in offers], resource, capacity[resource], run_seconds)
    for row in (alone, *rows) if judged else ():
        for outcome, seen in zip((row.cpu, row.memory), capacity_seen, strict=True):
            outcome.offered_percent *= 100 / seen
            outcome.exceeded_percent = 100 * outcome.exceeded_samples / judged
    return Replay(len(recording.nodes) - not_enabled, not_enabled, judged, alone, rows[0], rows[1:])
