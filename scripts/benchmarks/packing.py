"""How many of a production cluster's GPUs each strategy allocates, in the experiment of the paper that published it.

The trace is Alibaba's openb (Weng et al., USENIX ATC 2023). Its pods are shuffled and topped up with random copies to
130% of all GPUs, and then planned as `berthd plan` does, in that order. A fraction is consumable capacity of one GPU.
"""

import csv
import gc
import random
import time
from collections import Counter
from statistics import mean
from typing import Any, NamedTuple

from berthd.explain.plan import finish, simulate
from berthd.model.replies.plans import ClusterPlan
from tests.support.devices import claimant, device_class, request, resource_slice, shareable
from tests.support.objects import SHARED, node
from tests.support.planning import session_of
from tests.support.queues import tenant

TRACE = SHARED / "traces" / "openb"
PUBLISHED_FGD = {"default": 95.39, "gpushare100": 86.90, "multigpu50": 97.18}
_DEMAND = 1.3
_SEEDS = {"least-fragmentation": 5, "spread": 1}


class Size(NamedTuple):
    cpu_milli: int
    memory_mib: int
    gpus: int
    gpu_milli: int = 1000

    @property
    def thousandths(self) -> int:
        return self.gpus * self.gpu_milli


def _read(name: str, *columns: str) -> list[Size]:
    with (TRACE / f"openb_{name}.csv").open(newline="") as file:
        return [Size(*(int(row[key]) for key in ("cpu_milli", "memory_mib", *columns))) for row in csv.DictReader(file)]


def _offered(mix: str, seed: int, wanted: float) -> list[Size]:
    trace, chance = _read(f"pod_list_{mix}", "num_gpu", "gpu_milli"), random.Random(seed)
    pods, total = chance.sample(trace, len(trace)), sum(pod.thousandths for pod in trace)
    while total > wanted:
        total -= pods.pop().thousandths
    while total + (copy := chance.choice(trace)).thousandths <= wanted:
        pods.append(copy)
        total += copy.thousandths
    return pods


def _objects(nodes: list[Size], pods: list[Size]) -> list[Any]:
    objects = [device_class()]
    for number, size in enumerate(nodes):
        objects.append(node(f"n{number}", f"{size.cpu_milli}m", f"{size.memory_mib}Mi"))
        objects.append(resource_slice(f"n{number}", [shareable(f"gpu-{gpu}") for gpu in range(size.gpus)]))
    for number, size in enumerate(pods):
        spec = {"cpu": f"{size.cpu_milli}m", "memory": f"{size.memory_mib}Mi", "age": len(pods) - number}
        gpus = request(count=size.gpus, share=size.gpu_milli)
        objects += claimant(f"p{number}", gpus, **spec) if size.gpus else [tenant(f"p{number}", **spec)]
    return objects


def _allocated(plan: ClusterPlan, nodes: list[Size], pods: list[Size]) -> int:
    """Add up the plan's thousandths of GPUs, and check that it kept the order and overfilled no node or GPU."""
    cpu, memory, shares = Counter[str](), Counter[str](), Counter[tuple[str, str]]()
    numbers = [int(entry.pod.removeprefix("default/p")) for entry in plan.placements]
    assert numbers == sorted(set(numbers)), "pods were reordered"
    for number, entry in zip(numbers, plan.placements, strict=True):
        pod, host = pods[number], nodes[int(entry.node.removeprefix("n"))]
        gpus = {(held.pool, held.device) for claim in entry.devices.values() for held in claim}
        assert len(gpus) == pod.gpus and all(pool == entry.node for pool, _ in gpus), entry
        cpu[entry.node] += pod.cpu_milli
        memory[entry.node] += pod.memory_mib
        shares.update(dict.fromkeys(gpus, pod.gpu_milli))
        assert cpu[entry.node] <= host.cpu_milli and memory[entry.node] <= host.memory_mib, entry
    assert max(shares.values()) <= 1000, shares.most_common(1)
    return shares.total()


def experiment(mix: str, seed: int, strategy: str, every_nth_node: int = 1) -> tuple[float, float]:
    """Return the percentage of all GPUs that is allocated, and the plan's seconds of CPU."""
    nodes = [size for size in _read("node_list_all_node", "gpu") if size.gpus][::every_nth_node]
    capacity = sum(size.thousandths for size in nodes)
    pods = _offered(mix, seed, capacity * _DEMAND)
    # The experiment passes over a pod that does not fit, so no room is reserved for one that has waited long.
    policy = f'[scheduler]\nstrategy = "{strategy}"\n[queues]\nstarvation_hold = "0s"'
    session = session_of(_objects(nodes, pods), policy)
    gc.collect()
    started = time.process_time()
    plan = finish(simulate(session))
    return 100 * _allocated(plan, nodes, pods) / capacity, time.process_time() - started


def run(quick: bool) -> None:
    if not TRACE.is_dir():
        print(f"skipped: the openb trace is not in {TRACE}")
        return
    if quick:
        print("a twentieth of the nodes, so not comparable with FGD")
    for mix, published in PUBLISHED_FGD.items():
        for strategy, seeds in _SEEDS.items():
            results = [experiment(mix, seed, strategy, 20 if quick else 1) for seed in range(1 if quick else seeds)]
            shares, seconds = zip(*results, strict=True)
            allocated = f"{mean(shares):.2f}% allocated ({len(shares)} seeds: {min(shares):.2f} to {max(shares):.2f})"
            print(f"{mix:<13}{strategy:<21}{allocated}, FGD {published:.2f}%, {mean(seconds):.1f} s of CPU", flush=True)
