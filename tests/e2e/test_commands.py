"""`plan`, `explain` and `get` straight from a real API server, with no daemon and an account that may only read."""

import json

import pytest
import yaml

from tests.support.commands import berthd as run
from tests.support.objects import node, pod
from tests.support.topology import aligned, node_topology
from tests.support.waiting import eventually


@pytest.fixture
def reader(cluster):
    return cluster.account("reader", "berthd-read")


@pytest.fixture
def busy(cluster):
    cluster.create(
        node("n1", 16, labels={"pool": "telco"}),
        node_topology("n1", reservedCpus="0-1,8-9", podUids=[]),
        node("n2", 4),
        pod("old", 3, on="n2"),
        aligned("upf", 5),
        pod("huge", 64),
    )


def test_answers_equal_those_from_saved_objects_and_nothing_is_written(cluster, busy, proxy, reader, tmp_path):
    saved = tmp_path / "cluster.json"
    saved.write_text(cluster.kubectl("get", "nodes,pods,namespaces,nodetopologies", "-A", "-o", "json"))
    kubeconfig, answers = proxy.kubeconfig(reader), {}
    for question in ("plan", "plan --drain n2", "explain pod huge", "explain node n1", "get nodes", "get pending"):
        words = (*question.split(), "-o", "json")
        live = run(*words, "--kubeconfig", kubeconfig)
        assert (live.json, live.err) == (run(*words, "-f", saved).json, ""), question
        answers[question] = live.json
    assert answers["plan"]["placements"] == [
        {"pod": "default/upf", "node": "n1", "cpusets": {"app": "2-6"}, "devices": {}}
    ]
    assert [each["pod"] for each in answers["get pending"]["items"]] == ["default/huge"]
    assert "insufficient cpu" in answers["explain pod huge"]["why"]
    assert proxy.seen(r"^GET .*/pods")
    assert not proxy.seen(r"^(?!GET )")


def test_a_context_or_a_policy_names_the_cluster(cluster, busy, reader, tmp_path, monkeypatch):
    kubeconfig = cluster.kubeconfig(reader)
    context = yaml.safe_load(kubeconfig.read_text())["current-context"]
    (policy := tmp_path / "berthd.toml").write_text(f"[cluster]\nkubeconfig = {json.dumps(str(kubeconfig))}")
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
    for source in (("--context", context), ("--config", policy)):
        rows = run("get", "nodes", "-l", "pool=telco", "--no-headers", *source).rows
        assert [row[:2] for row in rows] == [["n1", "Ready"]]
    assert "'elsewhere'" in run("get", "nodes", "--context", "elsewhere").refusal
    assert "did you mean default/huge" in run("explain", "pod", "hug", "--context", context).refusal


def test_a_preempted_pod_is_explained_after_it_and_the_daemon_are_gone(cluster, berthd, kubelet, reader):
    cluster.create_priority_class("urgent", 1000)
    cluster.create(node("n1", 4), pod("victim", 4, on="n1"), pod("ask", 4, priorityClassName="urgent"))
    daemon = berthd()
    cluster.wait_bound("ask")
    eventually(lambda: cluster.events("victim", "Preempted"), "the victim's Event")
    daemon.stop()
    source = "--kubeconfig", cluster.kubeconfig(reader)
    said = run("explain", "pod", "victim", *source).out
    assert said.startswith("default/victim is gone: it was preempted on n1 by default/ask")
    assert ["Preempted", "pod/default/victim"] in [row[1:3] for row in run("get", "events", *source).rows]


def test_an_account_without_rights_is_told_what_was_refused(cluster):
    refusal = run("plan", "--kubeconfig", cluster.kubeconfig(cluster.account("nobody"))).refusal
    assert "cannot list" in refusal
    assert "nobody" in refusal
