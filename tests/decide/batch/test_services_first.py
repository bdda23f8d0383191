"""Services never pay for batch work, and batch pods go only where they are limited and may stay."""

import pytest

from berthd.decide.batch import figures, itemize
from berthd.decide.batch.agent_limits import orders_for
from berthd.model.policy.load import parse_policy
from tests.support.objects import node, pod
from tests.support.planning import NOW, placed, plan_of, session_of
from tests.support.usage import (
    BATCH_CPU,
    BATCH_MEMORY,
    GI,
    MID_CPU,
    MID_MEMORY,
    batch_pod,
    executor,
    from_agent,
    mid_pod,
    node_metric,
    zones_report,
)

ON = "[batch]\nenable = true\n"
LOAD_AWARE = "[load_aware]\nenable = true\n"
RELIEF = "[relief]\nenable = true\n"
CLASS = "koordinator.sh/priority-class"


def host(name="n", **options):
    return node(name, 32, "128Gi", **options)


def report(use=None, name="n", age=10, **options):
    return node_metric(name, use, **{"system": (1, "2Gi"), "at": NOW - age, **options})


def offer(objects, policy=ON):
    entry = plan_of(objects, policy)["batch"]["n"]
    return entry["cpuMilli"], entry["memoryBytes"] and round(entry["memoryBytes"] / GI, 1)


def why_pending(objects, policy):
    plan = plan_of(objects, policy)
    return plan["pending"][0]["why"] if plan["pending"] else None


@pytest.mark.parametrize(
    ("busy", "expected"),
    [
        pytest.param(pod("db", 28, "100Gi", on="n", priority=5000), (0, 0), id="a service of priority 5000"),
        pytest.param(pod("db", 28, "100Gi", on="n", priority=3000), (0, 0), id="or 3000"),
        pytest.param(pod("db", None, None, on="n"), (0, 0), id="a service with no requests"),
        pytest.param(mid_pod("db", on="n"), (0, 0), id="a Mid pod"),
        pytest.param(batch_pod("db", on="n", priority=9000), (18200, 81.2), id="one that asks for batch resources"),
        pytest.param(pod("db", on="n", meta={"labels": {CLASS: "koord-batch"}}), (18200, 81.2), id="the class label"),
    ],
)
def test_only_pods_that_say_so_count_as_idle(busy, expected):
    assert offer([host(), busy, report({"db": (28, "100Gi")})]) == expected


def test_koordinators_configuration_brings_its_priority_bands(tmp_path):
    (tmp_path / "slo.json").write_text('{"enable": true}')
    policy = parse_policy('[batch]\ncolocation_config = "slo.json"', str(tmp_path / "berthd.toml"))
    objects = [host(), pod("db", 28, "100Gi", on="n", priority=5000), report({"db": (28, "100Gi")})]
    assert offer(objects, policy) == (18200, 81.2)


EXECUTORS = [executor(f"exec-{i}", on="n") for i in range(4)]
BUSY_EXECUTORS = {f"exec-{i}": (4, "8Gi") for i in range(4)}
LEAVING = {"deletionTimestamp": "2026-01-15T12:00:10Z"}


@pytest.mark.parametrize(
    ("others", "use", "total", "fits"),
    [
        pytest.param(EXECUTORS, BUSY_EXECUTORS, 19, True, id="running batch pods"),
        pytest.param([executor("big", 19000, on="n")], {}, 3, True, id="one that is not measured yet"),
        pytest.param([executor("x", on="n", meta=LEAVING)], {"x": (16, 0)}, 19, True, id="one that is leaving"),
        pytest.param([executor("x", on="n")], {"x": (1, 0)}, 20, True, id="ended ones that the mean still holds"),
        pytest.param([pod("other", on="n")], {"other": (16, 0)}, 19, False, id="but another service's use counts"),
    ],
)
def test_batch_use_keeps_no_service_off_a_node(others, use, total, fits):
    objects = [host(), pod("web-0", 4, on="n"), pod("web-1", 4), *others]
    plan = plan_of([*objects, report({"web-0": (2, "4Gi"), **use}, total=(total, "38Gi"))], ON + LOAD_AWARE)
    assert placed(plan) == ({"web-1": "n"} if fits else {})


def test_batch_use_does_count_against_a_batch_pod():
    objects = [host(), *EXECUTORS, executor("more", 5000), report(BUSY_EXECUTORS)]
    assert "measured cpu use is too high" in why_pending(
        objects, ON + "cpu_reclaim_threshold_percent = 90\n" + LOAD_AWARE
    )


def moved(service_cpus, owner_kinds):
    policy = f"""{ON}cpu_reclaim_threshold_percent = 85
    [[rescheduling.policies]]
    name = "cool"
    strategy = "hot-nodes"
    min_replicas = 1
    owner_kinds = {owner_kinds}
    """
    services = [pod(f"web-{i}", 4, on="n", owner="web") for i in range(len(service_cpus))]
    use = {f"web-{i}": (cpus, "4Gi") for i, cpus in enumerate(service_cpus)} | BUSY_EXECUTORS
    objects = [host(), host("idle"), *services, *EXECUTORS, report(use), report(name="idle")]
    return sorted(move["pod"].removeprefix("default/")[:-2] for move in plan_of(objects, policy)["moves"])


@pytest.mark.parametrize(
    ("service_cpus", "owner_kinds", "expected"),
    [
        pytest.param([5, 5], ["ReplicaSet", "Pod"], ["exec"], id="an executor will do"),
        pytest.param([2, 8], ["ReplicaSet", "Pod"], ["exec"], id="although a service is the closer fit"),
        pytest.param([5, 5], ["ReplicaSet"], [], id="executors may not move, and services do not for them"),
        pytest.param([13, 13], ["ReplicaSet"], ["web"], id="services that are too hot by themselves"),
    ],
)
def test_no_service_moves_while_a_batch_pod_would_do(service_cpus, owner_kinds, expected):
    assert moved(service_cpus, owner_kinds) == expected


STATIC_CPUS = '[[numa.pools]]\ncpu_policy = "static"\n'


def pinned_node(*cpus):
    machine = host()
    machine["status"]["allocatable"]["cpu"] = "28"
    pods = [pod(f"upf-{i}", count, "8Gi", on="n", guaranteed=True) for i, count in enumerate(cpus)]
    use = {f"upf-{i}": (1, "1Gi") for i in range(len(cpus))} | {"web": (2, "1Gi")}
    return [machine, *pods, pod("web", 4, on="n"), report(use)]


def zones(*available):
    topology = zones_report("n", *[(14, "64Gi")] * len(available))
    for zone, cpus in zip(topology["zones"], available, strict=True):
        zone["resources"][0]["available"] = str(cpus)
    return topology | {"topologyPolicies": ["SingleNUMANodeContainerLevel"]}


@pytest.mark.parametrize(
    ("objects", "policy", "cpu_milli", "cut"),
    [
        pytest.param(pinned_node(14, 14), STATIC_CPUS, 0, -11200, id="all that is not reserved is pinned"),
        pytest.param(pinned_node(20), STATIC_CPUS, 6000, -6200, id="the rest, less what shares it"),
        pytest.param(pinned_node(4), STATIC_CPUS, 12200, None, id="the formula is lower anyway"),
        pytest.param(pinned_node(20), "", 12200, None, id="a kubelet that pins nothing"),
        pytest.param(pinned_node("20500m"), STATIC_CPUS, 12200, None, id="a fraction is not pinned"),
        pytest.param([*pinned_node(20), zones(0, 8)], "", 6000, -6200, id="a report shows it"),
        pytest.param([*pinned_node(4, 16), zones(10, 14)], "", 6000, -5200, id="a pod that it does not show yet"),
    ],
)
def test_pinned_cpus_are_not_offered(objects, policy, cpu_milli, cut):
    session = session_of(objects, ON + policy)
    verdict = figures(session.states[0], session.policy, NOW)
    terms = {term.name: term.amount for term in itemize(verdict.terms[0])}
    assert (verdict.cpu_milli, sum(terms.values()), terms.get("pinned CPUs")) == (cpu_milli, cpu_milli, cut)


def test_zones_and_suppression_keep_off_pinned_cpus_too():
    session = session_of([*pinned_node(20), zones(0, 8)], ON + "[relief]\nsuppress_cpu_percent = 65")
    assert figures(session.states[0], session.policy, NOW).zones["node-0"].cpu_milli == 0
    assert orders_for(session.states[0], session.policy).suppress_max_milli == 6000


def theirs(**annotations):
    made = host(resources={BATCH_CPU: "8000", BATCH_MEMORY: "32Gi"})
    made["metadata"]["annotations"] = annotations
    return made


def slow_koordlet(age):
    return report(age=age) | {"spec": {"metricCollectPolicy": {"reportIntervalSeconds": 120}}}


SLOW = ON + "metric_report_interval_seconds = 120\n"
ORIGIN = {"node.koordinator.sh/originExtendedAllocatable": "{}"}


@pytest.mark.parametrize(
    ("objects", "policy", "why"),
    [
        pytest.param([host(), report(age=180)], ON, None, id="three minutes"),
        pytest.param([host(), report(age=181)], ON, "has not reported for 3m1s", id="a second more"),
        pytest.param([host(), report(age=360)], SLOW, None, id="three slow intervals"),
        pytest.param([host(), report(age=361)], SLOW, "over the limit of 6m", id="more than that"),
        pytest.param([theirs(), report(age=840)], "", "has not reported for 14m", id="another writer's figures"),
        pytest.param([theirs(), slow_koordlet(300)], "", None, id="whose koordlet is told to report slowly"),
        pytest.param([theirs(**ORIGIN)], "", "it has no usage report", id="left behind by Koordinator"),
        pytest.param([theirs()], "", None, id="set by hand"),
        pytest.param([host(), from_agent(report())], ON, None, id="an agent that enforces"),
        pytest.param([host(), from_agent(report(), False)], ON, "run it with --enforce", id="one that does not"),
        pytest.param([theirs(), from_agent(report(), False)], "", "run it with --enforce", id="whoever wrote figures"),
        pytest.param([host(), from_agent(report(), False)], ON + "allow_unlimited_pods = true", None, id="accepted"),
    ],
)
def test_a_batch_pod_goes_only_where_something_limits_it(objects, policy, why):
    found = why_pending([*objects, executor("job")], policy)
    assert found is None if why is None else why in found


GENEROUS = ON + "cpu_reclaim_threshold_percent = 100\nmemory_reclaim_threshold_percent = 100\n"


@pytest.mark.parametrize(
    ("web", "policy", "count", "why"),
    [
        pytest.param((1, "78Gi"), RELIEF, 3, "memory use would be too near the relief threshold", id="memory"),
        pytest.param((16, "1Gi"), RELIEF, 2, "cpu use would be too near the relief threshold", id="cpu"),
        pytest.param((14, "1Gi"), RELIEF + "suppress_cpu_percent = 65", 2, "would starve it", id="starvation"),
        pytest.param((16, "1Gi"), "", 3, "nsufficient", id="without relief the offer alone decides"),
        pytest.param(
            (1, "78Gi"),
            RELIEF + "[[relief.pools]]\nmemory_threshold_percent = 70\nmemory_target_percent = 60",
            0,
            "80Gi used or promised + 8Gi for this pod is over the limit of 87.04Gi",
            id="a pool's threshold",
        ),
    ],
)
def test_nothing_is_placed_that_relief_would_evict(web, policy, count, why):
    objects = [host(), pod("web", on="n"), report({"web": web}), *(executor(f"job-{i}") for i in range(7))]
    plan = plan_of(objects, GENEROUS + policy)
    assert len(plan["placements"]) == count
    assert why in plan["pending"][0]["why"]


def test_placement_sees_a_memory_spike_that_the_mean_hides():
    spike = from_agent(report({"web": (1, "10Gi")}), newest={"": 2, "web": 104})
    assert "memory use would be too near" in why_pending(
        [host(), pod("web", on="n"), executor("job"), spike], ON + RELIEF
    )


@pytest.mark.parametrize(
    ("suppression", "why"), [("", "cpu use would be too near"), ("suppress_cpu_percent = 65", "starve")]
)
def test_placement_sees_a_surge_in_cpu_that_the_mean_hides(suppression, why):
    surge = from_agent(report({"web": (1, "10Gi")}), newest={"web": 10}, service_cpus=26)
    assert why in why_pending([host(), pod("web", on="n"), executor("job"), surge], ON + RELIEF + suppression)


def quota(hard, namespace="default", **spec):
    metadata = {"name": "small", "namespace": namespace}
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": hard, **spec}}


FIVE_CPUS = {f"requests.{BATCH_CPU}": "5000"}


@pytest.mark.parametrize(
    ("limit", "count"),
    [
        pytest.param(quota(FIVE_CPUS), 2, id="running and new pods count together"),
        pytest.param(quota({f"requests.{BATCH_CPU}": "0"}), 0, id="zero"),
        pytest.param(quota({f"limits.{BATCH_MEMORY}": "2Gi"}), 1, id="limits"),
        pytest.param(quota({BATCH_CPU: "3k"}), 1, id="the bare name"),
        pytest.param(quota({"requests.cpu": "1"}), 4, id="a quota that names none of them"),
        pytest.param(quota(FIVE_CPUS, "other"), 4, id="another namespace"),
        pytest.param(quota(FIVE_CPUS, scopes=["NotTerminating"]), 2, id="in scope"),
        pytest.param(quota(FIVE_CPUS, scopes=["Terminating"]), 4, id="out of scope"),
    ],
)
def test_resource_quotas_hold_for_batch_resources(limit, count):
    pods = [batch_pod("old", on="n"), *(batch_pod(f"new-{i}", 2000) for i in range(4))]
    plan = plan_of([host(), report(), limit, *pods], ON)
    assert len(plan["placements"]) == count
    assert all("exceeded ResourceQuota default/small" in entry["why"] for entry in plan["pending"])


def with_huge_pages():
    made = node("n", 8, "64Gi", resources={"hugepages-1Gi": "30Gi", "hugepages-2Mi": "2Gi"})
    made["status"]["allocatable"]["memory"] = "31Gi"
    return made


@pytest.mark.parametrize(
    ("usage", "fits", "offered_gi"),
    [
        pytest.param(report(system=(1, "34Gi")), True, 7.6, id="a koordlet counts the pool"),
        pytest.param(from_agent(report(), huge_pages=32 * GI), True, 7.6, id="the agent leaves it out, and says so"),
        pytest.param(report(), True, 8.6, id="another sender leaves it out"),
        pytest.param(report(system=(1, "62Gi")), False, 0, id="the rest is full"),
    ],
)
def test_idle_huge_pages_are_charged_once(usage, fits, offered_gi):
    objects = [with_huge_pages(), pod("web"), usage]
    assert bool(placed(plan_of(objects, LOAD_AWARE))) == fits
    assert offer([with_huge_pages(), usage])[1] == offered_gi


def predicted(cpu, memory):
    return {"prodReclaimableMetric": {"resource": {"resources": {"cpu": str(cpu), "memory": memory}}}}


STATIC = 'mid_reclaim_mode = "static"\nmid_static_cpu_reserved_percent = 25\nmid_static_memory_reserved_percent = 50\n'


@pytest.mark.parametrize(
    ("keys", "status", "expected"),
    [
        pytest.param("", {}, None, id="nothing to go by"),
        pytest.param(STATIC, {}, (8000, 64), id="static"),
        pytest.param(STATIC + "mid_memory_threshold_percent = 25", {}, (8000, 32), id="capped"),
        pytest.param("mid_unallocated_percent = 50", {}, (5500, 31), id="half of what is not requested"),
        pytest.param("", predicted(6, "16Gi"), (6000, 16), id="the koordlet's prediction"),
        pytest.param("", predicted(30, "127Gi"), (21000, 94), id="but no more than is unused"),
        pytest.param("mid_unallocated_percent = 50", predicted(6, "16Gi"), (11500, 47), id="both"),
    ],
)
def test_mid_figures(keys, status, expected):
    objects = [
        host(),
        pod("web", 20, "64Gi", on="n"),
        mid_pod("flink", on="n"),
        report({"web": (10, "32Gi")}, **status),
    ]
    session = session_of(objects, ON + keys)
    mid = figures(session.states[0], session.policy, NOW).mid
    assert (mid and (mid[0].published, mid[1].published / GI)) == expected


@pytest.mark.parametrize(
    ("policy", "why"),
    [
        pytest.param(ON, "Mid figures are not berthd's", id="berthd has taken over, and offers no Mid"),
        pytest.param(ON + "mid_unallocated_percent = 50", "kubernetes.io/mid-", id="its own figure is lower"),
        pytest.param(ON + STATIC.replace("25", "50"), None, id="its own figure is enough"),
        pytest.param("", None, id="Koordinator still writes them"),
    ],
)
def test_mid_figures_that_nobody_renews_are_not_trusted(policy, why):
    machine = host(resources={MID_CPU: "16000", MID_MEMORY: "64Gi"})
    objects = [
        machine,
        pod("web", 30, "120Gi", on="n"),
        mid_pod("flink", 16000, "64Gi"),
        report({"web": (29, "115Gi")}),
    ]
    found = why_pending(objects, policy)
    assert found is None if why is None else why in found


@pytest.mark.parametrize(
    ("running", "victims"),
    [
        pytest.param(batch_pod("low", on="n"), ["default/low"], id="another batch pod"),
        pytest.param(pod("low", on="n"), None, id="but never a service"),
    ],
)
def test_a_batch_pod_preempts_only_batch_pods(running, victims):
    plan = plan_of([host(resources={"pods": "1"}), report(), running, batch_pod("urgent", priority=100)], ON)
    assert [entry["victims"] for entry in plan["preemptions"]] == ([victims] if victims else [])


def test_room_under_the_relief_threshold_can_be_made_by_preemption():
    objects = [host(), pod("web", on="n"), batch_pod("low", 1000, "40Gi", on="n"), report({"web": (1, "60Gi")})]
    plan = plan_of([*objects, batch_pod("urgent", 1000, "40Gi", priority=100)], GENEROUS + RELIEF)
    assert [entry["victims"] for entry in plan["preemptions"]] == [["default/low"]]
