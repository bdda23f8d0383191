"""Shared nodes and taken-over names, in the whole daemon on the embedded cluster."""

import time

from berthd.decide.steps import Reserve
from berthd.model.formats.times import format_time
from tests.support import storage as s
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node, pod
from tests.support.usage import batch_pod


def foreign(name, cpu, on, **options):
    return pod(name, cpu, on=on, schedulerName="default-scheduler", **options)


def notes(daemon, reason):
    events = daemon.objects("events.events.k8s.io").values()
    return {each["regarding"]["name"]: each["note"] for each in events if each["reason"] == reason}


def status(daemon, part):
    return daemon.hub.status(part)


async def test_shared_and_overfilled_nodes_are_named_and_nobody_is_evicted():
    agent = foreign(
        "agent", 1, "own", meta={"ownerReferences": [{"kind": "DaemonSet", "name": "d", "controller": True}]}
    )
    async with embedded_daemon() as daemon:
        await daemon.put(node("own"), node("shared", cpu=4), agent, batch_pod("shrunk", on="own"))
        await daemon.put(pod("ours", 3, on="shared"), foreign("theirs", 2, "shared"))
        told = await until(lambda: notes(daemon, "Overfilled"))
        assert list(told) == ["shared"]
        assert "(cpu: 5 requested of 4). The node is shared with default-scheduler." in told["shared"]
        await until(lambda: status(daemon, "neighbours").problems)
        reply = await daemon.get("/v1/status")
        assert reply["neighbours"]["sharedNodes"] == {"shared": {"default-scheduler": 1}}
        assert "node shared is over-filled (cpu: 5 requested of 4)" in reply["problems"]
        assert len(daemon.bound()) == 4

        await daemon.put(foreign("theirs", 2, "shared") | {"status": {"phase": "Failed", "reason": "OutOfcpu"}})
        await until(lambda: not status(daemon, "neighbours").problems)
        assert status(daemon, "neighbours").details["sharedNodes"] == {}


async def test_held_room_that_another_scheduler_takes_is_noticed():
    leaving = pod("victim", 4, on="n1", meta={"deletionTimestamp": format_time(time.time())})
    async with embedded_daemon() as daemon:
        await daemon.put(node("n1", cpu=4), leaving, pod("waiting", 4))
        await until(lambda: notes(daemon, "FailedScheduling"))
        (outcome,) = await daemon.hub.submit(
            [(Reserve("default/waiting", "default/waiting", "n1", time.time() + 300),)]
        )
        assert outcome.ok
        await daemon.put(foreign("thief", 1, "n1"))
        told = await until(lambda: notes(daemon, "RoomTaken"))
        assert told["waiting"].startswith("The room held on n1 was taken (cpu: 5 requested of 4).")


async def test_a_pod_whose_room_is_taken_while_its_volume_is_made_is_not_bound():
    async with embedded_daemon() as daemon:
        await daemon.put(node("n1", cpu=4), s.storage_class("made", s.DRIVER), s.claim("data", "made"))
        await daemon.put(s.pod_with("db", "data", cpu=4))
        await until(lambda: "annotations" in daemon.objects("persistentvolumeclaims")["default/data"]["metadata"])
        await daemon.put(foreign("thief", 1, "n1"))
        failure = await until(lambda: daemon.hub.snapshot.bind_failures.get("default/db"))
        assert "its room on n1 was taken" in failure.message
        assert daemon.bound() == {"default/thief": "n1"}


async def test_a_static_volume_is_bound_in_the_embedded_cluster():
    async with embedded_daemon() as daemon:
        await daemon.put(node("n1"), node("n2"), s.storage_class("local"), s.volume("pv", on="n2"), s.claim("data"))
        await daemon.put(s.pod_with("db", "data"))
        assert await until(daemon.bound) == {"default/db": "n2"}


async def test_pods_of_a_name_that_was_taken_over_run_and_are_told_what_is_not_enforced():
    group = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "metadata": {"name": "g"}}
    pods = [
        pod("spark", schedulerName="yunikorn", meta={"annotations": {"volcano.sh/revocable-zone": "*"}}),
        pod("train", schedulerName="volcano", meta={"annotations": {"scheduling.k8s.io/group-name": "g"}}),
        pod("plain", schedulerName="volcano"),
        pod("large", 99, schedulerName="yunikorn", meta={"annotations": {"volcano.sh/revocable-zone": "*"}}),
        pod("other", schedulerName="koord-scheduler", meta={"labels": {"quota.scheduling.koordinator.sh/name": "q"}}),
    ]

    def marked():
        annotations = {key: each["metadata"].get("annotations", {}) for key, each in daemon.objects("pods").items()}
        return {key: named for key, each in annotations.items() if (named := each.get("berthd.io/not-enforced"))}

    async with embedded_daemon('[scheduler]\nnames = ["volcano", "yunikorn"]') as daemon:
        await daemon.put(node("n1"), group | {"spec": {"minMember": 1, "queue": "research"}}, *pods)
        await until(lambda: len(daemon.bound()) == len(marked()) == len(notes(daemon, "NotEnforced")) == 3)
        assert marked() == {
            "default/spark": "Volcano revocable zones",
            "default/large": "Volcano revocable zones",
            "default/train": "the Volcano Queue object research",
        }
        await until(lambda: status(daemon, "notEnforced").details.get("Volcano revocable zones", {}).get("pods") == 2)
        problems = (await daemon.get("/v1/status"))["problems"]
        assert "berthd does not enforce Volcano revocable zones (pods that ask: 2, such as default/large)" in problems


async def test_a_namespace_s_yunikorn_quota_is_named_as_not_enforced():
    metadata = {"name": "team", "annotations": {"yunikorn.apache.org/namespace.quota": '{"cpu": "4"}'}}
    async with embedded_daemon() as daemon:
        await daemon.put({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}, pod("team/p"), pod("other"))
        details = await until(lambda: status(daemon, "notEnforced").details)
        assert details == {"YuniKorn namespace quotas": {"pods": 1, "example": "team/p"}}


async def test_another_schedulers_nomination_is_honoured_until_it_is_withdrawn():
    nominated = foreign("urgent", 4, None)
    async with embedded_daemon() as daemon:
        await daemon.put(node("n1", cpu=4), pod("victim", 4, on="n1"), pod("replacement", 4))
        await daemon.put(nominated | {"status": {"nominatedNodeName": "n1"}})
        await daemon.put(pod("victim", 4, on="n1", meta={"deletionTimestamp": format_time(time.time())}))
        await until(lambda: "default/urgent" in daemon.hub.snapshot.reservations)
        daemon.delete("pods", "default/victim")
        await until(lambda: not daemon.hub.snapshot.pod("default/victim"))
        assert (await daemon.get("/v1/plan"))["placements"] == []
        await daemon.put(nominated)
        assert await until(daemon.bound) == {"default/replacement": "n1"}
