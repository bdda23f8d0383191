"""The options that the recorded cases leave out, and the hint search against the kubelet's way of listing them all."""

import json
import random
from functools import reduce
from itertools import product
from operator import and_

import pytest

from berthd.kubelet.admission import admit
from berthd.kubelet.demand import demand_of, narrowed
from berthd.kubelet.hints import Hints, fallback, masks
from berthd.kubelet.machine import machine_of
from berthd.kubelet.verdicts import Admitted
from berthd.model.formats.cpuset import bits_of, format_cpuset, ids_of
from berthd.model.topology import NODE_RESOURCE_TOPOLOGIES, NODE_TOPOLOGIES
from tests.support.admitting import SimulatedKubelet
from tests.support.numa_world import parsed
from tests.support.topology import aligned, cpus_of, node_topology, pod_of


def machine_for(report, kind=NODE_TOPOLOGIES):
    return machine_of(kind.read(json.dumps(report).encode()).figures)


def verdict(pod, machine, free):
    return admit(machine, free, narrowed(demand_of(parsed(pod).shape), machine.aligned))


@pytest.mark.parametrize(
    ("options", "wanted", "cpus"),
    [
        pytest.param([], 10, "0-9", id="packed"),
        pytest.param(["distribute-cpus-across-numa"], 10, "0-4,8-12", id="split evenly"),
        pytest.param(["distribute-cpus-across-numa"], 11, "0-5,8-12", id="the odd one goes to the first zone"),
        pytest.param(["distribute-cpus-across-numa", "full-pcpus-only"], 10, "0-5,8-11", id="split by whole cores"),
        pytest.param(["distribute-cpus-across-numa"], 6, "0-5", id="one zone is enough"),
        pytest.param(["prefer-closest-numa-nodes"], 10, "0-7,16-17", id="zones 0 and 2 are closest"),
        pytest.param(["strict-cpu-reservation"], 10, "0-9", id="no effect on admission"),
    ],
)
def test_options(options, wanted, cpus):
    rows = [[10, 30, 12, 30], [30, 10, 30, 12], [12, 30, 10, 30], [30, 12, 30, 10]]
    zones = [{"id": zone, "distances": row} for zone, row in enumerate(rows)]
    report = node_topology("n", cpus=cpus_of(4), policy="restricted", options=options, zones=zones)
    admitted = verdict(aligned("p", wanted), *machine_for(report))
    assert (format_cpuset(admitted.holding.cpus), admitted.exact) == (cpus, True)


def test_the_search_and_the_merge_equal_listing_every_mask():
    rng, (machine, _) = random.Random(1), machine_for(node_topology("n", cpus=cpus_of(4), policy="best-effort"))
    for _ in range(500):
        lists = []
        for _ in range(rng.randint(1, 3)):
            needs = [(tuple(rng.randint(0, 4) for _ in range(4)), rng.randint(1, 7))]
            lists.append(Hints((("x", 1),), 1, rng.choice([15, 15, 13, 6]), needs, rng.choice([0, 0, 0, 4])))
        listed = [[mask for mask in range(1, 16) if each.accepts(mask)] for each in lists]
        for each, all_masks in zip(lists, listed, strict=True):
            found = [mask for width in range(1, 5) for mask in masks(width, each.zones, each.needs, each.covering)]
            assert found == sorted(all_masks, key=int.bit_count)
        listed = [each for each in listed if each]
        target = max((min(map(int.bit_count, each)) for each in listed), default=4)
        reached = {reduce(and_, chosen, 15) for chosen in product(*listed)} - {0}
        best = min(reached, key=lambda m: (m.bit_count() > target, abs(m.bit_count() - target), m), default=15)
        assert fallback(machine, lists) == (best, True)


def test_counts_alone_do_not_admit_what_the_cpu_ids_would_reject():
    rng, admitted = random.Random(2), 0
    for _ in range(1500):
        free = format_cpuset(bits_of(rng.sample(range(24), rng.randint(6, 22))))
        report = node_topology("n", free, cpus=cpus_of(2, 12), policy=rng.choice(["restricted", "single-numa-node"]))
        counts = SimulatedKubelet(json.dumps(report).encode()).counts()
        containers = [{"name": f"i{n}", "cpu": rng.randint(1, 5), "init": True} for n in range(rng.randint(1, 2))]
        pod = pod_of("p", containers + [{"name": f"a{n}", "cpu": rng.randint(1, 5)} for n in range(rng.randint(1, 3))])
        if isinstance(verdict(pod, *machine_for(counts, NODE_RESOURCE_TOPOLOGIES)), Admitted):
            admitted += 1
            assert isinstance(verdict(pod, *machine_for(report)), Admitted), (free, pod["spec"])
    assert admitted > 300


def test_the_stand_in_admits_rejects_releases_and_reports():
    kubelet = SimulatedKubelet(json.dumps(node_topology("n")).encode())
    answers = [kubelet.admit(parsed(aligned(name, 6))) for name in "abca"]
    assert answers == [None, None, "TopologyAffinityError", None]
    kubelet.release("uid-a")
    report = NODE_TOPOLOGIES.read(kubelet.report(5.0))
    assert (report.listed, report.written_at) == ({"uid-b"}, 5.0)
    assert ids_of(report.holdings["uid-b"].cpus) == list(range(8, 14))
    assert format_cpuset(report.figures.free_cpus) == "0-7,14-15"


def test_a_refusal_for_memory_gives_the_cpus_that_the_container_found():
    zones = [{"id": zone, "resources": {"memory": {"allocatable": "4Gi", "free": "1Gi"}}} for zone in (0, 1)]
    machine, free = machine_for(node_topology("n", "7", zones=zones))
    rejected = verdict(aligned("p", 1, memory="2Gi"), machine, free)
    assert (rejected.asked, machine.by_zone(rejected.free, "cpu")) == ((("memory", 2 << 30),), (1, 0))
