"""The rescheduler in the whole daemon, on the embedded cluster."""

import json
import os
import signal
import time

import anyio
from anyio import to_thread

from berthd.actors.messages import RUNS
from berthd.explain.runs import why_not_moved
from berthd.model.policy.load import parse_policy
from tests.support.daemon import run_berthd
from tests.support.embedded import embedded_daemon, until
from tests.support.moves import another, budget, movement, policy, replica, replica_set
from tests.support.objects import node, pod
from tests.support.planning import plan_of
from tests.support.topology import aligned, node_topology
from tests.support.usage import node_metric

MOVEMENTS = "movements.berthd.io"
ANCHORED = [node("a"), node("b"), node("empty"), pod("anchor", 5, "20Gi", on="b")]


def web(count, on="a"):
    return [replica_set("web", count), *(replica(f"web-{i}", on, app="web") for i in range(count))]


def phases(daemon):
    return sorted(each["status"]["phase"] for each in daemon.objects(MOVEMENTS).values())


async def trigger(daemon, name="pack"):
    async with daemon.http.post(f"/v1/reschedule/{name}") as reply:
        assert reply.status == 202
        return (await reply.json())["afterRun"]


def run_after(daemon, number):
    return next((each for each in daemon.hub.read(RUNS) if each.number > number), None)


async def finished(daemon, after=0):
    return await until(lambda: (run := run_after(daemon, after)) and run.finished_at and run)


async def rescheduled(daemon, name="pack"):
    return await finished(daemon, await trigger(daemon, name))


async def test_the_daemon_does_what_plan_shows_and_steers_each_replacement():
    objects = [*ANCHORED, *web(3), budget("web", 1)]
    async with embedded_daemon(policy()) as daemon:
        await daemon.put(*objects)
        run = await rescheduled(daemon)
        assert (run.state, run.results) == ("done", {"Succeeded": 3})
        assert set(daemon.bound().values()) == {"b"}  # left alone, the scheduler would spread
        shown = await daemon.get("/v1/moves")
        assert shown["runs"][0]["plan"] == plan_of(objects, policy())["rescheduling"][0]
        assert {(each["pod"], each["landedOn"]) for each in shown["moves"]} == {
            (f"default/web-{i}", "b") for i in range(3)
        }
        await until(lambda: not daemon.hub.snapshot.holds)
        await until(lambda: [e["reason"] for e in daemon.objects("events.events.k8s.io").values()].count("Moved") == 3)
        assert (await rescheduled(daemon)).plan.moves == []
        await daemon.put(pod("new"))
        assert await until(lambda: daemon.bound().get("default/new")) == "empty"


async def test_a_dry_run_shows_the_plan_and_writes_nothing():
    async with embedded_daemon(policy('every = "100ms"'), dry_run=True) as daemon:
        await daemon.put(*ANCHORED, *web(2))
        before = daemon.objects("pods")
        await until(lambda: (run := run_after(daemon, 0)) and run.state == "dry run" and run.plan.moves)
        status = ""
        with anyio.fail_after(30):
            while "2 moves in 2 batches to empty 1 node" not in status:
                status = json.dumps((await daemon.get("/v1/status"))["rescheduling"])
        assert (daemon.objects("pods"), phases(daemon), daemon.hub.snapshot.holds) == (before, [], {})


async def test_the_rest_of_a_plan_waits_for_its_budget_and_then_resumes():
    slow = replica("slow", "c", 0.5)  # it has no ReplicaSet, so the test plays that
    objects = [*ANCHORED, node("c"), slow, *web(2), budget("web", 1)]
    async with embedded_daemon(policy(section="at_once = { total = 1 }")) as daemon:
        await daemon.put(*objects)
        await trigger(daemon)
        await until(lambda: phases(daemon) == ["Evicted"])
        await daemon.put(budget("web", 0), replica("slow-2", None, 0.5, app="slow"))
        waiting = await until(lambda: run_after(daemon, 0).waiting)
        assert waiting["default/web-0"].startswith("PodDisruptionBudget default/web allows no more disruptions")
        assert "its move waits" in why_not_moved(daemon.hub.read(RUNS), daemon.hub.snapshot.pod("default/web-0"))[0]
        assert phases(daemon) == ["Succeeded"]
        await daemon.put(budget("web", 1))
        assert (await finished(daemon)).results == {"Succeeded": 3}


async def test_a_replacement_that_comes_back_stops_the_plan_and_its_workload_is_left_alone():
    async with embedded_daemon(policy('allow = ["unsteered"]')) as daemon:
        await daemon.put(*ANCHORED, *(replica(name, "a", app="web", schedulerName="other") for name in "pq"))
        await trigger(daemon)
        await until(lambda: phases(daemon) == ["Evicted"])
        await daemon.put(replica("back", "a", app="web", schedulerName="other"))
        run = await finished(daemon)
        assert (run.state, run.message) == ("stopped", "1 of 1 moves failed or went astray")
        (recorded,) = (await daemon.get("/v1/moves"))["moves"]
        assert (recorded["phase"], recorded["message"]) == ("Misplaced", "back came back to a")
        assert daemon.hub.snapshot.holds == {}
        assert "back-off" in str((await rescheduled(daemon)).plan.stays)


async def test_a_move_with_no_replacement_fails_in_time_and_gives_its_room_back():
    async with embedded_daemon(policy(section='move_timeout = "1s"')) as daemon:
        await daemon.put(*ANCHORED, replica("p", "a"))
        assert (await rescheduled(daemon)).results == {"Failed": 1}
        assert daemon.hub.snapshot.holds == {}


async def test_held_room_goes_to_the_replacement_and_a_stale_goal_is_dropped():
    objects = [node(name) for name in "abc"] + [
        pod("anchor", 5, "1Gi", on="b"),
        replica("p", "a"),
        replica("q", "c", 2),
    ]
    async with embedded_daemon(policy("checkers = []", section="at_once = { total = 1 }")) as daemon:
        await daemon.put(*objects)
        await trigger(daemon)
        await until(lambda: phases(daemon) == ["Evicted"])
        await daemon.put(*(pod(f"rival{i}", nodeSelector={"kubernetes.io/hostname": "b"}) for i in range(3)))
        await until(lambda: sum("rival" in key for key in daemon.bound()) == 2)
        await daemon.put(replica("p-2", None, app="p"))
        run = await finished(daemon)
        assert (run.state, run.results, daemon.bound()["default/p-2"]) == ("done", {"Succeeded": 1}, "b")
        assert "insufficient cpu" in run.dropped["default/q"]
        assert daemon.bound()["default/q"] == "c"


async def test_a_reload_that_removes_the_policy_ends_its_plan():
    async with embedded_daemon(policy()) as daemon:
        await daemon.put(*ANCHORED, *(replica(name, "a", app="web") for name in "pq"))
        await trigger(daemon)
        await until(lambda: phases(daemon) == ["Evicted"])
        daemon.set_policy(parse_policy(""))
        await daemon.put(replica("r", None, app="web"))
        assert (await finished(daemon)).message == "its policy was changed or removed"
        assert daemon.bound()["default/q"] == "a"


async def test_one_plan_runs_at_a_time_and_a_signal_starts_one():
    async with embedded_daemon(policy('signal = "SIGUSR1"') + another(name="second")) as daemon:
        await daemon.put(*ANCHORED, replica("p", "a"))
        await until(lambda: callable(signal.getsignal(signal.SIGUSR1)))
        os.kill(os.getpid(), signal.SIGUSR1)
        await until(lambda: phases(daemon) == ["Evicted"])
        await trigger(daemon, "second")
        await daemon.put(node("unrelated"))
        assert (await daemon.get("/v1/moves"))["queued"] == ["second"]
        await daemon.put(replica("p-2", None, app="p"))
        await finished(daemon, after=1)
        assert [(run.policy, run.trigger) for run in daemon.hub.read(RUNS)] == [
            ("pack", "SIGUSR1"),
            ("second", "request"),
        ]


async def test_a_new_term_ends_or_resumes_what_it_finds_and_leaves_what_it_cannot_read():
    now = time.time()
    untouched = movement("p", "p", "Evicting", 5, now, "a", "b", policy="removed")
    evicted = movement("q", "q", "Evicting", 5, now, "a", "b", policy="removed")
    broken = movement("broken", "x") | {"status": {"phase": "Sideways"}}
    replacement = replica("q-2", None, app="q")
    replacement["metadata"]["creationTimestamp"] = evicted["metadata"]["creationTimestamp"]
    async with embedded_daemon() as daemon:
        daemon.hub.gate.close()
        await daemon.put(*ANCHORED, replica("p", "a"), replacement, untouched, evicted)
        daemon.hub.cluster.objects.put(MOVEMENTS, "broken", broken)
        daemon.hub.gate.open()
        await until(lambda: phases(daemon) == ["Cancelled", "Sideways", "Succeeded"])
        assert (daemon.bound()["default/p"], daemon.bound()["default/q-2"]) == ("a", "b")
        assert any(f"{MOVEMENTS} broken" in each for each in (await daemon.get("/v1/status"))["problems"])


async def test_a_node_is_cooled_only_after_several_high_reports():
    async with embedded_daemon(policy("reports = 3", "hot-nodes")) as daemon:
        await daemon.put(node("a"), node("b"), *web(2), node_metric("b"))
        for number in range(3):
            assert (await daemon.get("/v1/plan"))["moves"] == []
            assert (await rescheduled(daemon)).plan.moves == []
            await daemon.put(node_metric("a", {"web-0": (4, "1Gi"), "web-1": (2, "1Gi")}, at=time.time() - 9 + number))
        assert (await rescheduled(daemon)).results == {"Succeeded": 1}
        assert sorted(daemon.bound().values()) == ["a", "b"]
        assert (await rescheduled(daemon)).plan.moves == []


async def test_a_pending_aligned_pod_gets_the_zone_that_is_opened_for_it():
    sizes = {"x": ("a", 3), "y": ("a", 5), "u": ("b", 2), "v": ("b", 2)}
    pods = [aligned(name, cpu, on=on, owner=name, meta={"uid": name}) for name, (on, cpu) in sizes.items()]
    reports = [node_topology("a", "3-7,13-15", podUids=["x", "y"]), node_topology("b", "2-7,10-15", podUids=["u", "v"])]
    for fixed in pods[2:]:
        del fixed["metadata"]["ownerReferences"]
    async with embedded_daemon(policy(strategy="numa-defrag")) as daemon:
        await daemon.put(node("a", 16), node("b", 16), *reports, *pods, replica_set("x"), aligned("wide", 8))
        assert (await rescheduled(daemon)).results == {"Succeeded": 1}
        assert await until(lambda: daemon.bound().get("default/wide")) == "a"


async def test_the_command():
    async with embedded_daemon(policy()) as daemon:
        await daemon.put(*ANCHORED, *web(1))
        done = await to_thread.run_sync(run_berthd, "reschedule", "pack", "--wait", "--server", daemon.url)
        assert (done.returncode, done.stderr) == (0, "")
        lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
        assert {"pack: 1 move in 1 batch to empty 1 node", "1 default/web-0 a b", "Done: 1 succeeded."} <= set(lines)
        wrong = await to_thread.run_sync(run_berthd, "reschedule", "pakc", "--server", daemon.url)
        assert wrong.returncode == 2
        assert "no rescheduling policy is named 'pakc' (valid: pack)" in wrong.stderr
