"""Queues, preemption and gangs on the real control plane."""

from collections import Counter

import pytest

from tests.support.checks import overcommitted
from tests.support.objects import node, pod
from tests.support.queues import pod_group, queue, queues_yaml
from tests.support.waiting import eventually, stays
from tests.support.workloads import running_pods, workload

POLICY = '[queues]\nfile = "queues.yaml"'
TEAMS = {"queues.yaml": queues_yaml(queue("a", 2), queue("b", 7), delay="1ms")}


def of_team(team, name="", cpu=1, **more):
    return pod(name, cpu, meta={"labels": {"queue": f"root.{team}", "applicationId": f"app-{team}"}}, **more)


def is_eviction(call):
    return "/eviction" in call.line and b'"All"' not in call.body  # not a dry run


def evictions(proxy):
    return list(filter(is_eviction, proxy.seen("^POST ")))


def running_by_team(cluster):
    return Counter(name.partition("-")[0] for name in running_pods(cluster))


def test_the_victim_is_told_before_its_eviction_and_kubectl_shows_it(cluster, berthd, kubelet, proxy):
    cluster.create(node("n1", 3), of_team("a", "kept", 2, on="n1"), of_team("a", "victim", on="n1"))
    kubelet.hold_deletions()
    berthd(POLICY, files=TEAMS, kubeconfig=proxy.kubeconfig())
    cluster.create(of_team("b", "ask"))
    eventually(lambda: evictions(proxy))
    message = f"Preempted by {cluster.get('pods', 'ask')['metadata']['uid']} from application app-b in root.b"
    calls = [call for call in proxy.seen("^POST ") if is_eviction(call) or message.encode() in call.body]
    assert [call.line.partition("?")[0].rpartition("/")[2] for call in calls] == ["events", "eviction"]
    [line] = [each for each in cluster.kubectl("describe", "pod", "victim").splitlines() if message in each]
    assert line.split()[:2] == ["Normal", "Informational"]
    kubelet.release_deletions()
    assert cluster.wait_bound("ask") == "n1"


def test_a_starved_queue_reaches_its_guarantee_with_exactly_the_evictions_needed(cluster, berthd, kubelet, proxy):
    cluster.start_controllers("replicaset", "deployment")
    cluster.create([node(f"n{n}", 4) for n in range(3)], workload("Deployment", "a", 11, of_team("a")))
    berthd(POLICY, files=TEAMS, kubeconfig=proxy.kubeconfig())
    eventually(lambda: running_by_team(cluster) == {"a": 11})
    cluster.create(workload("Deployment", "b", 10, of_team("b")))
    eventually(lambda: running_by_team(cluster) == {"a": 5, "b": 7}, "the guarantee")
    stays(lambda: len(evictions(proxy)) == 6, "six evictions, since one CPU was free", seconds=2.5)
    assert (len(cluster.list("pods")), overcommitted(cluster)) == (21, [])


def test_a_real_budget_limits_the_victims_until_it_allows_more(cluster, berthd, kubelet, proxy):
    cluster.start_controllers("replicaset", "deployment", "disruption")
    spec = {"minAvailable": 4, "selector": {"matchLabels": {"app": "a"}}}
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "a"}, "spec": spec}
    cluster.create(node("n1", 6), budget, workload("Deployment", "a", 6, of_team("a")))
    berthd(POLICY, files=TEAMS, kubeconfig=proxy.kubeconfig())
    eventually(lambda: running_by_team(cluster) == {"a": 6})
    cluster.create(workload("Deployment", "b", 3, of_team("b")))
    eventually(lambda: running_by_team(cluster) == {"a": 4, "b": 2})
    stays(lambda: len(evictions(proxy)) == 2, "the budget", seconds=1.5)
    cluster.patch("poddisruptionbudgets", "a", {"spec": {"minAvailable": 1}})
    eventually(lambda: running_by_team(cluster) == {"a": 3, "b": 3})
    assert len(evictions(proxy)) == 3


def test_held_room_outlives_kill_9(cluster, berthd, kubelet, proxy):
    cluster.create_priority_class("high", 100)
    cluster.create(node("n1", 2), pod("x", on="n1"), pod("y", on="n1"))
    kubelet.hold_deletions()
    daemon = berthd("[election]\nenable = false", kubeconfig=proxy.kubeconfig())
    cluster.create(pod("ask", 2, priorityClassName="high"))
    eventually(lambda: all("deletionTimestamp" in cluster.get("pods", name)["metadata"] for name in "xy"))
    assert cluster.get("pods", "ask")["status"]["nominatedNodeName"] == "n1"
    daemon.kill()

    cluster.delete("pods", "x")
    cluster.create(pod("small"))
    daemon.restart()
    cluster.wait_pending("small", saying="insufficient cpu")
    kubelet.release_deletions()
    assert cluster.wait_bound("ask") == "n1"
    assert (cluster.node_of("small") or None, len(evictions(proxy))) == (None, 2)


def test_a_volcano_group_is_admitted_then_bound_whole_or_not_at_all(cluster, berthd, kubelet):
    kind = "podgroups.scheduling.volcano.sh"
    cluster.require_crd(kind)

    def phase(name):
        return cluster.get(kind, name).get("status", {}).get("phase")

    def member(name):
        return pod(name, 2, meta={"annotations": {"scheduling.k8s.io/group-name": "train"}})

    groups = [
        pod_group(name, 3, queue="b", minResources={"cpu": cpu}) for name, cpu in (("train", "6"), ("waits", "6"))
    ]
    cluster.create(node("n1", 3), node("n2", 3), groups)
    daemon = berthd(POLICY, files=TEAMS)
    eventually(lambda: (phase("train"), phase("waits")) == ("Inqueue", "Pending"))
    assert "less than 6 of cpu" in cluster.get(kind, "waits")["status"]["conditions"][0]["message"]

    cluster.create(member("m0"), member("m1"))
    cluster.wait_pending("m1", saying="too few members")
    cluster.create(member("m2"))
    cluster.wait_pending("m2", saying="2 of the 3 members")
    cluster.create(of_team("a", "other", 3))
    cluster.wait_bound("other")
    assert set(cluster.bound()) == {"default/other"}

    cluster.create(node("n3", 4))
    eventually(lambda: phase("train") == "Running" and cluster.get(kind, "train")["status"].get("running") == 3)
    assert (overcommitted(cluster), daemon.status()["gangs"]["broken"]) == ([], [])


@pytest.mark.parametrize(
    ("flavour", "kind", "meta", "phase"),
    [
        (
            "godel",
            "scheduling.godel.kubewharf.io",
            {"annotations": {"godel.bytedance.com/pod-group-name": "g"}},
            "Scheduled",
        ),
        ("coscheduling", "scheduling.x-k8s.io", {"labels": {"scheduling.x-k8s.io/pod-group": "g"}}, "Running"),
    ],
    ids=["godel", "coscheduling"],
)
def test_other_kinds_of_group_get_their_phase(cluster, berthd, kubelet, flavour, kind, meta, phase):
    cluster.require_crd(f"podgroups.{kind}")
    cluster.create(node("n1"), pod_group("g", 2, flavour), pod("m0", meta=meta))
    berthd()
    cluster.wait_pending("m0", saying="too few members")
    cluster.create(pod("m1", meta=meta))
    eventually(lambda: cluster.get(f"podgroups.{kind}", "g").get("status", {}).get("phase") == phase)
    assert len(cluster.bound()) == 2
