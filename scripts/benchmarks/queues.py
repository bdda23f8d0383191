"""What fair sharing costs with many queues, in CPU time. The cluster is made up.

    python -m scripts.benchmarks.queues [--quick]

There are 2,000 weighted Volcano Queues. Half of them hold every GPU, and the other half each wait for one, and reclaim.

Shares are recomputed after one more pod has arrived, and again from nothing after a Queue has changed. Placement is of
waves of pods that ask only for CPU and memory and are spread over all queues, through the whole daemon on the embedded
cluster. It is compared with the same daemon and objects with no queues, where the same pods preempt by priority.
"""

import gc
import json
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import anyio

from berthd.decide.queues.shares import shares_of
from berthd.explain.plan import finish, simulate
from berthd.model.formats.manifests import manifests_in
from berthd.model.policy.load import parse_policy
from berthd.model.policy.root import Policy
from berthd.state.cache import Cache
from berthd.state.holds import Holds
from berthd.state.session import Session
from berthd.state.views import Memo
from scripts.benchmarks.control_plane import print_table
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node
from tests.support.planning import NOW, session_of
from tests.support.shares import queued, volcano_policy, volcano_queue

_GPU = {"nvidia.com/gpu": "1"}
_PODS_PER_QUEUE_IN_A_WAVE = 2
_LISTEN = '[server]\nlisten = "127.0.0.1:0"'


def _cluster(queues: int) -> Iterator[Any]:
    for number in range(queues // 2):
        yield node(f"n{number}", 64, "256Gi", resources={"nvidia.com/gpu": "2"})
        yield from (volcano_queue(f"q{2 * number + side}", 1 + side) for side in (0, 1))
        for replica in "ab":
            yield queued(f"borrower-{number}{replica}", f"q{2 * number}", on=f"n{number}", resources=_GPU)
        yield queued(f"claimant-{number}", f"q{2 * number + 1}", resources=_GPU, priority=1)


def _recomputing_ms(queues: int, samples: int) -> tuple[float, float]:
    cache, holds, memo, policy = Cache(), Holds(), Memo(), volcano_policy()

    def shares_after(objects: list[Any]) -> float:
        for manifest in manifests_in(json.dumps(objects), "benchmark"):
            assert manifest.kind
            cache.put(manifest.kind, manifest.key, manifest.read())
        session = Session(holds.publish(cache.publish(NOW), NOW), policy, NOW, memo)
        began_at = time.thread_time()
        assert shares_of(session).division
        return (time.thread_time() - began_at) * 1000

    shares_after(list(_cluster(queues)))
    gc.freeze()
    arrivals = [shares_after([queued(f"late-{n}", f"q{2 * n + 1}", resources=_GPU)]) for n in range(samples)]
    edits = [shares_after([volcano_queue("q0", 2 + n)]) for n in range(samples)]
    return statistics.median(arrivals), statistics.median(edits)


def _reclaiming_ms(queues: int) -> float:
    session = session_of(_cluster(queues), volcano_policy())
    gc.freeze()
    began_at = time.thread_time()
    preemptions = len(finish(simulate(session)).preemptions)
    assert preemptions == queues // 2
    return (time.thread_time() - began_at) * 1000 / preemptions


async def _placing_microseconds(queues: int, policy: Policy, waves: int) -> list[float]:
    async with embedded_daemon(_LISTEN) as daemon:
        daemon.set_policy(policy)
        await daemon.put(*_cluster(queues))
        await until(lambda: len(daemon.hub.snapshot.unplaced) < queues // 2 - 1, 300)
        gc.freeze()
        costs = []
        for wave in range(waves + 1):
            count = _PODS_PER_QUEUE_IN_A_WAVE * queues
            pods = [queued(f"wave-{wave}-{n}", f"q{n % queues}", "100m", memory="64Mi") for n in range(count)]
            manifests = manifests_in(json.dumps(pods), "benchmark")
            began_at = time.thread_time()
            daemon.hub.cluster.load(manifests)
            await daemon.hub.cluster.catch_up()
            await daemon.hub.settle()
            while any("/wave-" in pod.key for pod in daemon.hub.snapshot.facts.pending.values()):
                await anyio.sleep(0.05)
            costs.append((time.thread_time() - began_at) * 1e6 / count)
        return costs[1:]


def run(quick: bool) -> None:
    queues, rounds = (200, 1) if quick else (2000, 2)
    arrival_ms, edit_ms = _recomputing_ms(queues, 9)
    few_ms, many_ms = _reclaiming_ms(queues // 10), _reclaiming_ms(queues)
    policies = parse_policy(f'[queues]\nobjects = "ignore"\n{_LISTEN}'), volcano_policy(more=_LISTEN)
    costs: tuple[list[float], list[float]] = [], []
    for _ in range(rounds):
        for policy, samples in zip(policies, costs, strict=True):
            samples += anyio.run(_placing_microseconds, queues, policy, 2)
    without, with_queues = map(statistics.median, costs)
    rows = [
        ["shares, after a pod arrives", f"{arrival_ms:.1f} ms"],
        ["tree and shares, after a Queue changes", f"{edit_ms:.1f} ms"],
        [f"one reclaim among {queues // 10:,} queues", f"{few_ms:.2f} ms"],
        [f"one reclaim among {queues:,} queues", f"{many_ms:.2f} ms"],
        ["one placement with no queues", f"{without:.0f} µs"],
        [f"one placement with {queues:,} queues", f"{with_queues:.0f} µs"],
        ["placement's rate, of that with no queues", f"{without / with_queues:.2f}"],
    ]
    print_table("CPU time", rows)


if __name__ == "__main__":
    run("--quick" in sys.argv)
