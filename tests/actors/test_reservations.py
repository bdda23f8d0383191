"""Reservations, slots and the gangs' routes through the whole daemon, on the embedded cluster."""

import json

import pytest

from berthd.actors.messages import WAITING
from berthd.model.pod import RESERVED_CONDITION
from tests.support.embedded import embedded_daemon, until
from tests.support.gangs import REQUIRED, annotated, members
from tests.support.objects import node, pod
from tests.support.queues import pod_group, tenant

pytestmark = pytest.mark.anyio

AT_ONCE = '[queues]\nstarvation_after = "1ms"\n'


def condition(daemon, key):
    conditions = daemon.objects("pods")[key].get("status", {}).get("conditions", ())
    return next((found["status"] for found in conditions if found["type"] == RESERVED_CONDITION), None)


async def waits(daemon, uid):
    await until(lambda: uid in daemon.hub.read(WAITING))
    return str(daemon.hub.read(WAITING)[uid].refusal)


async def test_a_gang_does_not_starve_behind_small_pods_without_deadlines():
    async with embedded_daemon(AT_ONCE) as daemon:
        small = [tenant(f"s{n}", on="n") for n in range(4)]
        await daemon.put(node("n", 4), *small, pod_group("g", 2), *members("g", 2, 2))
        await until(lambda: condition(daemon, "default/g0") == "True")
        answer = await daemon.get("/v1/podgroups/default/g")
        assert (answer["group"]["state"], answer["reservation"]["nodes"]) == ("reserved", ["n"])
        for number in range(4):
            await daemon.put(tenant(f"new{number}", age=1))
            await waits(daemon, f"uid-new{number}")
            daemon.delete("pods", f"default/s{number}")
        await until(lambda: "default/g1" in daemon.bound() and condition(daemon, "default/g0") == "False")
        assert daemon.bound() == {"default/g0": "n", "default/g1": "n"}
        assert [group["state"] for group in (await daemon.get("/v1/podgroups"))["items"]] == ["running"]


async def test_a_reservation_that_does_not_come_true_lapses():
    async with embedded_daemon(f'{AT_ONCE}starvation_hold = "1s"') as daemon:
        await daemon.put(node("n", 4), tenant("stays", on="n"), pod_group("g", 2), *members("g", 2, 2))
        await until(lambda: daemon.hub.snapshot.lent)
        await daemon.put(tenant("small", age=1))
        assert "set aside" in await waits(daemon, "uid-small")
        await until(lambda: "default/small" in daemon.bound())


async def test_a_reservation_leaves_a_node_that_is_cordoned():
    async with embedded_daemon(AT_ONCE) as daemon:
        running = [tenant("x", cpu=2, on="a"), tenant("y", cpu=3, on="b")]
        await daemon.put(node("a", 4), node("b", 4), *running, tenant("large", cpu=4))
        assert (await until(lambda: daemon.hub.snapshot.lent)).nodes == ["a"]
        await daemon.put(node("a", 4, unschedulable=True))
        await until(lambda: (lent := daemon.hub.snapshot.lent) and lent.nodes == ["b"])


async def test_executors_take_the_slots_held_since_their_driver_started():
    tasks = [{"name": name, "minMember": count, "minResource": {"cpu": 1}} for name, count in (("d", 1), ("e", 3))]

    def in_task(name, **more):
        annotations = {"yunikorn.apache.org/task-group-name": name[0], **more}
        return pod(name, memory=None, meta={"labels": {"applicationId": "app"}, "annotations": annotations})

    async with embedded_daemon() as daemon:
        await daemon.put(node("n", 4), in_task("driver", **{"yunikorn.apache.org/task-groups": json.dumps(tasks)}))
        await until(daemon.bound)
        await daemon.put(tenant("other"))
        await waits(daemon, "uid-other")
        await daemon.put(in_task("e0"), in_task("e1"))
        await until(lambda: len(daemon.bound()) == 3)
        assert "default/other" not in daemon.bound()
        for name in ("driver", "e0", "e1"):
            daemon.delete("pods", f"default/{name}")
        await until(lambda: "default/other" in daemon.bound() and not daemon.hub.snapshot.reservations)


async def test_the_route_says_what_each_domain_lacks():
    async with embedded_daemon() as daemon:
        nodes = [node(name, 2, labels={"rack": name[0]}) for name in ("a1", "b1", "b2")]
        await daemon.put(*nodes, pod_group("g", 5), *annotated(members("g", 5), {REQUIRED: "rack"}))
        await waits(daemon, "uid-g0")
        answer = await daemon.get("/v1/podgroups/default/g")
        assert [tuple(domain.values()) for domain in answer["domains"]] == [
            ("rack=b", 4, "1 of cpu"),
            ("rack=a", 2, "3 of cpu"),
        ]
        assert (answer["topology"], answer["canNeverRun"], len(answer["members"])) == ("requires one rack", True, 5)
        assert "cpu" in answer["members"][0]["requests"] and "pods" not in answer["members"][0]["requests"]
        async with daemon.http.get("/v1/podgroups/default/nothing") as reply:
            assert reply.status == 404
