"""Rescheduling: how well bin-packing packs a production trace, and what a plan for a large cluster costs.

The trace is Alibaba's openb (Weng et al., USENIX ATC 2023). It gives nodes and requests; the placement, the departures
and the controllers are made up here, and moves are applied at once, as if every replacement were ready.
"""

import csv
import gc
import json
import random
import time
from collections import defaultdict
from collections.abc import Generator
from itertools import pairwise
from typing import Any

import numpy as np

from berthd.decide.placement.pod import place
from berthd.explain.moves import plan_moves
from berthd.explain.plan import finish
from berthd.model.formats.manifests import manifests_in
from berthd.model.pausing import PAUSE_IF_DUE
from berthd.model.pod import Pod
from berthd.model.policy.load import parse_policy
from berthd.state.holds import Holds
from berthd.state.offline import facts_of
from berthd.state.session import Session
from tests.support.objects import SHARED, node, pod
from tests.support.queues import policy_with, queue

TRACE = SHARED / "traces" / "openb"
GPU = "alibabacloud.com/gpu-milli"
"""A node's GPUs are one pool of thousandths; which GPU a share sits on is not modelled."""
RESOURCES = ("cpu", "memory", GPU)
NOW = 1_768_478_400.0

Amounts = tuple[int, int, int]
Placement = dict[str, str]


def _session(objects: list[Any], policy: str = "") -> Session:
    facts = facts_of(manifests_in(json.dumps(objects), "benchmark"), NOW)
    return Session(Holds().publish(facts, NOW), parse_policy(policy), NOW)


def _policy(threshold: float, more: str = "") -> str:
    keys = f'name = "pack"\nstrategy = "bin-packing"\nmin_replicas = 1\nthreshold = {threshold}'
    return f"[[rescheduling.policies]]\n{keys}\n{more}"


class Trace:
    def __init__(self, every: int = 1) -> None:
        with open(TRACE / "openb_node_list_all_node.csv") as file:
            self.nodes: dict[str, Amounts] = {
                row["sn"]: (int(row["cpu_milli"]), int(row["memory_mib"]), int(row["gpu"]) * 1000)
                for row in list(csv.DictReader(file))[::every]
            }
        with open(TRACE / "openb_pod_list_default.csv") as file:
            self.pods: dict[str, Amounts] = {
                row["name"]: (
                    int(row["cpu_milli"]),
                    int(row["memory_mib"]),
                    int(row["num_gpu"]) * int(row["gpu_milli"]),
                )
                for row in list(csv.DictReader(file))[::every]
            }

    def objects(self, placement: Placement) -> list[Any]:
        def sized(amounts: Amounts) -> dict[str, Any]:
            cpu, memory, gpu = amounts
            return {"cpu": f"{cpu}m", "memory": f"{memory}Mi", "resources": {GPU: str(gpu)} if gpu else {}}

        nodes = [node(name, **sized(amounts)) for name, amounts in self.nodes.items()]
        return nodes + [pod(name, **sized(self.pods[name]), on=on, owner=name) for name, on in placement.items()]

    def spread_and_halved(self, seed: int) -> Placement:
        """All pods are placed by berthd's default spreading, and then a seeded half of those that fitted leave."""
        session = _session(self.objects(dict.fromkeys(self.pods, "")))
        placed = (place(session, each) for each in sorted(session.snapshot.unplaced.values(), key=lambda p: p.key))
        pairs = [(each.name, each.node) for each in placed if isinstance(each, Pod)]
        return dict(sorted(random.Random(seed).sample(pairs, len(pairs) // 2)))

    def lower_bound(self, placement: Placement) -> int:
        """The fewest nodes whose summed capacity covers the summed requests in every one of many weightings.

        For any weights, n nodes hold no more than the n weightiest do. That ignores that pods are indivisible.
        """
        capacity = np.array(list(self.nodes.values()), float)
        shares = capacity / np.array([self.pods[name] for name in placement], float).sum(axis=0)
        grid = [np.array([a, b, 20 - a - b]) / 20 for a in range(21) for b in range(21 - a)]
        return max(int(np.searchsorted(np.sort(shares @ weights)[::-1].cumsum(), 1 - 1e-9)) + 1 for weights in grid)

    def packed(self, placement: Placement, policy: str) -> tuple[Placement, int, int]:
        """Passes until one has no moves: the placement, the moves, and the passes that had any."""
        placement, moves, passes = dict(placement), 0, 0
        while made := finish(plan_moves(_session(self.objects(placement), policy), [])).moves:
            placement.update((move.pod.removeprefix("default/"), move.to) for move in made)
            moves, passes = moves + len(made), passes + 1
        return placement, moves, passes

    def packed_by_godel(self, placement: Placement, threshold: float, most_passes: int) -> tuple[Placement, int, int]:
        """Each pod of each node up to the threshold goes to the fullest node that it fits, if that is no emptier."""
        names, placement = list(self.nodes), dict(placement)
        capacity, rows = np.array(list(self.nodes.values()), float), {name: row for row, name in enumerate(names)}
        used, moves, passes = np.zeros_like(capacity), 0, 0
        for name, on in placement.items():
            used[rows[on]] += self.pods[name]
        while passes < most_passes:
            by_row, before = defaultdict(list), moves
            for name, on in placement.items():
                by_row[rows[on]].append(name)
            for source in ((used / np.maximum(capacity, 1))[:, :2].mean(axis=1) <= threshold).nonzero()[0]:
                for name in by_row[source]:
                    full = (used[:, :2] / capacity[:, :2]).mean(axis=1)
                    fits = (used + self.pods[name] <= capacity).all(axis=1) & (full >= full[source]) & (full > 0)
                    fits[source] = False
                    if fits.any():
                        target = int(np.where(fits, full, -1).argmax())
                        used[source] -= self.pods[name]
                        used[target] += self.pods[name]
                        placement[name], moves = names[target], moves + 1
            if moves == before:
                break
            passes += 1
        return placement, moves, passes


def in_use(placement: Placement) -> int:
    return len(set(placement.values()))


def _openb(quick: bool) -> None:
    trace = Trace(every=5 if quick else 1)
    for seed in (1,) if quick else (1, 2, 3):
        start = trace.spread_and_halved(seed)
        bound = trace.lower_bound(start)
        print(
            f"openb, seed {seed}: {len(start)} pods on {in_use(start)} of {len(trace.nodes)} nodes; lower bound {bound}"
        )
        for threshold in (0.5, 0.8, 1.0):
            results = {
                "berthd": trace.packed(start, _policy(threshold)),
                "Gödel's rule": trace.packed_by_godel(start, threshold, most_passes=50),
            }
            for name, (end, moves, passes) in results.items():
                print(
                    f"  threshold {threshold}, {name}: {in_use(end)} nodes ({in_use(end) / bound - 1:+.1%}), "
                    f"{in_use(start) - in_use(end)} freed by {moves} moves in {passes} passes"
                )


def _apart(app: str) -> dict[str, Any]:
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": app}}}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def _large_cluster(nodes: int, seed: int = 1) -> list[Any]:
    """30 pods a node on average, in workloads of 30 replicas; a third of the workloads have a budget.

    One workload in twenty keeps its replicas on different nodes.
    """
    chance, objects, workloads = random.Random(seed), [], nodes
    sizes = [(chance.choice((250, 500, 1000, 2000)), chance.choice((1, 2, 4, 6))) for _ in range(workloads)]
    for number in range(nodes):
        objects.append(node(f"n{number}", 64, "256Gi"))
        room_milli = 64_000
        for serial in range(chance.randint(5, 55)):
            workload = chance.randrange(workloads)
            cpu, memory = sizes[workload]
            if (room_milli := room_milli - cpu) >= 0:
                meta = {"namespace": f"team-{workload % 50}", "labels": {"app": f"w{workload}"}}
                name, owner = f"p{number}-{serial}", f"w{workload}"
                spec = {} if workload % 20 else {"affinity": _apart(owner)}
                objects.append(pod(name, f"{cpu}m", f"{memory}Gi", on=f"n{number}", owner=owner, meta=meta, **spec))
    for workload in range(0, workloads, 3):
        objects.append(
            {
                "apiVersion": "policy/v1",
                "kind": "PodDisruptionBudget",
                "metadata": {"name": f"w{workload}", "namespace": f"team-{workload % 50}"},
                "spec": {"selector": {"matchLabels": {"app": f"w{workload}"}}},
                "status": {"disruptionsAllowed": 3},
            }
        )
    return objects


def _timed(work: Generator[None, None, Any]) -> tuple[Any, list[float]]:
    """Return the result, and the CPU seconds between each two chances to pause."""
    times = [time.process_time()]

    def chance_to_pause() -> bool:
        times.append(time.process_time())
        return False

    token = PAUSE_IF_DUE.set(chance_to_pause)
    try:
        while True:
            next(work)
            chance_to_pause()
    except StopIteration as end:
        chance_to_pause()
        return end.value, [after - before for before, after in pairwise(times)]
    finally:
        PAUSE_IF_DUE.reset(token)


def _cost(quick: bool) -> None:
    snapshot = _session(_large_cluster(500 if quick else 5000)).snapshot
    pods = sum(len(state.pods) for state in snapshot.states)
    print(f"plan for {len(snapshot.states)} made-up nodes and {pods} pods")
    policies = {
        "no queues": parse_policy(_policy(0.5)),
        "a queue with a maximum": policy_with(queue("default", maximum=1_000_000), more=_policy(0.5)),
    }
    thresholds = gc.get_threshold()
    gc.collect()
    gc.freeze()  # as the daemon does
    gc.set_threshold(50_000)
    for name, policy in policies.items():
        result, steps = _timed(plan_moves(Session(snapshot, policy, NOW), []))
        print(f"  {name}: {result.policies[0].summary}")
        print(f"    {sum(steps):.2f} s of CPU; the longest step without a pause takes {max(steps) * 1000:.1f} ms")
    gc.set_threshold(*thresholds)
    gc.unfreeze()


def run(quick: bool) -> None:
    if TRACE.exists():
        _openb(quick)
    else:
        print(f"openb: skipped, as {TRACE} is absent")
    _cost(quick)
