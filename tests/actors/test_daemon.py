import json

from berthd.actors.messages import CACHE, Pushed
from berthd.decide.steps import Reserve
from berthd.model.batch.usage import NODE_METRICS
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node, pod
from tests.support.usage import node_metric


def scheduled_condition(daemon, key):
    conditions = daemon.objects("pods")[key].get("status", {}).get("conditions", [])
    return next((each for each in conditions if each["type"] == "PodScheduled"), None)


async def test_a_burst_fills_the_room_exactly_and_the_rest_follow_when_room_comes():
    async with embedded_daemon() as daemon:
        await daemon.put(*(node(f"n{i}", cpu=10) for i in range(30)), *(pod(f"p{i}") for i in range(600)))
        await until(lambda: len(daemon.bound()) >= 300 and not daemon.hub.snapshot.holds)
        assert (await daemon.get("/v1/plan"))["placements"] == []
        assert len(daemon.bound()) == 300
        await daemon.put(node("late", cpu=7))
        daemon.delete("pods", next(iter(daemon.bound())))
        await until(lambda: len(daemon.bound()) == 307)


async def test_a_waiting_pod_is_told_why_in_numbers():
    async with embedded_daemon() as daemon:
        await daemon.put(node("n", cpu=4), pod("old", cpu=3, on="n"), pod("new", cpu=2))
        condition = await until(lambda: scheduled_condition(daemon, "default/new"))
        why = "0/1 nodes are available. 1 node: insufficient cpu (n: asks 2, 1 free: 3 of 4 requested)"
        assert (condition["reason"], condition["message"]) == ("Unschedulable", why)
        events = await until(lambda: list(daemon.objects("events.events.k8s.io").values()))
        assert [(each["reason"], each["note"]) for each in events] == [("FailedScheduling", why)]


async def test_a_dry_run_plans_and_writes_nothing():
    async with embedded_daemon(dry_run=True) as daemon:
        objects = [node("n", cpu=2), pod("a", cpu=2), pod("b", cpu=2)]
        await daemon.put(*objects)
        await until(lambda: daemon.hub.snapshot.holds)
        plan = await daemon.get("/v1/plan")
        assert [each["pod"] for each in plan["placements"] + plan["pending"]] == ["default/a", "default/b"]
    assert list(daemon.objects("pods").values()) == objects[1:]
    assert daemon.objects("events.events.k8s.io") == {}


async def test_an_unreadable_pod_closes_its_node_and_no_other():
    async with embedded_daemon() as daemon:
        await daemon.put(node("a", cpu=64), node("b", cpu=1))
        daemon.hub.cluster.objects.put("pods", "default/odd", pod("odd", "many", on="a"))
        await daemon.put(pod("small"), pod("large", 2))
        condition = await until(lambda: scheduled_condition(daemon, "default/large"))
        assert "runs a pod that berthd cannot read (a: default/odd: cpu: 'many' is not" in condition["message"]
        assert "cannot read pods default/odd" in (await daemon.get("/v1/status"))["problems"][0]
        daemon.delete("pods", "default/odd")
        await until(lambda: daemon.bound() == {"default/small": "b", "default/large": "a"})


async def test_a_body_with_one_bad_object_changes_nothing():
    async with embedded_daemon() as daemon:
        async with daemon.http.post("/v1/objects", json=[node("n"), pod("p", "1 core")]) as reply:
            assert (reply.status, "item 2: Pod default/p: cpu" in await reply.text()) == (400, True)
        assert daemon.objects("nodes") == {}


async def test_stopping_writes_what_was_granted():
    async with embedded_daemon() as daemon:
        await daemon.put(
            *(node(f"n{i}", cpu=100, memory="1Ti") for i in range(10)), *(pod(f"p{i}") for i in range(1000))
        )
        granted = await until(lambda: set(daemon.hub.snapshot.holds))
    assert granted <= set(daemon.bound())
    assert len(daemon.objects("events.events.k8s.io")) == len(daemon.bound())


async def test_a_new_term_forgets_the_old_one_s_holds():
    async with embedded_daemon() as daemon:
        hub = daemon.hub
        await daemon.put(node("n"), pod("p", schedulerName="another"))
        hold = Reserve("default/p", "default/p", "n", float("inf"))
        assert (await hub.submit([(hold,)]))[0].ok
        hub.gate.close()
        assert "not the leader" in (await hub.submit([(hold,)]))[0].refused
        hub.gate.open()
        await until(lambda: hub.leading)
        assert hub.snapshot.holds == {}


async def test_the_cache_does_not_wait_behind_a_planner():
    async with embedded_daemon() as daemon:
        await daemon.put(node("n"))
        async with daemon.hub.pacer._turn:
            report = json.dumps(node_metric("n", {})).encode()
            await daemon.hub.inbox(CACHE).send(Pushed(NODE_METRICS.id, report))
            await until(lambda: daemon.hub.snapshot.state("n").usage)
