"""The whole of Koordinator's ConfigMap, `[relief]`'s pools, and thresholds that contradict each other."""

import json

import pytest

from berthd.cli.main import main
from berthd.decide.batch.agent_limits import orders_for
from berthd.model.batch.push import BurstPod
from berthd.model.formats.errors import BadInput
from berthd.model.policy.load import parse_policy
from tests.support.objects import node, pod
from tests.support.planning import session_of
from tests.support.usage import batch_pod, mid_pod

WEB = {"name": "web", "nodeSelector": {"matchLabels": {"pool": "web"}}}
THRESHOLDS = {
    "clusterStrategy": {"enable": True, "cpuSuppressThresholdPercent": 55, "memoryEvictThresholdPercent": 72},
    "nodeStrategies": [
        WEB
        | {"cpuSuppressThresholdPercent": 75, "memoryEvictThresholdPercent": 80, "cpuSuppressMinPercent": 5}
        | {"cpuEvictBESatisfactionLowerPercent": 20, "cpuEvictBESatisfactionUpperPercent": 50},
        {"nodeSelector": {"matchLabels": {"pool": "telco"}}, "enable": False},
    ],
}


@pytest.fixture
def load(tmp_path):
    def load(policy="", colocation=None, **sections):
        sections["colocation"] = colocation or {"enable": True}
        data = {f"{name.replace('_', '-')}-config": json.dumps(value) for name, value in sections.items()}
        (tmp_path / "slo.json").write_text(json.dumps({"kind": "ConfigMap", "data": data}))
        return parse_policy(f'[batch]\ncolocation_config = "slo.json"\n{policy}', str(tmp_path / "berthd.toml"))

    return load


def summary(policy, pool):
    rules = policy.relief_pools.for_labels({"pool": pool})
    memory = rules.memory_threshold_percent, rules.memory_target_percent
    return rules.enable, rules.suppress_cpu_percent, memory, rules.evicts_starved_pods


@pytest.mark.parametrize(
    ("own", "pool", "expected"),
    [
        pytest.param("", "other", (True, 55, (72, 70), False), id="the cluster's strategy"),
        pytest.param("", "web", (True, 75, (80, 78), True), id="a pool's"),
        pytest.param("", "telco", (False, None, (85, 75), False), id="a pool that is off"),
        pytest.param("[relief]\nenable = false", "web", (False, 75, (80, 78), False), id="the policy's keys win"),
        pytest.param(
            "[relief]\nmemory_target_percent = 82", "other", (True, 55, (85, 82), False), id="a pair from one file"
        ),
        pytest.param(
            '[[relief.pools]]\nselector = { pool = "telco" }\nenable = true',
            "telco",
            (True, None, (85, 75), False),
            id="the policy's pool",
        ),
    ],
)
def test_thresholds_by_pool(load, own, pool, expected):
    policy = load(own, resource_threshold=THRESHOLDS)
    assert (summary(policy, pool), policy.warnings) == (expected, ())


def test_the_agent_is_told_its_pools_figures(load):
    objects = [node("n", 8, "100Gi", labels={"pool": "web"}), mid_pod("flink", 2000, "4Gi", on="n")]
    session = session_of(objects, load(resource_threshold=THRESHOLDS))
    orders = orders_for(session.states[0], session.policy)
    assert (orders.suppress_cpu_percent, orders.suppress_min_percent, orders.memory_spike_bytes) == (75, 5, 80 << 30)
    assert [(one.cpu_limit_milli, one.memory_limit_bytes) for one in orders.batch_pods] == [(2000, 4 << 30)]


def test_only_limited_services_on_shared_cpus_burst(load):
    def limited(name, **options):
        made = pod(name, on="n", **options)
        made["spec"]["containers"][0]["resources"]["limits"]["cpu"] = "2"
        return made

    own = {"annotations": {"koordinator.sh/cpuBurst": '{"policy": "cpuBurstOnly", "cpuBurstPercent": 50}'}}
    opted_out = {"annotations": {"koordinator.sh/cpuBurst": '{"policy": "none"}'}}
    pods = [limited("web"), limited("own", meta=own), limited("out", meta=opted_out), pod("unlimited", on="n")]
    pods += [pod("pinned", on="n", guaranteed=True), batch_pod("job", on="n")]
    session = session_of([node("n"), *pods], load(cpu_burst={"clusterStrategy": {"policy": "auto"}}))
    expected = (BurstPod("default/web", 1000, 300), BurstPod("default/own", 50, 100))
    assert orders_for(session.states[0], session.policy).burst_pods == expected


def cluster(**keys):
    return {"clusterStrategy": {"enable": True, **keys}}


@pytest.mark.parametrize(
    ("sections", "warning"),
    [
        ({"colocation": {"metricMemoryCollectPolicy": "usageWithPageCache"}}, "metricMemoryCollectPolicy is ignored"),
        ({"resource_qos": {"clusterStrategy": {"beClass": {}}}}, "resource-qos-config is ignored, with beClass"),
        ({"system": [1]}, "system-config is ignored"),
        ({"resource_threshold": cluster(cpuSuppressPolicy="cpuset")}, "cpuSuppressPolicy is ignored"),
        ({"resource_threshold": cluster(memoryEvictThreshold=70)}, "did you mean memoryEvictThresholdPercent"),
        ({"resource_threshold": cluster(cpuEvictBESatisfactionLowerPercent=20)}, "is ignored without"),
        ({"resource_threshold": {"enable": True}}, "settings go under clusterStrategy"),
        (
            {"resource_threshold": {"nodeStrategies": [WEB | {"cpuAllocatableEvictThresholdPercent": 120}]}},
            "nodeStrategies[0]: cpuAllocatableEvictThresholdPercent is ignored",
        ),
        ({"cpu_burst": {"clusterStrategy": {"cfsQuotaBurstPeriodSeconds": 60}}}, "cfsQuotaBurstPeriodSeconds is ig"),
    ],
)
def test_whatever_is_ignored_is_named(load, sections, warning):
    assert [warning in found for found in load(**sections).warnings] == [True]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        (cluster(memoryEvictLowerPercent=80), r"memoryEvictLowerPercent \(80\) must be below memoryEvictThreshold"),
        (cluster(cpuSuppressThresholdPercent=101), "must be at most 100"),
        ({"clusterStrategy": []}, "clusterStrategy must be an object"),
        ({"nodeStrategies": [{"enable": "yes"}]}, r"nodeStrategies\[0\]: enable must be"),
    ],
)
def test_bad_thresholds_are_refused(load, section, message):
    with pytest.raises(BadInput, match=f"resource-threshold-config: .*{message}"):
        load(resource_threshold=section)


BOTH = "[batch]\nenable = true\n{}\n[relief]\nenable = true\n{}"
WEB_POOL = 'selector = { pool = "web" }\n'


@pytest.mark.parametrize(
    ("batch", "relief", "contradiction"),
    [
        pytest.param("", "suppress_cpu_percent = 65", None, id="the defaults"),
        pytest.param("memory_reclaim_threshold_percent = 90", "", "memory_reclaim_threshold_percent (90)", id="memory"),
        pytest.param("cpu_reclaim_threshold_percent = 95", "", "cpu_reclaim_threshold_percent (95)", id="cpu"),
        pytest.param("cpu_reclaim_threshold_percent = 95", "suppress_cpu_percent = 65", None, id="throttled first"),
        pytest.param(
            f"[[batch.pools]]\n{WEB_POOL}memory_reclaim_threshold_percent = 90",
            f"[[relief.pools]]\n{WEB_POOL}memory_threshold_percent = 95",
            None,
            id="a pool raises both",
        ),
        pytest.param(
            f"[[batch.pools]]\n{WEB_POOL}memory_reclaim_threshold_percent = 80",
            '[[relief.pools]]\nselector = { zone = "a" }\nmemory_threshold_percent = 78',
            "on nodes with pool=web, zone=a",
            id="two pools overlap",
        ),
    ],
)
def test_contradictions(batch, relief, contradiction):
    found = parse_policy(BOTH.format(batch, relief)).contradictions
    assert [contradiction in sentence for sentence in found] == ([True] if contradiction else [])


def test_check_config_refuses_a_contradiction(tmp_path, capsys):
    (tmp_path / "berthd.toml").write_text(BOTH.format("memory_reclaim_threshold_percent = 90", ""))
    assert main(["check-config", str(tmp_path / "berthd.toml")]) == 1
    assert "relief would evict what batch capacity admits" in capsys.readouterr().err


def test_a_pools_target_must_be_below_its_threshold():
    with pytest.raises(BadInput, match=r"db: memory_target_percent \(75\) must be below"):
        parse_policy('[[relief.pools]]\nname = "db"\nmemory_threshold_percent = 70')
