import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berthd.decide.batch import Degraded, describe_degraded, figures, itemize, with_figures
from berthd.decide.batch.calculator import zones_of
from berthd.decide.batch.sync import ORIGIN_ANNOTATION, OWNER_ANNOTATION, needs_sync, node_patch, topology_patch
from berthd.decide.batch.terms import UNIT_NANOS, Terms
from berthd.model.formats.times import parse_time
from berthd.model.pod import salvage_pod
from berthd.model.policy.load import parse_policy
from tests.support.objects import DATA, node, pod
from tests.support.planning import NOW, session_of
from tests.support.usage import BATCH_CPU, BATCH_MEMORY, batch_pod, node_metric, zones_report

CASES = [json.loads(line) for line in (DATA / "batch" / "cases.jsonl").read_text().splitlines()]
ON = "[batch]\nenable = true\n"


def judge(objects, policy=ON, now=NOW):
    session = session_of(objects, policy, now)
    return session.states[0], figures(session.states[0], session.policy, now)


def annotated(made, **annotations):
    made["metadata"]["annotations"] = {f"node.koordinator.sh/{k.replace('_', '-')}": v for k, v in annotations.items()}
    return made


def example(**changes):
    host = node("n", 32, "64Gi", **changes)
    host["status"]["allocatable"]["cpu"] = "31"
    report = node_metric("n", {"measured": (2, "1Gi")}, system=("1500m", "1Gi"), at=NOW)
    return [host, pod("measured", 8, on="n"), pod("new", 4, on="n"), report]


def merged(target, patch):
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    result = dict(target or {})
    for key, value in patch.items():
        result[key] = merged(result.get(key), value)
    return {key: value for key, value in result.items() if value is not None}


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_figures_equal_koordinators(case, tmp_path):
    (tmp_path / "colocation.json").write_text(json.dumps(case["strategy"]))
    policy = parse_policy('[batch]\ncolocation_config = "colocation.json"', str(tmp_path / "berthd.toml"))
    state, verdict = judge(case["objects"], policy, parse_time(case["now"]))

    def shown(each):
        return {"cpuMilli": each.cpu_milli, "memoryBytes": each.memory_bytes}

    zones = {name: shown(zone) for name, zone in verdict.zones.items()}
    assert {"degraded": verdict.degraded, **shown(verdict), "zones": zones} == case["expected"]
    assert needs_sync(state.node, verdict) == case["needSync"]
    for each in [] if verdict.degraded else [verdict, *verdict.zones.values()]:
        assert [sum(term.amount for term in itemize(terms)) for terms in each.terms] == list(shown(each).values())


def test_every_term_is_listed():
    _, verdict = judge(example())
    assert [(term.name, term.amount) for term in itemize(verdict.terms[0])] == [
        ("capacity", 32000),
        ("safety margin", -12800),
        ("system", -1500),
        ("measured services", -2000),
        ("unmeasured services", -4000),
        ("pods no longer here", 0),
    ]
    assert verdict.cpu_milli == 11700


nanos = st.integers(0, 10**22)


@given(
    st.builds(
        Terms,
        st.sampled_from(UNIT_NANOS),
        st.sampled_from(["usage", "request", "maxUsageRequest"]),
        nanos,
        st.integers(-50, 200),
        st.none() | st.integers(-50, 200),
        *[nanos | st.integers(0, 10**10)] * 5,
        st.floats(0.5, 5),
        nanos | st.just(0),
    )
)
def test_terms_always_add_up(terms):
    assert sum(term.amount for term in itemize(terms)) == terms.published >= 0


@pytest.mark.parametrize(
    ("report", "cause", "words"),
    [
        pytest.param(node_metric("n", at=NOW - 900), None, "", id="exactly at the limit"),
        pytest.param(node_metric("n", at=NOW + 3600), None, "", id="a clock that runs ahead"),
        pytest.param(node_metric("n", at=NOW - 901), Degraded.STALE, "15m1s old, over the limit of 15m", id="old"),
        pytest.param(node_metric("other", at=NOW), Degraded.NO_REPORT, "no usage report", id="none"),
        pytest.param(node_metric("n", updateTime=None), Degraded.NO_UPDATE_TIME, "updateTime", id="never filled in"),
        pytest.param(node_metric("n", at=NOW, nodeMetric=None), Degraded.NO_NODE_FIGURES, "nodeMetric", id="hollow"),
    ],
)
def test_degrading_names_the_input(report, cause, words):
    _, verdict = judge([node("n"), report, zones_report("n", (4, "16Gi"), (4, "16Gi"))])
    assert (verdict.cause, verdict.cpu_milli is None, not verdict.zones) == (cause, bool(cause), bool(cause))
    assert words in describe_degraded(verdict, NOW)


def test_a_pod_that_cannot_be_read_degrades_its_node():
    state, _ = judge(example())
    unreadable = salvage_pod(json.dumps(pod("odd", "much", on="n")).encode(), "cpu: not a quantity")
    assert figures(state.with_pod(unreadable), parse_policy(ON), NOW).cause is Degraded.UNREADABLE_POD


def test_a_service_is_charged_once_from_start_to_end():
    def cpu(*pods, **measured):
        return judge([node("n", 100), *pods, node_metric("n", measured, system=(0, 0), at=NOW)])[1].cpu_milli

    big = pod("big", 20, on="n")
    assert [cpu(), cpu(big), cpu(big, big=(5, 0)), cpu(big=(5, 0)), cpu()] == [60000, 40000, 55000, 55000, 60000]


def test_the_first_matching_pool_wins_and_the_node_has_the_last_word():
    policy = f"""{ON}cpu_reclaim_threshold_percent = 50
        [[batch.pools]]
        selector = {{ pool = "off" }}
        enable = false
        [[batch.pools]]
        name = "dense"
        selector = {{ pool = "dense" }}
        cpu_reclaim_threshold_percent = 80
        [[batch.pools]]
        batch_cpu_threshold_percent = 10"""

    def verdict(**labels):
        return judge([node("n", 100, labels=labels), node_metric("n", system=(0, 0), at=NOW)], policy)[1]

    labelled = verdict(pool="dense", **{"node.koordinator.sh/cpu-reclaim-ratio": "0.57"})
    assert [verdict(pool=name).cpu_milli for name in ("off", "dense", "other")] == [None, 80000, 10000]
    assert labelled.cpu_milli == 56000
    assert labelled.strategy.layers == ("pool dense", "label node.koordinator.sh/cpu-reclaim-ratio")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reservation", '{"reservedCPUs": "0-x"}'),
        ("reservation", '{"resources": {"cpu": "9", "memory": "lots"}}'),
        ("colocation_strategy", '{"cpuReclaimThresholdPercent": 90.5}'),
        ("colocation_strategy", '{"cpuReclaimThresholdPercnt": 90}'),
        ("colocation_strategy", "[" * 100_000),
        ("cpu_normalization_ratio", "1e999"),
        ("cpu_normalization_ratio", "nan"),
        ("thirdPartyAllocations", "[oops"),
    ],
)
def test_what_koordinator_ignores_gets_a_warning(name, value):
    host, *rest = example()
    _, verdict = judge([annotated(host, **{name: value}), *rest])
    assert verdict.cpu_milli == 11700
    assert [name.replace("_", "-") in warning for warning in verdict.warnings] == [True]


def test_a_node_goes_from_offering_to_degraded_to_clean():
    host, *rest = example()
    annotated(host, originExtendedAllocatable='{"resources":{"example.com/a":"1"}}')

    def written(before, policy=ON, now=NOW):
        state, verdict = judge([before, *rest], policy, now)
        after = merged(before, node_patch(state.node, verdict, {}))
        state, verdict = judge([after, *rest], policy, now)
        assert node_patch(state.node, verdict, {}) is None, "writing settles"
        return after

    offering = written(host)
    degraded = written(offering, now=NOW + 901)
    assert offering["status"]["capacity"][BATCH_CPU] == offering["status"]["allocatable"][BATCH_CPU] == "11700"
    assert OWNER_ANNOTATION in offering["metadata"]["annotations"]
    assert degraded["status"] == host["status"]
    origin = json.loads(degraded["metadata"]["annotations"][ORIGIN_ANNOTATION])
    assert origin == {"resources": {"example.com/a": "1", BATCH_CPU: "0", BATCH_MEMORY: "0"}}
    assert written(offering, policy="") == written(degraded, policy="") == host


def test_zone_figures_are_added_kept_inside_the_band_and_removed():
    report = zones_report("n", (16, "32Gi"), (16, "32Gi"))
    report["metadata"]["resourceVersion"] = "7"

    def patch(topology, *more, now=NOW):
        state, verdict = judge([*example(), topology, *more], now=now)
        return topology_patch(next(iter(state.reports.values())).raw, zones_of(state), verdict)

    assert patch(report)["metadata"] == {"resourceVersion": "7"}
    filled = merged(report, patch(report))
    resources = filled["zones"][0]["resources"]
    assert [each["name"] for each in resources] == ["cpu", BATCH_CPU, BATCH_MEMORY, "memory"]
    assert resources[1] == {"name": BATCH_CPU, "capacity": "5850", "allocatable": "5850", "available": "5850"}
    assert patch(filled, pod("small", "1", "10Mi", on="n")) is None
    moved = patch(filled, pod("large", "2", "10Mi", on="n"))["zones"][0]["resources"]
    assert (moved[1]["available"], moved[2]) == ("4850", resources[2])
    assert merged(filled, patch(filled, now=NOW + 901)) == report


def test_figures_of_others_are_left_alone_until_batch_is_configured():
    objects = [*example(resources={BATCH_CPU: "500", BATCH_MEMORY: "1Gi"}), batch_pod("b", on="n")]

    def allocatable(text, now=NOW):
        state, verdict = judge(objects, text, now)
        return with_figures(state.node, verdict, parse_policy(text).colocation).allocatable.get(BATCH_CPU)

    assert [allocatable(""), allocatable(ON), allocatable(ON, NOW + 901)] == [500, 11700, None]
