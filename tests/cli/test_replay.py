import gzip
import itertools
import json
import re
from itertools import islice
from xml.etree import ElementTree

import pytest

from berthd.model.formats.errors import BadInput
from tests.support.commands import berthd
from tests.support.objects import DATA, SHARED, node

RECORDING = (DATA / "replay" / "usage.csv").read_text()
"""One node, on which services and system together use 3, 5, 8 and 2 CPUs, five minutes apart."""
SIZE = ("--node-size", "10,32Gi")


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
