import gzip
import itertools
import json
import random
import re
from itertools import islice
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berthd.model.batch.recording import Recording
from berthd.model.batch.samples import whole_samples
from berthd.model.formats.errors import BadInput
from tests.support.commands import berthd
from tests.support.objects import DATA, SHARED, node

RECORDING = (DATA / "replay" / "usage.csv").read_text()
"""One node, on which services and system together use 3, 5, 8 and 2 CPUs, five minutes apart."""
SIZE = ("--node-size", "10,32Gi")
LARGE = ("--node-size", "32,128Gi")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *flags, output="json"):
        (tmp_path / "usage.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        ran = berthd("replay", "usage.csv", "-o", output, *flags)
        if ran.code:
            raise BadInput(ran.refusal)
        return ran.json if output == "json" else ran.out

    return run


def cpu(row):
    return tuple(round(row["cpu"][key], 1) for key in ("offeredPercent", "exceededSamples", "peakPercent"))


def test_each_offer_is_held_against_the_next_sample(run):
    # At 60% the offers are 3, 1 and 0 CPUs; at 90% they are 6, 4 and 1. Then come 5, 8 and 2 CPUs of use.
    brief = run(RECORDING, *SIZE, "--thresholds", "90,60", "--run-time", "0")
    assert brief["samples"] == 3
    assert [cpu(row) for row in brief["thresholds"]] == [(13.3, 0, 90), (36.7, 2, 120)]
    assert (cpu(brief["policy"]), cpu(brief["servicesAlone"])) == ((13.3, 0, 90), (0, 0, 80))


def test_batch_pods_outlive_a_falling_offer(run):
    assert cpu(run(RECORDING, *SIZE, "--run-time", "10m")["policy"]) == (13.3, 1, 110)


def test_real_nodes_bring_their_pools(run, tmp_path):
    (tmp_path / "nodes.json").write_text(json.dumps([node("n1", 10, labels={"pool": "dense"})]))
    pool = '[[batch.pools]]\nselector = { pool = "dense" }\ncpu_reclaim_threshold_percent = 90'
    (tmp_path / "berthd.toml").write_text(pool)
    result = run(RECORDING, "--nodes", "nodes.json", "--config", "berthd.toml", "--run-time", "0")
    assert cpu(result["policy"]) == (36.7, 2, 120)
    assert [note.split()[:2] for note in result["madeUp"]] == [["batch", "pods"]]


def test_a_sample_after_a_long_gap_is_not_judged(run):
    assert run(RECORDING.replace("12:15", "13:15"), *SIZE)["samples"] == 2


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(gzip.compress(RECORDING.encode()), id="gzip"),
        pytest.param('"' + RECORDING.strip().replace(",", '","').replace("\n", '"\n"') + '"', id="every cell quoted"),
        pytest.param(RECORDING.replace("\n", "\r\n").encode("utf-16"), id="PowerShell"),
        pytest.param(re.sub("[^,\n]+", r'"\g<0>"', RECORDING), id="every cell quoted"),
        pytest.param(RECORDING.replace(",", ";").replace(".", ","), id="semicolons and decimal commas"),
        pytest.param("Usage export\n\n" + RECORDING.upper().replace("GI", "Gi") + ",,,,\n", id="a title and capitals"),
        pytest.param(RECORDING.replace("T", " ").replace("Z", "").replace("2.5", "2500m"), id="other spellings"),
    ],
)
def test_files_as_people_save_them(run, content):
    assert run(content, *SIZE) == run(RECORDING, *SIZE)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (RECORDING, (), "give --nodes or --node-size"),
        (RECORDING, ("--node-size", "10"), "'--node-size': '10' is not CPU and memory"),
        (RECORDING, (*SIZE, "--plot", "plot.gif"), "must end in .svg, .png or .pdf"),
        (RECORDING.replace("4.5", "-4.5"), SIZE, "usage.csv: line 4: cpu: '-4.5' is negative"),
        (RECORDING.replace("4.5", "-"), SIZE, "line 4: cpu: '-' has no number"),
        (RECORDING.replace("4.5", "4,5"), SIZE, "line 4: more cells than the header's 5"),
        (RECORDING.replace("4.5", '"4,500"'), SIZE, "line 4: '4,500' is ambiguous"),
        (RECORDING.replace("2026-01-15T12:05:00Z", "1/2/2026"), SIZE, "line 4: time"),
        (RECORDING.replace("12:05", "12:00"), SIZE, "line 4: a second row for 'shop/web'"),
        (gzip.compress(RECORDING.encode())[:-20], SIZE, "usage.csv: Compressed file ended"),
        (
            "job,day,step,cpu_pct,mem_pct\na,1,0,9,9\na,1,1,9,9\nTotal,2,1,18,18",
            (),
            "line 4: the last row, 'Total', is",
        ),
        ("", SIZE, "it is empty"),
        ("a,b\n1,2\n", SIZE, "no header line with the columns"),
        (RECORDING.replace("Gi", "000"), SIZE, "line 2: memory is in bytes, and no pod uses 1Mi: is a unit missing"),
        (RECORDING.replace("Gi", "m"), SIZE, "line 2: memory is in bytes, and no pod uses 1Mi"),
        (RECORDING.replace("Gi", "", 1), SIZE, "line 2: memory is in bytes, and other rows have a unit"),
        (RECORDING.replace("4.5", "4500"), SIZE, "'shop/web' uses 4500 CPU .* which has 10 CPU and 32Gi: is a unit"),
        (RECORDING, ("--node-size", "10,32"), "'32' is under 1Mi: is a unit missing"),
    ],
    ids=itertools.count(),
)
def test_bad_input_names_the_place(run, content, flags, message):
    with pytest.raises(BadInput, match=message):
        run(content, *flags)


def test_an_export_in_bytes_may_have_a_pod_that_is_just_starting(run):
    starting = "2026-01-15T12:00:00Z,n1,shop/new,0,4096\n"
    assert run(RECORDING.replace("Gi", "000000000") + starting, *SIZE)["samples"] == 3


def test_a_policy_that_counts_requests_needs_them(run, tmp_path):
    (tmp_path / "berthd.toml").write_text('[batch]\nenable = true\ncpu_calculate_policy = "maxUsageRequest"')
    flags = (*SIZE, "--config", "berthd.toml")
    with pytest.raises(BadInput, match="'shop/web' has no cpu_request"):
        run(RECORDING, *flags)
    with_requests = RECORDING.replace("memory", "memory,cpu_request,memory_request").replace("Gi", "Gi,4,1Gi")
    assert cpu(run(with_requests, *flags)["policy"])[0] == 8.3


@pytest.mark.parametrize(("name", "start"), [("p.svg", b"<?xml"), ("p.PNG", b"\x89PNG"), ("p.pdf", b"%PDF")])
def test_the_plot_has_the_format_of_its_name(run, tmp_path, name, start):
    run(RECORDING, *SIZE, "--plot", name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_the_public_trace_with_its_made_up_figures_named(run, tmp_path):
    trace = SHARED / "traces" / "usage" / "google-2011-jobs.csv.gz"
    if not trace.exists():
        pytest.skip(f"{trace} belongs to others and is not here")
    with gzip.open(trace, "rt") as lines:
        text = run("".join(islice(lines, 1 + 288 * 20)), "--plot", "plot.svg", output="text")
    words = " ".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert "2,870 samples on 10 nodes" in text and "2,870 samples on 10 nodes" in words
    assert all(flag in text and flag in words for flag in ("--pod-size", "--node-size", "--system-use", "--run-time"))


def case(name):
    return (DATA / "replay" / name).read_text()


def policy_flags(tmp_path, text):
    (tmp_path / "berthd.toml").write_text(f"[batch]\nenable = true\n{text}")
    return "--config", "berthd.toml"


def steady(cpus_by_pod, skipped=()):
    """A recording of one node, from each pod's CPU at every five minutes."""
    rows = [
        f"{1780315200 + 300 * step},n1,{pod},{cpu},1Gi"
        for pod, cpus in cpus_by_pod.items()
        for step, cpu in enumerate(cpus)
        if (pod, step) not in skipped
    ]
    return "\n".join(["time,node,pod,cpu,memory", *rows])


def test_an_offer_above_reliefs_threshold_is_reported_though_the_node_is_never_exceeded(run, tmp_path):
    flags = policy_flags(tmp_path, "memory_reclaim_threshold_percent = 90\n[relief]\nenable = true")
    result = run(case("flat.csv"), *LARGE, *flags)
    memory = result["policy"]["memory"]
    assert (memory["exceededPercent"], memory["aboveReliefPercent"], memory["overloadedPercent"]) == (0, 100, 100)
    assert result["recommended"][1]["setting"] == "memory_reclaim_threshold_percent = 85"


@pytest.mark.parametrize(
    ("cpus", "relief", "evictions"),
    [
        # 16.2 CPUs of batch meet 16 of services and system; relief's target is 25.6, so 6.6 go, in pods of 2.
        pytest.param([2, 2, 15, 15, 15], "", 4, id="one rise evicts once"),
        pytest.param([2, 2, 11, 11, 11], "", 0, id="a rise that stays under the threshold"),
        pytest.param([2, 2, 15, 2, 2], 'sustained_for = "10m"', 0, id="a rise too short to be sustained"),
        pytest.param([2, 2, 15, 15, 2], 'sustained_for = "10m"', 4, id="one that lasts"),
    ],
)
def test_the_evictions_to_expect(run, tmp_path, cpus, relief, evictions):
    flags = policy_flags(tmp_path, f"[relief]\nenable = true\n{relief}")
    assert run(steady({"web": cpus}), *LARGE, *flags)["policy"]["cpu"]["evictions"] == evictions


def test_rows_that_are_seconds_apart_are_one_sample(run):
    result = run(case("skew.csv"), *LARGE)
    assert (result["samples"], cpu(result["policy"])[0]) == (3, 6.9)


@given(st.lists(st.integers(0, 250), min_size=3, max_size=3), st.integers(0, 2**32))
@settings(max_examples=30)
def test_whenever_each_pod_is_scraped_its_rows_fall_into_the_same_samples(delays, seed):
    jitter, recording = random.Random(seed), Recording()
    for step in range(8):
        for pod, delay in enumerate(delays):
            recording.add("n", 300 * step + delay + jitter.uniform(0, 5), str(pod), (step, step))
    samples, left_out = whole_samples(recording, "n")
    assert (list(samples.values()), left_out) == ([dict.fromkeys("012", (step, step)) for step in range(8)], 0)


@pytest.mark.parametrize(
    ("content", "left_out"),
    [
        pytest.param(steady({"a": [8] * 6, "b": [8, 8, "NaN", 8, 8, 8]}), 1, id="NaN"),
        pytest.param(steady({"a": [8] * 6, "b": [8, "", "", 8, 8, 8]}), 2, id="empty cells"),
        pytest.param(steady({"a": [8] * 6, "b": [8] * 6}, {("b", 2)}), 1, id="a missing row"),
    ],
)
def test_a_gap_is_not_taken_for_an_idle_pod(run, content, left_out):
    result = run(content, *LARGE)
    assert (result["samplesWithGaps"], result["samples"], cpu(result["policy"])[0]) == (left_out, 5 - left_out, 6.9)
    assert "in which a pod was not measured" in run(content, *LARGE, output="text")


def test_a_pod_that_has_ended_is_no_gap(run):
    assert run(steady({"a": [8] * 6, "b": [8] * 2}), *LARGE)["samplesWithGaps"] == 0


def test_a_saved_answer_with_one_resource_says_nothing_of_the_other(run):
    result = run(case("range.json"), *LARGE)
    assert (result["samples"], cpu(result["servicesAlone"])[2], result["policy"]["memory"]) == (2, 33.6, None)
    assert "by the size of its values it is CPU in cores" in result["madeUp"][0]
    assert "Memory is not in the recording" in run(case("range.json"), *LARGE, "--plot", "plot.svg", output="text")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"matrix"', '"vector"', "save the answer of /api/v1/query_range"),
        ('"success"', '"error", "error": "query timed out"', "answered with an error: query timed out"),
        ('"node": "n1"', '"__name__": "container_cpu_usage_seconds_total"', "is a counter; query its rate"),
        ('"node": "n1"', '"job": "kubelet"', "has no node label"),
        ('"2.25"', '"-2.25"', "is negative"),
        ("1780315500", "1780315500000", "is not in Unix seconds"),
        ("]}]}}", "", "not an answer from Prometheus"),
    ],
)
def test_a_saved_answer_that_cannot_be_used_says_why(run, old, new, message):
    with pytest.raises(BadInput, match=message):
        run(case("range.json").replace(old, new), *LARGE)


def bursty(nodes=6, steps=200):
    noise = random.Random(1)
    rows = []
    for number, step in itertools.product(range(nodes), range(steps)):
        burst = 12 if number < nodes / 2 and (step + 5 * number) % 30 == 0 else 0
        cpus = 2 + number + burst + noise.random()
        rows.append(f"{300 * step},n{number},p{number},{cpus:.3f},{noise.randint(20, 30)}Gi")
    return "\n".join(["time,node,pod,cpu,memory", *rows])


@pytest.mark.parametrize("more", ["", "batch_cpu_threshold_percent = 40", "[relief]\nenable = true"])
def test_the_rows_for_a_risk_and_a_threshold_are_what_the_daemons_calculator_offers(run, tmp_path, more):
    risks = "cpu_overload_risk_percent = 1\nmemory_overload_risk_percent = 1"
    flags = policy_flags(tmp_path, f"{risks}\nmemory_reclaim_threshold_percent = 90\n{more}")
    result = run(bursty(), *LARGE, *flags)
    (row,) = (row for row in result["risks"] if row["riskPercent"] == 1)
    for resource in ("cpu", "memory"):
        assert row[resource]["offeredPercent"] == pytest.approx(result["policy"][resource]["offeredPercent"], abs=0.1)
        assert result["policy"][resource]["overloadedPercent"] <= 2
    flags = policy_flags(tmp_path, f"cpu_reclaim_threshold_percent = 70\nmemory_reclaim_threshold_percent = 70\n{more}")
    result = run(bursty(), *LARGE, *flags, "--thresholds", "70")
    assert result["thresholds"][0] | {"thresholdPercent": None} == result["policy"]


def test_the_recommended_lines_are_a_policy_that_gives_what_was_promised(run, tmp_path):
    flags = *LARGE, "--risk", "1", "--run-time", "2h"
    advice = run(bursty(), *flags, output="text").partition("[batch]")[2].partition("Made up")[0]
    promised = run(bursty(), *flags)["recommended"][0]
    assert promised["setting"] == "cpu_overload_risk_percent = 1" and "prediction_horizon_seconds = 7200" in advice
    given_back = run(bursty(), *LARGE, *policy_flags(tmp_path, advice))["policy"]["cpu"]
    assert given_back["offeredPercent"] == pytest.approx(promised["predicted"]["offeredPercent"], abs=0.5)
