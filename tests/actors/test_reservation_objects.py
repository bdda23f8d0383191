"""Koordinator's Reservation objects keep room for their owners, in plans and in the running daemon."""

import json

import pytest

from berthd.cluster.port import Verb, request
from berthd.model.batch.reservations import RESERVATION_ALLOCATED, RESERVATIONS
from berthd.model.pod import PODS
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node, pod
from tests.support.planning import placed, plan_of

CHECKOUT = {"labels": {"app": "checkout"}}


def reservation(name="surge", cpu=24, status=None, created="2026-01-15T11:00:00Z", **spec):
    owners = [{"labelSelector": {"matchLabels": CHECKOUT["labels"]}}]
    return {
        "apiVersion": "scheduling.koordinator.sh/v1alpha1",
        "kind": "Reservation",
        "metadata": {"name": name, "uid": f"uid-{name}", "creationTimestamp": created},
        "spec": {"owners": owners, "template": {"spec": {"schedulerName": "berthd"}}, **spec},
        "status": {"phase": "Available", "nodeName": "n", "allocatable": {"cpu": str(cpu)}, **(status or {})},
    }


def owner(name, cpu, **options):
    return pod(name, cpu, meta=CHECKOUT, **options)


def claiming(name, cpu, labels):
    annotations = {RESERVATION_ALLOCATED: '{"name": "surge", "uid": "uid-surge"}'}
    return pod(name, cpu, on="n", meta={**labels, "annotations": annotations})


STRANGER = pod("stranger", 16)
SHARED = {"allocateOnce": False}


@pytest.mark.parametrize(
    ("objects", "expected"),
    [
        pytest.param([reservation(), STRANGER], [], id="a stranger waits"),
        pytest.param([reservation(), pod("stranger", 8)], ["stranger"], id="unless the rest is enough"),
        pytest.param([reservation(), owner("a", 28)], ["a"], id="an owner may take more than is held"),
        pytest.param([reservation(allocatePolicy="Restricted"), owner("a", 28)], [], id="but not if restricted"),
        pytest.param([reservation(unschedulable=True), owner("a", 16)], [], id="closed"),
        pytest.param([reservation(), owner("a", 8), STRANGER], ["a", "stranger"], id="one use frees the rest"),
        pytest.param(
            [reservation(**SHARED), owner("a", 8), owner("b", 8), STRANGER], ["a", "b"], id="shared, it stays held"
        ),
        pytest.param([reservation(ttl="30m"), STRANGER], ["stranger"], id="its time to live has passed"),
        pytest.param([reservation(ttl="0s", created="2020-01-01T00:00:00Z"), STRANGER], [], id="0 is for ever"),
        pytest.param([reservation(expires="2026-01-15T11:59:00Z"), STRANGER], ["stranger"], id="expired"),
        pytest.param([reservation(status={"phase": "Succeeded"}), STRANGER], ["stranger"], id="used up"),
        pytest.param(
            [reservation(status={"allocated": {"cpu": "8"}}, **SHARED), STRANGER], ["stranger"], id="partly allocated"
        ),
        pytest.param([reservation(), claiming("a", 1, CHECKOUT), STRANGER], ["stranger"], id="used before a restart"),
        pytest.param([reservation(), claiming("liar", 1, {}), STRANGER], [], id="only an owner can use it up"),
        pytest.param([reservation(owners=[{"object": {"name": "stranger"}}]), STRANGER], ["stranger"], id="by name"),
        pytest.param(
            [reservation(owners=[{"controller": {"kind": "ReplicaSet", "name": "web"}}]), pod("a", 16, owner="web")],
            ["a"],
            id="by controller",
        ),
        pytest.param(
            [reservation(owners=[{"object": {"name": "stranger", "namespace": "shop"}}]), STRANGER],
            [],
            id="in another namespace",
        ),
    ],
)
def test_reserved_room_is_for_its_owners(objects, expected):
    assert sorted(placed(plan_of([node("n", 32), *objects]))) == expected


def held_cpu(daemon):
    return [hold.pod.shape.requests["cpu"] for hold in daemon.hub.snapshot.holds.values() if hold.pod.reserved_for]


async def test_a_reservation_for_one_pod_is_used_once():
    async with embedded_daemon("") as daemon:
        await daemon.put(node("n", 32), node("emptier", 15), reservation(ttl="0s"))
        await until(lambda: held_cpu(daemon) == [24000])
        await daemon.put(STRANGER, owner("a", 2))
        await until(lambda: daemon.bound() == {"default/a": "n", "default/stranger": "n"})
        annotation = daemon.objects("pods")["default/a"]["metadata"]["annotations"][RESERVATION_ALLOCATED]
        assert json.loads(annotation)["name"] == "surge"
        await until(lambda: daemon.objects(RESERVATIONS.id)["surge"]["status"]["phase"] == "Succeeded")


async def test_a_shared_reservation_follows_its_users_and_ends_with_its_object():
    async with embedded_daemon("") as daemon:
        await daemon.put(node("n", 32), reservation(ttl="0s", **SHARED))
        await until(lambda: held_cpu(daemon) == [24000])
        await daemon.put(owner("a", 8), owner("b", 8), STRANGER)
        await until(lambda: len(daemon.bound()) == 2 and held_cpu(daemon) == [8000])
        await daemon.hub.cluster.send(request(Verb.DELETE, PODS, "default/a"))
        await until(lambda: held_cpu(daemon) == [16000])
        assert list(daemon.bound()) == ["default/b"]
        await daemon.hub.cluster.send(request(Verb.DELETE, RESERVATIONS, "surge"))
        await until(lambda: "default/stranger" in daemon.bound() and not held_cpu(daemon))


def unplaced(name, cpu, **spec):
    made = reservation(name, ttl="0s", template={"spec": pod(name, cpu, **spec)["spec"]})
    del made["status"]
    return made


async def test_a_new_reservation_gets_a_node_or_says_why_not_and_an_old_one_expires():
    async with embedded_daemon("") as daemon:

        def statuses():
            found = {name: made.get("status", {}) for name, made in daemon.objects(RESERVATIONS.id).items()}
            return {name: (status.get("phase"), status.get("nodeName")) for name, status in found.items()}

        await daemon.put(node("n", 32), node("small", 8))
        await until(lambda: len(daemon.hub.snapshot.states) == 2)
        made = [unplaced("a", 24), unplaced("b", 24), unplaced("c", 1, nodeName="n"), reservation("old", ttl="1h")]
        await daemon.put(*made, unplaced("theirs", 1, schedulerName="koord-scheduler"))
        expected = {"a": ("Available", "n"), "c": ("Available", "n"), "old": ("Failed", "n")}
        await until(lambda: statuses() == expected | dict.fromkeys(("b", "theirs"), (None, None)))
        await until(lambda: daemon.hub.status("reservations").details == {"available": 2, "unplaced": ["b"]})
        assert "Reservation b has no node: 0/2 nodes are available" in daemon.hub.status("reservations").problems[0]
        await daemon.put(owner("checkout", 24))
        await until(lambda: daemon.bound() == {"default/checkout": "n"} and statuses()["a"][0] == "Succeeded")
