"""`plan`, `explain` and `get` on files."""

import json

import pytest
import yaml

from berthd.model.formats.times import parse_time
from tests.support import showcase
from tests.support.commands import berthd
from tests.support.moves import budget, replica
from tests.support.objects import DATA, node, pod
from tests.support.topology import aligned, node_topology

NOW = "2026-01-15T12:00:00Z"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    showcase.write_files(tmp_path, parse_time(NOW))
    return tmp_path


def ask(*words, **options):
    return berthd(*words, "-f", "cluster.json", "--config", "berthd.toml", "--now", NOW, **options)


def saved(*objects, name="objects.yaml"):
    with open(name, "w") as file:
        yaml.safe_dump_all(objects, file)
    return name


def workload(kind, name, cpu, spec=None, **pod_spec):
    template = {"metadata": {"labels": {"app": name}}, "spec": pod("x", cpu, **pod_spec)["spec"]}
    return {
        "apiVersion": "batch/v1" if kind == "Job" else "apps/v1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template, **(spec or {})},
    }


def changes(ran):
    def short(fate):
        return f"{fate['outcome']} {fate['node']}".strip()

    return {each["pod"]: (short(each["before"]), short(each["after"])) for each in ran.json["differences"]["pods"]}


def test_plan_as_json_yaml_and_text():
    plan = ask("plan", "-o", "json").json
    assert {"pod": "telco/upf-0", "node": "telco-1", "cpusets": {"app": "2-5"}, "devices": {}} in plan["placements"]
    assert sorted(each["pod"] for each in plan["pending"]) == ["data/etl-1", "shop/odd-0", "telco/upf-2"]
    assert [(each["pod"], each["victims"]) for each in plan["preemptions"]] == [("search/index-0", ["lab/train-1"])]
    assert plan["moves"] == [{"pod": "shop/web-2", "from": "web-2", "to": "web-1"}]
    assert plan["batch"]["shared-2"] == {"degraded": True, "cpuMilli": None, "memoryBytes": None, "zones": {}}
    assert yaml.safe_load(ask("plan", "-o", "yaml").out) == plan
    text = ask("plan")
    assert text.out.startswith("Plan: 3 placed, 3 pending, 1 preemption, 1 move.")
    assert ["search/index-0", "team-1", "lab/train-1"] in text.rows
    assert ["shop/web-2", "web-2", "web-1", "1", "-"] in text.rows


def test_an_empty_plan_has_all_five_keys():
    ran = berthd("plan", saved({"apiVersion": "v1", "kind": "List", "items": []}), "-o", "json")
    assert ran.json == {"placements": [], "pending": [], "preemptions": [], "moves": [], "batch": {}}


def test_fits_agrees_with_kube_scheduler():
    cases = [json.loads(line) for line in (DATA / "fit/cases.jsonl").read_text().splitlines()][::20]
    for case in cases:
        key = "{namespace}/{name}".format(**case["pod"]["metadata"])
        ran = berthd("explain", "pod", key, "-f", DATA / "fit/cluster.json", "-f", saved(case["pod"]), "-o", "json")
        assert ran.json["fits"] == sorted(case["fits"]), key


@pytest.mark.parametrize(
    ("key", "state", "why", "fits"),
    [
        ("telco/upf-0", "placeable", "the next pass would put it on telco-1", ["telco-1"]),
        ("telco/upf-2", "pending", "free cpu in zone 0: 2, zone 1: 2", ["telco-1"]),
        ("data/etl-1", "pending", "batch", ["shared-1"]),
        ("search/index-0", "preempting", "evicting lab/train-1 makes room for it on team-1", []),
        ("shop/api-0", "bound", "it is Running on shared-1", ["shared-1", "shared-2"]),
    ],
)
def test_explain_pod(key, state, why, fits):
    answer = ask("explain", "pod", key, "-o", "json").json
    assert (answer["state"], answer["fits"]) == (state, fits)
    assert why in answer["why"]
    assert ask("explain", f"pod/{key}").out.startswith(f"{key} is {state}: {answer['why']}.\n")


def test_explain_gives_each_zones_room_and_whether_eviction_could_help():
    nodes = [node("full", 16), node_topology("full", "0-2,8"), node("small", 16)]
    small = node_topology("small", reservedCpus="0-5,8-13")
    source = saved(*nodes, small, aligned("p", 4, schedulerName="volcano"))
    answer = berthd("explain", "pod", "p", "-f", source, "-o", "json").json
    assert answer["why"] == "it waits for volcano, not for berthd"
    full, small = answer["refused"][0]["nodes"]
    assert (full["node"], full["curable"], small["node"], small["curable"]) == ("full", True, "small", False)
    assert full["numa"] == {
        "policy": "single-numa-node",
        "scope": "container",
        "container": "app",
        "asked": {"cpu": 4},
        "zones": [{"id": 0, "free": {"cpu": 3}}, {"id": 1, "free": {"cpu": 1}}],
        "unmodelledOptions": [],
    }
    assert "zone 1 has free: cpu 1" in berthd("explain", "pod", "p", "-f", source).out


def test_explain_shows_victims_spared_pods_and_why_a_pod_stays():
    text = ask("explain", "pod", "index-0", "-n", "search")
    assert ["lab/train-1", "team-1", "-1", "root.research"] in text.rows
    assert "lab/train-0" in text.out.partition("SPARED")[2]
    assert "pack: moves to web-1" in ask("explain", "pod", "shop/web-2").out
    assert "pack: stays" in ask("explain", "pod", "shop/web-0").out


def test_a_pod_that_is_gone_is_explained_from_saved_events():
    event = {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": "e"},
        "involvedObject": {"kind": "Pod", "namespace": "a", "name": "victim", "uid": "1"},
        "lastTimestamp": NOW,
        "reason": "Informational",
        "message": "Preempted by 2 from application app in root.a",
    }
    named = event | {"reason": "Preempted", "action": "Evicting", "message": "Evicted for pod a/ask on n1"}
    for events, by in (((event,), "by the pod with the uid 2"), ((event, named), "on n1 by a/ask")):
        said = berthd("explain", "pod", "a/victim", "-f", saved(*events)).out
        assert said.startswith(f"a/victim is gone: it was preempted {by}, from application app in root.a.")


def test_the_printed_terms_add_up_to_the_batch_figure():
    figures = ask("plan", "-o", "json").json["batch"]["shared-1"]
    lines = ask("explain", "node", "shared-1").out.partition("TERM")[2].splitlines()[1:]
    rows = [[cell.strip() for cell in line.split("   ") if cell.strip()] for line in lines[:7]]
    *terms, total = [(round(float(row[1]) * 1000), int(row[3])) for row in rows]
    assert tuple(map(sum, zip(*terms, strict=True))) == total == (figures["cpuMilli"], figures["memoryBytes"])
    assert total[0] == 32000 * 0.6 - 1000 - 4200
    assert "none: its usage report is 2h old" in ask("explain", "node", "shared-2").out


def test_get():
    assert ask("get", "nodes", "-l", "pool in (shared),!absent", "--no-headers").rows == [
        ["shared-1", "Ready", "1", "32", "75%", "16%", "64Gi", "50%", "14%", "14", "32.6Gi", "offered", "-"],
        ["shared-2", "Ready", "0", "32", "0%", "-", "64Gi", "0%", "-", "-", "-", "stale", "-"],
    ]
    assert [row[0] for row in ask("get", "pending", "-n", "telco").rows] == ["POD", "telco/upf-2"]
    assert ["root.search", "0", "4", "6", "0", "-", "-", "1", "below", "guarantee"] in ask("get", "queues").rows
    assert ask("get", "moves") == (0, "", "No move is on record.\n")


def test_get_queues_shows_a_limit_on_gpus_without_being_asked(folder):
    queues = "[{name: root, queues: [{name: default, resources: {max: {nvidia.com/gpu: 6}}}]}]"
    (folder / "queues.yaml").write_text(f"partitions: [{{name: default, queues: {queues}}}]")
    cluster = saved(node("n1", resources={"nvidia.com/gpu": "8"}), pod("p", on="n1", resources={"nvidia.com/gpu": "4"}))
    assert "nvidia.com/gpu 4/-/6" in berthd("get", "queues", "-f", cluster, "--config", "berthd.toml").out
    assert "nvidia.com/gpu 0/-/6" in berthd("get", "queues", "-f", saved(node("n1")), "--config", "berthd.toml").out


@pytest.mark.parametrize("words", ["plan", "get pending", "explain node spare-1", "explain pod shop/odd-0"])
@pytest.mark.parametrize("output", ["wide", "json", "yaml"])
def test_escape_codes_stay_text(words, output):
    printed = ask(*words.split(), "-o", output).out
    assert "onerror" in printed
    assert printed.replace("\n", "").isprintable()


@pytest.mark.parametrize("words", ["plan", "get pending", "explain node telco-1", "explain pod telco/upf-2"])
def test_a_terminal_gets_colour_and_lines_that_fit(words, monkeypatch):
    for name, value in {"COLUMNS": "80", "TERM": "xterm", "NO_COLOR": ""}.items():
        monkeypatch.setenv(name, value)
    assert "\x1b[" in ask(*words.split(), on_terminal=True).out
    assert "\x1b" not in ask(*words.split()).out
    monkeypatch.setenv("NO_COLOR", "1")
    printed = ask(*words.split(), on_terminal=True).out
    assert "\x1b" not in printed
    assert max(map(len, printed.splitlines())) <= 80


def test_a_narrow_terminal_loses_no_column(monkeypatch):
    for name, value in {"COLUMNS": "40", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    assert ask("get", "nodes", on_terminal=True).out == ask("get", "nodes").out


def test_draining_shows_where_pods_go_and_which_are_lost():
    agent = pod("agent", on="a", meta={"ownerReferences": [{"kind": "DaemonSet", "name": "d", "controller": True}]})
    pods = [pod(f"web-{i}", 3, on="a", owner="web", schedulerName="default-scheduler") for i in range(2)]
    source = saved(node("a"), node("b", 4), agent, pod("bare", on="a"), pod("other", on="b"), *pods)
    assert changes(berthd("plan", source, "--drain", "a", "-o", "json")) == {
        "default/bare": ("stays a", "absent"),
        "default/web-0": ("stays a", "placed b"),
        "default/web-1": ("stays a", "pending"),
    }
    text = berthd("plan", source, "--drain", "a").out
    assert text.startswith("3 pods would fare differently (1 gone, 1 pending, 1 placed).")
    assert "default/bare has no controller" in text


@pytest.mark.parametrize(("allowed", "moved"), [(0, []), (1, ["default/web-0", "default/web-1"])])
def test_draining_names_the_budget_that_blocks_it(allowed, moved):
    pods = [replica(f"web-{i}", "a", app="web") for i in range(2)]
    source = saved(node("a"), node("b"), *pods, budget("web", allowed))
    assert list(changes(berthd("plan", source, "--drain", "a", "-o", "json"))) == moved
    assert ("PodDisruptionBudget default/web" in berthd("plan", source, "--drain", "a").out) == (not moved)


def test_an_added_node_has_empty_zones_and_its_daemons():
    agent = pod("agent", 5, on="a", meta={"ownerReferences": [{"kind": "DaemonSet", "name": "d", "controller": True}]})
    source = saved(node("a", 16, unschedulable=True), node_topology("a", ""), agent, aligned("p", 8), aligned("q", 8))
    ran = berthd("plan", source, "--add-node", "a", "-o", "json")
    assert changes(ran) == {
        "default/agent-a-new-1": ("absent", "stays a-new-1"),
        "default/p": ("pending", "placed a-new-1"),
    }
    assert ran.json["placements"][0]["cpusets"] == {"app": "0-7"}


@pytest.mark.parametrize(
    ("kind", "spec", "count"),
    [
        ("Deployment", {"replicas": 3}, 3),
        ("StatefulSet", {}, 1),
        ("Job", {"parallelism": 4, "completions": 2}, 2),
        ("Job", {"parallelism": 4}, 4),
    ],
)
def test_a_workload_stands_for_its_pods(kind, spec, count):
    nodes, manifest = saved(node("a"), name="nodes.yaml"), saved(workload(kind, "w", 1, spec))
    expected = {f"default/w-new-{i + 1}": ("absent", "placed a") for i in range(count)}
    assert changes(berthd("plan", nodes, "--add", manifest, "-o", "json")) == expected
    assert [each["pod"] for each in berthd("plan", nodes, manifest, "-o", "json").json["placements"]] == list(expected)


def test_a_workload_that_has_its_pods_stands_for_no_more():
    applied = workload("Deployment", "one", 1) | {"status": {"replicas": 1}}
    source = saved(
        node("a"), applied, workload("Deployment", "two", 1), pod("x", on="a", meta={"labels": {"app": "two"}})
    )
    assert berthd("plan", source, "-o", "json").json["placements"] == []


def test_an_added_workload_preempts_with_its_class():
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 9}
    source = saved(node("a", 4), pod("low", 4, on="a"), urgent, name="nodes.yaml")
    manifest = saved(workload("Deployment", "w", 4, priorityClassName="urgent", schedulerName="default-scheduler"))
    assert changes(berthd("plan", source, "--add", manifest, "-o", "json")) == {
        "default/low": ("stays a", "preempted"),
        "default/w-new-1": ("absent", "preempts a"),
    }
    misspelt = saved(workload("Deployment", "w", 4, priorityClassName="urgnet"))
    assert (
        "there is no PriorityClass 'urgnet'; did you mean urgent?" in berthd("plan", source, "--add", misspelt).refusal
    )
    assert (
        "valid: 0 to 20000"
        in berthd("plan", source, "--add", saved(workload("Job", "j", 1, {"parallelism": 10**9}))).refusal
    )


def test_two_policies_show_only_what_differs(folder):
    assert ask("plan", "--compare", "berthd.toml").out == "The change would make no difference.\n"
    (folder / "new.toml").write_text(showcase.POLICY.replace("true", "true\ncpu_reclaim_threshold_percent = 75", 1))
    ran = ask("plan", "--compare", "new.toml", "-o", "json")
    assert changes(ran) == {"data/etl-1": ("pending", "placed shared-1")}
    (batch,) = ran.json["differences"]["batch"]
    assert (batch["node"], batch["before"]["cpuMilli"], batch["after"]["cpuMilli"]) == ("shared-1", 14000, 18800)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        *(({"kind": typed}, "did you mean the kind Pod?") for typed in ("pod", "Pods", "Pod.", " Pod ", "\uff30od")),
        ({"kind": "deployment", "apiVersion": "apps/v1"}, "did you mean the kind Deployment?"),
        ({"apiVersion": "apps/v1"}, "berthd reads only the Pod of v1"),
        *(({"kind": other}, "") for other in ("ConfigMap", "ServiceAccount", "CronJob", "PodTemplate", "PodMetrics")),
    ],
)
def test_a_mistyped_kind_is_not_skipped_in_silence(change, warning):
    ran = berthd("plan", saved(node("n1"), pod("p") | change), "-o", "json")
    assert ran.json["placements"] == []
    assert ran.err.strip().rpartition("; ")[2] == warning


def test_on_a_terminal_each_group_of_nodes_gets_a_line(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    source = saved(node("n1", 1), node("n2", unschedulable=True), pod("p", 2))
    headline, *causes = berthd("explain", "pod", "p", "-f", source, on_terminal=True).rows[:3]
    assert " ".join(headline) == "default/p is pending: 0/2 nodes are available."
    assert sorted(cause[3] for cause in causes) == ["cordoned", "insufficient"]


def test_explain_node_starts_with_the_offer_and_its_largest_deduction():
    assert "cpu 14 (largest deduction: safety margin, 12.8)" in ask("explain", "node", "shared-1").out.splitlines()[2]


def test_get_takes_names():
    assert [row[0] for row in ask("get", "nodes", "web-2", "team-1").rows] == ["NAME", "web-2", "team-1"]
    assert [row[0] for row in ask("get", "queue", "root.search").rows] == ["QUEUE", "root.search"]
    assert ask("get", "node", "teem-1").refusal.startswith("there is no node 'teem-1'; did you mean team-1")
