"""The real kubelet's answers, from objects to a plan."""

import json
import random
from collections import Counter

import pytest

from berthd.decide.fit import fit_for
from berthd.kubelet.admission import admit
from berthd.kubelet.demand import demand_of, narrowed
from berthd.kubelet.machine import machine_of
from berthd.model.formats.cpuset import bits_of, format_cpuset, ids_of, parse_cpuset
from berthd.model.pod import read_pod
from berthd.model.topology import NODE_TOPOLOGIES
from tests.support.objects import node
from tests.support.planning import plan_of, session_of
from tests.support.topology import load_cases, numatopology, pod_of, report_of, zone_counts

CPU_CASES, MIXED_CASES = load_cases("cpu"), load_cases("mixed")
REASONS = ("TopologyAffinityError", "UnexpectedAdmissionError", "SMTAlignmentError")


def answer(case, report, policy=""):
    """The cpusets or the reason. The node is huge, because the kubelet's answers leave out the ordinary fit check."""
    extras = {name: "4Ti" for each in case["containers"] for name in each.get("extra", ())}
    objects = [node("n1", 4096, "64Ti", resources=extras), report, pod_of("p", case["containers"], case["guaranteed"])]
    plan = plan_of(objects, policy)
    if plan["placements"]:
        return plan["placements"][0]["cpusets"]
    why = plan["pending"][0]["why"]
    return next((reason for reason in REASONS if reason in why), why)


def expected(case):
    return case["kubelet"]["cpusets"] if case["kubelet"]["admit"] else case["kubelet"]["reason"]


@pytest.mark.parametrize("cases", [pytest.param(CPU_CASES, id="cpu"), pytest.param(MIXED_CASES, id="mixed")])
def test_as_node_topology(cases):
    assert {case["id"]: answer(case, report_of(case)) for case in cases} == {
        case["id"]: expected(case) for case in cases
    }


def test_as_numatopology_with_a_pool():
    def through_volcano(case):
        allocatable = format_cpuset(parse_cpuset(case["free"]) | parse_cpuset(case["reserved"]))
        count = str(parse_cpuset(case["reserved"]).bit_count())
        report = numatopology("n1", allocatable, cpus=case["cpus"], policy=case["policy"], resReserved={"cpu": count})
        return answer(case, report, f'[[numa.pools]]\nscope = "{case["scope"]}"\nreserved_cpus = "{case["reserved"]}"')

    assert {case["id"]: through_volcano(case) for case in CPU_CASES} == {
        case["id"]: expected(case) for case in CPU_CASES
    }


def test_counts_admit_nothing_that_the_kubelet_rejects_and_are_exact_where_they_can_be():
    for case in CPU_CASES:
        free, reserved = parse_cpuset(case["free"]), parse_cpuset(case["reserved"])
        zone_ids = sorted({cpu["zone"] for cpu in case["cpus"]})
        zones = [bits_of(cpu["id"] for cpu in case["cpus"] if cpu["zone"] == zone) for zone in zone_ids]
        counts = [tuple(each.bit_count() for each in (cpus, cpus & ~reserved, cpus & free)) for cpus in zones]
        settings = {"topologyManagerPolicy": case["policy"], "topologyManagerScope": case["scope"]}
        admitted = answer(case, zone_counts("n1", {"cpu": counts}, **settings)) == {}
        has_init = any(each.get("init") and not each.get("sidecar") for each in case["containers"])
        if admitted or not has_init or case["scope"] == "pod":
            assert admitted == case["kubelet"]["admit"], case["id"]


def test_affinities_and_memory_zones():
    for case in CPU_CASES + MIXED_CASES:
        machine, free = machine_of(NODE_TOPOLOGIES.read(json.dumps(report_of(case)).encode()).figures)
        shape = read_pod(json.dumps(pod_of("p", case["containers"], case["guaranteed"])).encode()).shape
        demand = (asked := demand_of(shape)) and narrowed(asked, machine.aligned)
        if demand and case["kubelet"]["admit"]:
            shares = dict(
                zip((each.name for each in shape.containers), admit(machine, free, demand).shares, strict=True)
            )
            affinity = {name: ids_of(share.affinity) for name, share in shares.items() if share.affinity}
            memory = {name: ids_of(share.memory_zones) for name, share in shares.items() if share.memory_zones}
            assert (affinity, memory) == (case["kubelet"]["affinity"], case["kubelet"].get("memory", {})), case["id"]


def test_the_columns_give_the_verdict_of_the_whole_model_on_settled_nodes():
    """Every pod of some cases against the nodes of others."""
    draw, objects = random.Random(1), []
    extras = {name: "4Ti" for case in MIXED_CASES for each in case["containers"] for name in each.get("extra", ())}
    for number, case in enumerate(draw.sample(CPU_CASES, 20) + draw.sample(MIXED_CASES, 60)):
        name = f"n{number}"
        objects += [node(name, 4096, "64Ti", resources=extras), report_of(case) | {"metadata": {"name": name}}]
    for number, case in enumerate(draw.sample(CPU_CASES, 30) + draw.sample(MIXED_CASES, 70)):
        objects.append(pod_of(f"p{number}", case["containers"], case["guaranteed"]))
    session, verdicts = session_of(objects), Counter()
    for pod in session.snapshot.unplaced.values():
        fit = fit_for(session, pod)
        one_by_one = [fit.check(row) is None for row in range(len(session.table))]
        assert fit.sure().tolist() == one_by_one, pod.key
        verdicts.update(one_by_one)
    assert min(verdicts[True], verdicts[False]) > 1000
