"""The batch calculator and pressure relief, in the whole daemon on the embedded cluster."""

import json
import time

import anyio

from berthd.actors.batch.actor import _Calculator
from berthd.actors.messages import RELIEVED, WAITING
from berthd.cluster.port import Verb, request
from berthd.decide.batch.sync import ORIGIN_ANNOTATION
from berthd.model.formats.quantity import parse_amount
from berthd.model.formats.times import format_time
from berthd.model.node import NODES
from berthd.model.pod import PODS
from berthd.model.policy.load import parse_policy
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node, pod
from tests.support.usage import (
    BATCH_CPU,
    BATCH_MEMORY,
    MID_CPU,
    batch_pod,
    executor,
    mid_pod,
    node_metric,
    zones_report,
)

ON = "[batch]\nenable = true\n"
OLD_FIGURES = {BATCH_CPU: "777", BATCH_MEMORY: "1Gi"}


async def push(daemon, report):
    async with daemon.http.post("/v1/metrics", json=report) as reply:
        assert reply.status == 200, await reply.text()


def offer(daemon, name="n"):
    quantity = daemon.objects("nodes")[name]["status"]["allocatable"].get(BATCH_CPU)
    return None if quantity is None else parse_amount(BATCH_CPU, quantity)


def status(daemon, part="batch"):
    return daemon.hub.status(part)


def notes(daemon, reason):
    return [each["note"] for each in daemon.objects("events.events.k8s.io").values() if each["reason"] == reason]


async def calculated(daemon, cpu_milli):
    """Wait until the calculator has come to this total, and whatever it wrote is in the cluster."""
    await until(lambda: status(daemon).details["cpuMilli"] == cpu_milli)
    await anyio.sleep(0.1)


async def test_the_status_has_its_batch_part_before_the_first_pass_ends(monkeypatch):
    def endless(self, rows):
        while True:
            yield

    monkeypatch.setattr(_Calculator, "due_rows", lambda self: [0])
    monkeypatch.setattr(_Calculator, "review", endless)
    async with embedded_daemon(ON) as daemon:
        await until(lambda: "batch" in daemon.hub.statuses())
        assert (status(daemon).details["enabled"], status(daemon).details["offering"]) == (True, 0)


async def test_figures_follow_reports_pods_and_the_clock():
    async with embedded_daemon(ON + "degrade_time_minutes = 1") as daemon:
        await daemon.put(node("n", 100), batch_pod("job"))
        await push(daemon, node_metric("n", system=(10, 0), at=time.time() - 56))
        await until(lambda: offer(daemon) == 1000 and notes(daemon, "BatchWithdrawn"))
        assert daemon.bound() == {"default/job": "n"}
        assert status(daemon).problems[0].startswith("node n offers no batch capacity: its usage report is 1m")

        await push(daemon, node_metric("n", system=(10, 0)))
        await until(lambda: offer(daemon) == 50000 and notes(daemon, "BatchOffered"))
        await daemon.put(pod("web", 20, on="n"))
        await until(lambda: offer(daemon) == 30000)
        assert not status(daemon).problems


async def test_noise_waits_for_the_timed_write():
    async with embedded_daemon(ON) as daemon:
        await daemon.put(node("n", 100), node_metric("n", system=(10, 0)))
        await until(lambda: offer(daemon) == 50000)
        await push(daemon, node_metric("n", system=(15, 0)))
        await calculated(daemon, 45000)
        assert offer(daemon) == 50000

        hasty = {"node.koordinator.sh/colocation-strategy": '{"updateTimeThresholdSeconds": 1}'}
        await daemon.hub.cluster.send(request(Verb.MERGE_PATCH, NODES, "n", {"metadata": {"annotations": hasty}}))
        await until(lambda: offer(daemon) == 45000)


async def test_the_newer_of_pushed_and_watched_wins():
    now = time.time()
    async with embedded_daemon(ON) as daemon:
        await daemon.put(node("n", 100), node_metric("n", system=(10, 0), at=now - 30))
        await push(daemon, node_metric("n", system=(50, 0), at=now - 40))
        await until(lambda: offer(daemon) == 50000)
        await push(daemon, node_metric("n", system=(20, 0), at=now - 20))
        await until(lambda: offer(daemon) == 40000)
        await daemon.put(node_metric("n", system=(30, 0), at=now - 10))
        await until(lambda: offer(daemon) == 30000)


async def test_figures_that_a_kubelet_resets_come_back():
    async with embedded_daemon(ON) as daemon:
        await daemon.put(node("n", 100), node_metric("n", system=(10, 0)))
        await until(lambda: offer(daemon) == 50000)
        reset = {"status": {"capacity": {BATCH_CPU: "0"}, "allocatable": {BATCH_CPU: "0"}}}
        assert (await daemon.hub.cluster.send(request(Verb.MERGE_PATCH, NODES, "n", reset, "status"))).ok
        await until(lambda: offer(daemon) == 50000)


async def test_a_new_daemon_waits_one_interval_for_a_silent_node_and_places_nothing_there():
    policy = ON + '[[batch.pools]]\nselector = { pool = "quick" }\nmetric_report_interval_seconds = 1'
    async with embedded_daemon(policy) as daemon:
        quick = node("quick", resources=OLD_FIGURES, labels={"pool": "quick"})
        others = [node(name, resources=OLD_FIGURES) for name in ("silent", "stale")]
        await daemon.put(quick, *others, batch_pod("job", 100, "1Mi"))
        await push(daemon, node_metric("stale", at=time.time() - 1000))
        await until(lambda: offer(daemon, "quick") is None and offer(daemon, "stale") is None)
        assert (offer(daemon, "silent"), daemon.bound()) == (777, {})
        causes = {each["node"]: each["cause"].value for each in status(daemon).details["degradedNodes"]}
        assert causes == {"quick": "no-report", "silent": "no-report", "stale": "stale"}


async def test_switching_batch_off_removes_berthds_figures_and_nobody_elses():
    async with embedded_daemon(ON) as daemon:
        report = zones_report("n", (4, "16Gi"), (4, "16Gi"))
        await daemon.put(node("n"), node_metric("n"), report)

        def zones():
            return daemon.objects("noderesourcetopologies.topology.node.k8s.io")["n"]["zones"]

        await until(lambda: offer(daemon) and len(zones()[0]["resources"]) == 4)
        daemon.set_policy(parse_policy(""))
        await daemon.put(
            node("theirs", resources=OLD_FIGURES),
            batch_pod("job", 100, nodeSelector={"kubernetes.io/hostname": "theirs"}),
        )
        await until(lambda: offer(daemon) is None and zones() == report["zones"] and daemon.bound())
        assert not daemon.objects("nodes")["n"]["metadata"].get("annotations")
        assert offer(daemon, "theirs") == 777


async def test_a_node_that_leaves_the_pool_is_cleaned():
    async with embedded_daemon(ON + '[cluster]\nnode_selector = { pool = "a" }') as daemon:
        await daemon.put(node("n", labels={"pool": "a"}), node_metric("n"), node("theirs", resources=OLD_FIGURES))
        await until(lambda: offer(daemon))
        await daemon.hub.cluster.send(request(Verb.MERGE_PATCH, NODES, "n", {"metadata": {"labels": {"pool": "b"}}}))
        await until(lambda: offer(daemon) is None)
        assert offer(daemon, "theirs") == 777


async def test_relief_evicts_once_with_an_event():
    async with embedded_daemon(ON + '[relief]\nenable = true\nsustained_for = "30s"') as daemon:
        jobs = [batch_pod(name, on="n") for name in ("large", "small")]
        await daemon.put(node("n", 100), pod("web", on="n"), *jobs)
        start = time.time() - 100

        async def report(second, web):
            use = {"web": (web, 0), "large": (20, 0), "small": (5, 0)}
            await push(daemon, node_metric("n", use, system=(0, 0), total=(web + 25, 0), at=start + second))

        def pressed_for():
            return [each["forSeconds"] for each in status(daemon, "relief").details["pressedNodes"]]

        await report(0, web=70)
        await until(lambda: pressed_for() == [0])
        await report(29, web=70)
        await until(lambda: pressed_for() == [29] and offer(daemon) == 2000)
        assert len(daemon.bound()) == 3
        await report(30, web=70)
        await until(lambda: "default/large" not in daemon.bound() and notes(daemon, "PressureRelief"))
        await report(31, web=70)
        await until(lambda: not pressed_for())
        assert sorted(daemon.bound()) == ["default/small", "default/web"]
        assert ["cpu use is 95 of 100" in note for note in notes(daemon, "PressureRelief")] == [True]


async def metrics(daemon):
    async with daemon.http.get("/metrics") as reply:
        lines = (await reply.text()).splitlines()
    return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if line.startswith("berthd_")}


async def test_one_silent_agent_is_named_and_its_node_takes_no_batch_pod():
    async with embedded_daemon(ON) as daemon:
        await daemon.put(node("n", 100), node("other", 4))
        await push(daemon, node_metric("other"))
        await push(daemon, node_metric("n", at=time.time() - 179))
        await until(lambda: notes(daemon, "AgentSilent") and status(daemon).problems)
        await daemon.put(batch_pod("job", 8000))
        await until(lambda: daemon.hub.read(WAITING))
        assert offer(daemon) == 59000
        assert [problem[:64] for problem in status(daemon).problems] == [
            "node n takes no new batch pod: its agent has not reported for 3m"
        ]
        assert [name for name in await metrics(daemon) if "silent" in name] == ['berthd_batch_silent_node{node="n"}']

        await push(daemon, node_metric("n"))
        await until(lambda: daemon.bound() and notes(daemon, "AgentReporting") and not status(daemon).problems)


async def test_figures_that_keep_being_rewritten_are_reported():
    async with embedded_daemon(ON) as daemon:
        await daemon.put(node("n", 100), node_metric("n", system=(10, 0)))
        await until(lambda: offer(daemon) == 50000)
        await anyio.sleep(0.3)
        for figure in ("50001", "50002", "50003"):  # too near berthd's own to be written over
            assert not status(daemon).problems
            theirs = {"status": {"capacity": {BATCH_CPU: figure}, "allocatable": {BATCH_CPU: figure}}}
            await daemon.hub.cluster.send(request(Verb.MERGE_PATCH, NODES, "n", theirs, "status"))
            await anyio.sleep(0.4)
        await until(lambda: notes(daemon, "BatchFiguresRewritten") and status(daemon).problems)
        assert status(daemon).problems[0].startswith("node n: something else keeps rewriting its batch figures")


async def test_a_node_that_is_handed_back_keeps_koordinators_figures():
    async with embedded_daemon(ON) as daemon:
        await daemon.put(node("n", 100), node_metric("n"), batch_pod("job"))
        await until(daemon.bound)
        daemon.set_policy(parse_policy(""))
        await until(lambda: offer(daemon) == 1000)
        origin = {ORIGIN_ANNOTATION: json.dumps({"resources": {BATCH_CPU: "7000"}})}
        figures = {BATCH_CPU: "7000", BATCH_MEMORY: "8Gi"}
        theirs = {"metadata": {"annotations": origin}, "status": {"capacity": figures, "allocatable": figures}}
        await daemon.hub.cluster.send(request(Verb.MERGE_PATCH, NODES, "n", theirs, "status"))
        await until(lambda: daemon.objects("nodes")["n"]["metadata"]["annotations"] == origin)
        assert offer(daemon) == 7000


async def test_mid_figures_are_written_held_and_removed():
    async with embedded_daemon(ON + "mid_unallocated_percent = 50") as daemon:

        def mid_cpu():
            return daemon.objects("nodes")["n"]["status"]["allocatable"].get(MID_CPU)

        await daemon.put(node("n", 100), node_metric("n", system=(10, 0)), mid_pod("flink", 2000))
        await until(lambda: daemon.bound() and mid_cpu() == "45000")
        daemon.set_policy(parse_policy(ON))
        await until(lambda: mid_cpu() == "2000")
        await daemon.hub.cluster.send(request(Verb.DELETE, PODS, "default/flink"))
        await until(lambda: mid_cpu() is None)
        assert "berthd.io/mid-figures" not in daemon.objects("nodes")["n"]["metadata"]["annotations"]


async def test_starved_pods_are_evicted_and_counted_by_pool():
    policy = f"""{ON}[[batch.pools]]
    name = "web"
    selector = {{ pool = "web" }}
    [relief]
    enable = true
    sustained_for = "30s"
    suppress_cpu_percent = 65
    """
    async with embedded_daemon(policy) as daemon:
        job, waiting = executor("job", on="n"), executor("waiting", nodeSelector={"pool": "web"})
        job["status"]["startTime"] = format_time(time.time() - 600)
        await daemon.put(node("n", 32, labels={"pool": "web"}), pod("web", on="n"), job, waiting)
        use = {"web": (22, 0), "job": ("10m", 0)}
        await push(daemon, node_metric("n", use, at=time.time() - 30))
        await until(lambda: status(daemon, "relief").details["pressedNodes"] and daemon.hub.read(WAITING))
        await until(lambda: offer(daemon) == 4000)
        found = await metrics(daemon)
        states = ("offered", "requested", "used", "throttled", "pending")
        by_state = [found[f'berthd_batch_pool_cpu_millicores{{pool="web",state="{state}"}}'] for state in states]
        assert by_state == [0, 4000, 10, 4000, 4000]

        await push(daemon, node_metric("n", use))
        await until(lambda: "default/job" not in daemon.bound() and daemon.hub.read(RELIEVED))
        async with daemon.http.get("/v1/timeline") as reply:
            assert [(one["pod"], one["node"]) for one in (await reply.json())["relief"]] == [("default/job", "n")]
        found, labels = await metrics(daemon), '{cause="BatchStarved",pool="web"}'
        assert found[f"berthd_batch_pool_evictions_total{labels}"] == 1
        assert 600 <= found[f"berthd_batch_pool_lost_run_seconds_total{labels}"] < 900
        assert (
            "leaves batch pods 0 of the 4 cpu that they request (0%), and has for 30s"
            in notes(daemon, "BatchStarved")[0]
        )
