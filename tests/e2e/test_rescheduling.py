"""Moves on the real control plane, with real Deployments, budgets and schedulers."""

import threading
from collections import Counter
from contextlib import contextmanager

from tests.support.checks import overcommitted
from tests.support.extenders import shipped
from tests.support.moves import budget, policy
from tests.support.objects import node, pod
from tests.support.waiting import eventually, stays
from tests.support.workloads import workload

MOVEMENTS = "movements.berthd.io"
EVICTION = r"^POST .*/eviction"


def is_available(each):
    conditions = {condition["type"]: condition["status"] for condition in each["status"].get("conditions", ())}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in each["metadata"]


def available(cluster):
    return [each for each in cluster.list("pods") if is_available(each)]


def pods_per_node(cluster):
    return sorted(Counter(each["spec"]["nodeName"] for each in available(cluster)).values())


def phases(cluster):
    return Counter(each["status"]["phase"] for each in cluster.list(MOVEMENTS))


def deploy(cluster, apps, replicas, nodes, kind="Deployment", **spec):
    """Spread over nodes of 8 CPUs, with budgets that allow one disruption each."""
    cluster.create_all([node(f"n{i}") for i in range(nodes)])
    cluster.start_controllers("deployment", "replicaset", "statefulset", "disruption")
    for app in apps:
        cluster.create(workload(kind, app, replicas, pod("", 1, "4Gi", **spec)), budget(app, maxUnavailable=1))

    def ready():
        return all(each["status"].get("currentHealthy") == replicas for each in cluster.list("poddisruptionbudgets"))

    eventually(ready, "all replicas to be ready")


def run_of(daemon):
    return eventually(lambda: [run for run in daemon.get("/v1/moves")["runs"] if run["finishedAt"]], "a run")[0]


@contextmanager
def fewest_available(cluster):
    """By app, the fewest available pods after any one change that the API server made."""
    listing = cluster.call("GET", "/api/v1/pods")
    up = {each["metadata"]["uid"]: each["metadata"]["labels"]["app"] for each in listing["items"] if is_available(each)}
    fewest, seen_end = Counter(up.values()), threading.Event()

    def follow(events):
        for event in events:
            each = event["object"]
            if each["metadata"]["name"] == "end":
                return seen_end.set()
            uid, app = each["metadata"]["uid"], each["metadata"]["labels"]["app"]
            up.pop(uid, None)
            if event["type"] != "DELETED" and is_available(each):
                up[uid] = app
            fewest[app] = min(fewest[app], list(up.values()).count(app))
        return None

    with cluster.watch("pods", resourceVersion=listing["metadata"]["resourceVersion"]) as (events, _):
        threading.Thread(target=follow, args=(events,), daemon=True).start()
        yield fewest
        cluster.create(pod("end", schedulerName="nobody"))
        assert seen_end.wait(60)


def test_a_spread_cluster_is_packed_within_its_budgets(cluster, berthd, kubelet):
    daemon = berthd(policy(section="at_once = { per_workload = 8 }"))
    deploy(cluster, ["web", "api"], 8, nodes=8)
    assert pods_per_node(cluster) == [2] * 8
    (planned,) = daemon.get("/v1/plan")["rescheduling"]
    with fewest_available(cluster) as fewest:
        daemon.post("/v1/reschedule/pack", None)
        run = run_of(daemon)
    assert (run["state"], run["results"], run["plan"]) == ("done", {"Succeeded": 12}, planned)
    assert (pods_per_node(cluster), fewest, overcommitted(cluster)) == ([8, 8], {"web": 7, "api": 7}, [])
    header, row = (line.split() for line in cluster.kubectl("get", MOVEMENTS).splitlines()[:2])
    assert header == ["NAME", "POLICY", "NAMESPACE", "POD", "FROM", "TO", "PHASE", "AGE"]
    assert {"pod": f"{row[2]}/{row[3]}", "from": row[4], "to": row[5]} in [
        {key: move[key] for key in ("pod", "from", "to")} for move in planned["moves"]
    ]


def test_kill_9_at_each_point_of_a_move_loses_nothing(cluster, berthd, kubelet, proxy):
    daemon = berthd(policy(), kubeconfig=proxy.kubeconfig())
    deploy(cluster, ["web"], 4, nodes=4)
    with fewest_available(cluster) as fewest:
        refusal = proxy.refuse(EVICTION, 503)
        stall = proxy.refuse(r"^PATCH .*/movements/", 503)
        daemon.post("/v1/reschedule/pack", None)
        eventually(lambda: proxy.seen(EVICTION), "a recorded move whose pod is not evicted")
        daemon.kill()
        refusal.end(), stall.end()
        assert phases(cluster) == {"Evicting": 1}

        unbound = proxy.refuse(r"^POST .*/binding", 503)
        daemon.restart()
        eventually(lambda: phases(cluster) == {"Cancelled": 1, "Evicted": 1} and unbound_pods(cluster), "a replacement")
        daemon.kill()
        unbound.end()

        daemon.restart()
        eventually(lambda: phases(cluster) == {"Cancelled": 1, "Succeeded": 3}, "the rest of the plan")
    assert (pods_per_node(cluster), fewest, len(kubelet.terminated)) == ([4], {"web": 3}, 3)
    eventually(lambda: daemon.status()["holds"]["reservations"] == 0, "no held room")


def unbound_pods(cluster):
    return [each for each in cluster.list("pods") if "nodeName" not in each["spec"]]


def test_a_stateful_pod_keeps_its_room_while_the_old_one_stops_and_berthd_restarts(cluster, berthd, kubelet):
    daemon = berthd(policy())
    deploy(cluster, ["db"], 2, nodes=2, kind="StatefulSet")
    kubelet.hold_deletions()
    daemon.post("/v1/reschedule/pack", None)
    eventually(lambda: phases(cluster) == {"Evicted": 1}, "the eviction")
    daemon.restart()
    eventually(lambda: daemon.status()["holds"]["reservations"] == 1, "the room to be held again")
    kubelet.release_deletions()
    eventually(lambda: phases(cluster) == {"Succeeded": 1}, "the move to end")
    assert pods_per_node(cluster) == [2]


def test_kube_scheduler_is_steered_through_the_extender(cluster, berthd, kubelet):
    daemon = berthd(policy(section='extender_schedulers = ["berthd-kube"]'))
    cluster.start_scheduler(shipped("kube-scheduler-second.yaml", daemon.url))
    deploy(cluster, ["web"], 4, nodes=4, schedulerName="berthd-kube")
    assert len(pods_per_node(cluster)) > 1
    daemon.post("/v1/reschedule/pack", None)
    assert set(run_of(daemon)["results"]) == {"Succeeded"}
    assert pods_per_node(cluster) == [4]


def test_nothing_is_evicted_without_a_record_or_against_the_api_servers_budget(cluster, berthd, kubelet, proxy):
    daemon = berthd(policy(), kubeconfig=proxy.kubeconfig())
    deploy(cluster, ["web"], 2, nodes=2)
    definition = cluster.remove_crd(MOVEMENTS)
    try:
        daemon.post("/v1/reschedule/pack", None)
        assert "apply config/crds/movements.yaml" in run_of(daemon)["message"]
        assert any("cannot record Movement" in each for each in daemon.status()["problems"])
        assert proxy.seen(EVICTION) == []
    finally:
        cluster.install_crds(definition)

    spent = '{"message": "no", "details": {"causes": [{"reason": "DisruptionBudget"}]}}'
    refusal = proxy.refuse(EVICTION, 429, body=spent)
    daemon.post("/v1/reschedule/pack", None)
    eventually(lambda: len(proxy.seen(EVICTION)) >= 2, "a second try")
    stays(lambda: pods_per_node(cluster) == [1, 1], "both pods", 0.3)
    refusal.end()
    eventually(lambda: phases(cluster) == {"Succeeded": 1}, "the move, under the same name")
