"""What preemption costs, in CPU time. The cluster is made up: 20 pods of mixed sizes and priorities on each node.

    python -m scripts.benchmarks.preemption [--quick]

A decision is what the preemptor does for one pod: pin the newest snapshot, choose the node and victims, and check the
plan. Each sees the evictions of those before it. The first also reads the whole cluster, and is shown apart.

Hopeless pods each have a size of their own and may preempt, but no victims would be enough. Other pods come and go
in waves beside them, through the whole daemon on the embedded cluster; spells with and without them alternate.
"""

import gc
import json
import random
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import anyio

from berthd.actors.messages import DECLINED
from berthd.decide.granting import Granted, grant
from berthd.decide.placement.cycle import Waiting, schedule
from berthd.decide.preemption.rounds import preemption_round
from berthd.decide.preemption.verdicts import NoVictims, PreemptionPlan
from berthd.model.formats.manifests import manifests_in
from berthd.model.policy.load import parse_policy
from berthd.model.policy.root import Policy
from berthd.state.cache import Facts
from berthd.state.holds import Holds
from berthd.state.offline import facts_of
from berthd.state.session import Session
from berthd.state.views import Memo
from scripts.benchmarks.control_plane import print_table
from tests.support.embedded import Daemon, embedded_daemon, until
from tests.support.objects import node
from tests.support.planning import NOW
from tests.support.queues import policy_with, queue, tenant

_CPUS = (1, 2, 3, 2) * 5
"""Of the pods on each node."""
_NODE_CPUS = sum(_CPUS)
_TEAMS = 20
_HOPELESS = 1000
_WAVE = 500
_WARMING_SECONDS = 3
"""Not timed: indexes are built, and the hopeless pods get their conditions and Events."""


def _cluster(nodes: int, spare_cpus: int) -> Iterator[Any]:
    """The first pod on each node is out of everybody's reach."""
    rng = random.Random(1)
    for number in range(nodes):
        yield node(f"n{number}", _NODE_CPUS + spare_cpus, "256Gi")
        for place, cpu in enumerate(_CPUS):
            application = rng.randrange(nodes // 2)
            yield tenant(
                f"p{number}-{place}",
                f"shared.team-{application % _TEAMS}",
                cpu,
                memory=f"{2 * cpu}Gi",
                on=f"n{number}",
                age=rng.randrange(100, 10**6),
                priority=application % 7 if place else 1000,
                labels={"applicationId": f"app-{application}"},
                owner=f"app-{application}",
            )


def _asks(name: str, sizes: list[str]) -> list[Any]:
    return [tenant(f"{name}-{n}", "shared.starved", cpu, memory="4Gi", priority=100) for n, cpu in enumerate(sizes)]


def _queues(nodes: int, has_maximum: bool = False) -> Policy:
    cpus = nodes * _NODE_CPUS
    teams = [queue(f"team-{number}", cpus // (2 * _TEAMS)) for number in range(_TEAMS)]
    return policy_with(queue("shared", None, cpus if has_maximum else None, [*teams, queue("starved", cpus // 4)]))


def _decision_milliseconds(facts: Facts, policy: Policy) -> list[float]:
    holds, memo, milliseconds = Holds(), Memo(), []
    scheduler = Session(holds.publish(facts, NOW), policy, NOW)
    for waiting in list(schedule(scheduler, sorted(facts.pending.values(), key=lambda pod: pod.key))):
        assert isinstance(waiting, Waiting)
        snapshot = holds.publish(facts, NOW)
        started = time.process_time()
        (verdict,) = filter(None, preemption_round(Session(snapshot, policy, NOW, memo), [waiting]))
        seconds = time.process_time() - started
        assert isinstance(verdict.outcome, PreemptionPlan), verdict.outcome
        if verdict.outcome.victims:  # otherwise an earlier victim left enough over
            milliseconds.append(seconds * 1000)
        granted = grant(Session(snapshot, policy, NOW, scheduler.memo), verdict.outcome.transaction)
        assert isinstance(granted, Granted)
        for _, hold in granted.holds:
            holds.take(hold)
    return milliseconds


def _decisions(nodes: int, count: int) -> None:
    asks = _asks("ask", [str((1, 2, 4, 8)[number % 4]) for number in range(count)])
    facts = facts_of(manifests_in(json.dumps([*_cluster(nodes, 0), *asks]), "the made-up cluster"), NOW)
    policies = {
        "priorities": parse_policy(""),
        "queues": _queues(nodes),
        "queues, parent at its maximum": _queues(nodes, has_maximum=True),
    }
    rows = [["", "median ms", "95th percentile ms", "most ms", "first ms"]]
    for name, policy in policies.items():
        first, *rest = _decision_milliseconds(facts, policy)
        figures = statistics.median(rest), statistics.quantiles(rest, n=20, method="inclusive")[-1], max(rest), first
        rows.append([name, *(f"{figure:,.1f}" for figure in figures)])
    print_table(f"One decision for 1 to 8 CPUs on {nodes:,} full nodes with {nodes * len(_CPUS):,} pods", rows)


async def _remove(daemon: Daemon, pods: list[Any]) -> None:
    for each in pods:
        daemon.delete("pods", f"default/{each['metadata']['name']}")
    await daemon.hub.cluster.catch_up()
    await daemon.hub.settle()


async def _microseconds_per_pod(daemon: Daemon, name: str, seconds: float, staying_pending: int) -> float:
    hub, waves = daemon.hub, 0
    started, ends_at = time.process_time(), time.monotonic() + seconds
    while time.monotonic() < ends_at:
        pods = [tenant(f"{name}-{waves}-{n}", "shared.team-0", owner="wave") for n in range(_WAVE)]
        await daemon.put(*pods)
        await until(lambda: len(hub.snapshot.facts.pending) == staying_pending, 600)
        await _remove(daemon, pods)
        waves += 1
    return (time.process_time() - started) / (waves * _WAVE) * 1e6


async def _beside_hopeless(nodes: int, spells: int, seconds: float) -> None:
    rows = [["", "without: CPU µs/pod", "with: CPU µs/pod", "slower by"]]
    async with embedded_daemon() as daemon:
        hub, objects = daemon.hub, list(_cluster(nodes, 2))
        for start in range(0, len(objects), 5000):
            await daemon.put(*objects[start : start + 5000])
        del objects
        gc.freeze()  # as the daemon does once it has listed the cluster
        for name, policy in (("priorities", hub.policy), ("queues", _queues(nodes))):
            daemon.set_policy(policy)
            without, beside = [], []
            for spell in range(spells):
                hopeless = _asks(f"{name}-{spell}", [f"{(_NODE_CPUS + 2) * 1000 - n}m" for n in range(_HOPELESS)])
                await daemon.put(*hopeless)
                await until(
                    lambda: sum(isinstance(v, NoVictims) for v in hub.read(DECLINED).values()) == _HOPELESS, 600
                )
                await _microseconds_per_pod(daemon, f"{name}-warming-{spell}", _WARMING_SECONDS, _HOPELESS)
                beside.append(await _microseconds_per_pod(daemon, f"{name}-beside-{spell}", seconds, _HOPELESS))
                await _remove(daemon, hopeless)
                without.append(await _microseconds_per_pod(daemon, f"{name}-alone-{spell}", seconds, 0))
            alone, together = statistics.mean(without), statistics.mean(beside)
            rows.append([name, f"{alone:.0f}", f"{together:.0f}", f"{together / alone - 1:.1%}"])
    gc.unfreeze()
    print_table(f"Placement on {nodes:,} nodes beside {_HOPELESS:,} hopeless pods", rows)


def run(quick: bool) -> None:
    nodes = 500 if quick else 5000
    _decisions(nodes, 41 if quick else 201)
    anyio.run(_beside_hopeless, nodes, *((1, 10.0) if quick else (2, 20.0)), backend_options={"use_uvloop": True})


if __name__ == "__main__":
    run("--quick" in sys.argv)
