from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node, pod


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
        why = "0 of 1 nodes fit. 1 node: insufficient cpu (n: asks 2, 1 free: 3 of 4 requested)"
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
