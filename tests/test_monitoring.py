"""The dashboard's queries and the alerts, in a real Prometheus."""

import json
import re
import subprocess
from urllib.request import Request, urlopen

import pytest
import yaml

from berthd.model.formats.times import parse_duration
from scripts.render_chart import CHART
from tests.support.daemon import BERTHD
from tests.support.objects import REPOSITORY, node
from tests.support.process import Process
from tests.support.prometheus import get, program, prometheus
from tests.support.queues import member, pod_group, tenant
from tests.support.waiting import eventually

ALERTS = REPOSITORY / "config/alerts.yaml"
RULES = {rule["alert"]: rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]}
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
GPU = "nvidia.com/gpu"


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Return a function that calls the API of a Prometheus which scrapes the demo, after its story and some more."""
    folder = tmp_path_factory.mktemp("monitoring")
    program("prometheus")
    demo = Process([BERTHD, "demo", "--keep-running"], folder / "demo.log")
    try:
        url = eventually(lambda: demo.check_running() or re.search(r"Open (\S+)/ ", demo.log), "the demo", 120)[1]

        def post(path, body):
            urlopen(Request(url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})).close()

        def gpus(count):
            return {"resources": {GPU: str(count)}, "nodeSelector": {"pool": "a100"}}

        post(
            "/v1/objects",
            [
                node("a100-1", labels={"pool": "a100"}, resources={GPU: "8"}),
                tenant("first", "default", on="a100-1", **gpus(5)),
                pod_group("second", 2),
                *(member(f"second-{i}", "second", queue="default", **gpus(4)) for i in range(2)),
            ],
        )
        job = {"job_name": "berthd", "static_configs": [{"targets": [url.removeprefix("http://")]}]}
        config = {"global": {"scrape_interval": "1s"}, "rule_files": [str(ALERTS)], "scrape_configs": [job]}
        with prometheus(folder, [], config=json.dumps(config)) as (server, ca_path):

            def call(path, **fields):
                reply = get(f"{server}/api/v1/{path}", ca_path, **fields).json()
                assert reply["status"] == "success", reply
                return reply["data"]

            scraped = f'count_over_time(berthd_queue_refused_pods{{resource="{GPU}"}}[1m]) > 1'
            eventually(lambda: demo.check_running() or call("query", query=scraped)["result"], "two scrapes", 120)
            yield call
    finally:
        demo.kill()


def values_of(ask, query, legend):
    """Return each series' value, by its name in the legend."""
    return {
        re.sub(r"\{\{(\w+)\}\}", lambda name, found=found: found["metric"].get(name[1], ""), legend).strip(): float(
            found["value"][1]
        )
        for found in ask("query", query=query)["result"]
    }


def test_the_dashboard_shows_what_happened_in_the_demo(ask):
    shown, empty = {}, []
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            query = target["expr"].replace("$queue", ".+").replace("$resource", "cpu")
            values = values_of(ask, query, target["legendFormat"])
            shown.setdefault(panel["title"], {}).update(values)
            empty += [] if values else [panel["title"]]
    assert empty == ["Batch run time lost to evictions in the last 10 minutes"], "the demo evicts no batch pod"
    amounts = shown["$resource: use, share, guarantee and maximum"]
    assert [amounts[f"root.search {name}"] for name in ("used", "guaranteed", "maximum")] == [8, 8, 12]
    assert shown["Evictions in the last 10 minutes"]["root.research: queue"] == 2
    assert shown["Why pods wait"][f"root.default: Unschedulable {GPU}"] == 2
    assert shown["Waiting gangs"]["root.default"] >= 1
    assert shown["Waiting time of gangs"]["root.default started, p90"] > 0
    assert [shown["Idle and stranded"][f"{GPU} {name}"] for name in ("idle", "stranded")] == [3, 3]
    assert 13.2 in shown["Batch CPU, in cores"].values()
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert {"root.search", GPU} & set(ask(f"label/{label}/values", **{"match[]": series}))


def test_the_alerts_load_and_only_the_stranded_gpus_meet_one_in_the_demo(ask):
    assert [rule["name"] for group in ask("rules")["groups"] for rule in group["rules"]] == list(RULES)
    met = {name for name, rule in RULES.items() if ask("query", query=rule["expr"])["result"]}
    assert met == {"BerthdDevicesStranded"}
    known = {*ask("metadata"), *ask("label/__name__/values")}
    texts = [rule["expr"] for rule in RULES.values()] + [json.dumps(DASHBOARD["panels"])]
    used = {name for text in texts for name in re.findall(r"berthd_\w+", text)}
    only_in_serve = {"berthd_leader_terms_total", "berthd_loop_lag_seconds_bucket"}
    assert {name for name in used if not {name, name.removesuffix("_total")} & known} <= only_in_serve


LEADER = {'berthd_leader{lease="l"}': "1"}
QUEUE = f'queue="root.a",resource="{GPU}"'
WAITING = {f'berthd_queue_refused_pods{{{QUEUE},reason="Unschedulable"}}': "1"}
POOL = 'pool="p",resource="cpu"'
SITUATIONS = {
    # For each alert: series, with a value in which all is well and one in which it is not. `+N` rises by N a minute.
    "BerthdDown": {'up{job="berthd"}': "1 0"},
    "BerthdNoLeader": {'berthd_leader{lease="l"}': "0", "berthd_dry_run": "1 0"},
    "BerthdTwoLeaders": LEADER | {'berthd_leader{lease="l",replica="2"}': "0 1"},
    "BerthdLeaderFlapping": {"berthd_leader_terms_total": "+0.1 +1"},
    "BerthdRestarting": {'process_start_time_seconds{job="berthd"}': "5 +60"},
    "BerthdNotReady": {"berthd_ready": "1 0"},
    "BerthdWatchStale": {'berthd_watch_age_seconds{kind="pods"}': "300 1000"},
    "BerthdOverloaded": {'berthd_inbox_depth{actor="a"}': "10 95", 'berthd_inbox_capacity{actor="a"}': "100"},
    "BerthdWritesFailing": {
        'berthd_binds_total{result="bound"}': "+10",
        'berthd_binds_total{result="failed"}': "+1 +5",
    },
    "BerthdEvictingMany": {
        'berthd_evictions_total{cause="Preempted",result="evicted"}': "+2 +3",
        "berthd_pods": "1000",
    },
    "BerthdKubeletRejections": {'berthd_kubelet_rejections_total{reason="r"}': "7 +1"},
    "BerthdOverloadRiskExceeded": {
        f"berthd_batch_overload_risk_observed_ratio{{{POOL}}}": "0.015 0.03",
        f"berthd_batch_overload_risk_asked_ratio{{{POOL}}}": "0.01",
    },
    "BerthdNodesDegraded": {"berthd_batch_degraded_nodes": "5 20", "berthd_nodes": "100"},
    "BerthdAgentSilent": {'berthd_batch_silent_node{node="n"}': "1", 'berthd_leader{lease="l"}': "0 1"},
    "BerthdBatchStarved": {
        'berthd_batch_pool_cpu_millicores{pool="p",state="throttled"}': "400 600",
        'berthd_batch_pool_cpu_millicores{pool="p",state="requested"}': "1000",
    },
    "BerthdBatchFiguresRewritten": {'berthd_batch_rewritten_node{node="n"}': "0 1"},
    "BerthdQueueBelowGuarantee": LEADER
    | WAITING
    | {f"berthd_queue_used{{{QUEUE}}}": "8 4", f"berthd_queue_guaranteed{{{QUEUE}}}": "8"},
    "BerthdDevicesStranded": WAITING
    | {
        f'berthd_devices_stranded{{resource="{GPU}"}}': "5 20",
        f'berthd_devices_allocatable{{resource="{GPU}"}}': "100",
    },
    "BerthdPolicyNotInForce": {"berthd_reload_failed": "0 1"},
    "BerthdRefusingRequests": {'berthd_http_refusals_total{code="401"}': "+1 +10"},
    "BerthdDroppingEvents": {"berthd_events_dropped_total": "3 +1"},
}


def rule_test(alert, fires):
    def history(value):
        return f"0+{float(value) * 4}x100" if value.startswith("+") else f"{value}+0x100"

    column = -1 if fires else 0
    series = [{"series": name, "values": history(values.split()[column])} for name, values in SITUATIONS[alert].items()]
    minutes = int(parse_duration(RULES[alert].get("for", "0"))) // 60 + 40
    expected = [{"labels": "{}", "value": 1}] if fires else []
    check = {"expr": 'count(ALERTS{alertstate="firing"})', "eval_time": f"{minutes}m", "exp_samples": expected}
    return {"interval": "4m", "input_series": series, "promql_expr_test": [check]}


def test_each_alert_fires_in_its_situation_and_not_when_all_is_well(tmp_path):
    assert SITUATIONS.keys() == RULES.keys()
    for alert, rule in RULES.items():
        (tmp_path / f"{alert}.rules").write_text(json.dumps({"groups": [{"name": "berthd", "rules": [rule]}]}))
        tests = [rule_test(alert, fires=False), rule_test(alert, fires=True)]
        document = {"rule_files": [f"{alert}.rules"], "evaluation_interval": "4m", "tests": tests}
        (tmp_path / alert).write_text(json.dumps(document))
    ran = subprocess.run([program("promtool"), "test", "rules", *RULES], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
