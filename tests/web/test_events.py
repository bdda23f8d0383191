"""The publisher, its ring, and the routes that have YuniKorn's shapes."""

import json
from contextlib import AsyncExitStack

import anyio
import pytest

from berthd.actors.messages import PUBLISHER, AllocationRequest, KubeEvent, Subject
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node
from tests.support.queues import queue, queued_daemon, tenant

BATCH, STREAM = "/ws/v1/events/batch", "/ws/v1/events/stream"
PREEMPTION = (node("n1", 1), tenant("low", on="n1", memory="1Ki"), tenant("ask", priority=100))


def send(daemon, numbers):
    for number in numbers:
        subject = Subject("Pod", f"default/p{number}", str(number))
        daemon.hub.send_event(KubeEvent(subject, "Informational", "", allocation=AllocationRequest("app", {})))


async def publish(daemon, numbers):
    send(daemon, numbers)
    await until(lambda: daemon.hub.histories.records.next_id > numbers[-1])


def notes(daemon, name):
    events = daemon.objects("events.events.k8s.io").values()
    return [(each["reason"], each["note"]) for each in events if each["regarding"]["name"] == name]


async def test_a_preemption_is_one_record_and_an_event_on_the_victim():
    async with embedded_daemon() as daemon:
        assert (await daemon.get(BATCH))["EventRecords"] is None
        await daemon.put(*PREEMPTION)
        await until(lambda: len(notes(daemon, "low")) == 2)
        [record] = (await daemon.get(BATCH))["EventRecords"]
    message = "Preempted by uid-ask from application yunikorn-default-autogen in root"
    assert record.pop("timestampNano") > 10**18
    assert record == {
        "type": 1,
        "objectID": "uid-low",
        "referenceID": "yunikorn-default-autogen",
        "message": message,
        "resource": {"resources": {"vcore": {"value": 1000}, "memory": {"value": 1024}, "pods": {"value": 1}}},
    }
    named = "Evicted for pod default/ask on n1, because its priority was 0, and the preemptor's 100"
    assert notes(daemon, "low") == [("Informational", message), ("Preempted", named)]


async def test_the_ring_keeps_the_newest_records_under_rising_ids():
    async with embedded_daemon("[events]\nring_capacity = 4") as daemon:
        await publish(daemon, range(7))
        expected = {"": None, "start=2": None, "start=3": "3456", "start=4&count=2": "45", "start=7": None}
        for query, ids in expected.items():
            batch = await daemon.get(f"{BATCH}?{query}")
            found = batch["EventRecords"] and "".join(each["objectID"] for each in batch["EventRecords"])
            assert (batch["LowestID"], batch["HighestID"], found) == (3, 6, ids)
    async with embedded_daemon() as restarted:
        assert (await restarted.get(BATCH))["InstanceUUID"] != batch["InstanceUUID"]


async def test_a_batch_has_at_most_ten_thousand_records():
    async with embedded_daemon() as daemon:
        for start in (0, 5001):
            await publish(daemon, range(start, start + 5001))
        assert len((await daemon.get(f"{BATCH}?count=99999"))["EventRecords"]) == 10_000


@pytest.mark.parametrize("path", [f"{BATCH}?count=0", f"{BATCH}?count=x", f"{BATCH}?start=-1", f"{STREAM}?count=1.5"])
async def test_a_bad_number_is_refused(path):
    async with embedded_daemon() as daemon, daemon.http.get(path) as reply:
        assert (reply.status, (await reply.json())["status_code"]) == (400, 400)


async def test_a_stream_has_the_instance_then_the_last_records_then_live_ones():
    async with embedded_daemon() as daemon:
        await publish(daemon, range(5))
        with anyio.fail_after(30):
            async with daemon.http.get(f"{STREAM}?count=2") as reply:
                lines = [json.loads(await reply.content.readline()) for _ in range(3)]
                await publish(daemon, [5])
                lines.append(json.loads(await reply.content.readline()))
        assert lines[0] == {"InstanceUUID": (await daemon.get(BATCH))["InstanceUUID"]}
        assert [each["objectID"] for each in lines[1:]] == ["3", "4", "5"]


async def test_one_host_gets_fifteen_streams_and_a_closed_one_is_given_back():
    async with embedded_daemon() as daemon, AsyncExitStack() as streams:
        replies = [await streams.enter_async_context(daemon.http.get(STREAM)) for _ in range(16)]
        assert [reply.status for reply in replies] == [200] * 15 + [503]
        replies[0].close()
        with anyio.fail_after(30):
            while (await streams.enter_async_context(daemon.http.get(STREAM))).status != 200:
                await anyio.sleep(0.2)


async def test_with_tracking_off_there_are_no_records_and_preemption_goes_on():
    async with embedded_daemon("[events]\ntracking = false") as daemon:
        await daemon.put(*PREEMPTION)
        await until(lambda: "default/ask" in daemon.bound() and notes(daemon, "low"))
        assert ([reason for reason, _ in notes(daemon, "low")], daemon.hub.histories.records.next_id) == (
            ["Preempted"],
            0,
        )
        for path in (BATCH, STREAM):
            async with daemon.http.get(path) as reply:
                assert reply.status == 500


async def test_what_finds_no_room_is_dropped_and_counted():
    async with embedded_daemon() as daemon:
        sent = PUBLISHER.capacity + 100
        send(daemon, range(sent))  # the publisher gets no turn meanwhile
        kept = await until(lambda: not daemon.hub.inbox(PUBLISHER).depth and daemon.hub.histories.records.next_id)
        assert 0 < daemon.hub.registry.get_sample_value("berthd_events_dropped_total") == sent - kept


async def test_a_pod_that_waits_on_its_queue_is_told_once_and_again_when_it_fits(tmp_path):
    async with queued_daemon(tmp_path, queue("a", maximum=3), queue("b")) as daemon:
        others = [tenant(f"b{n}", "b", on="n1") for n in range(3)]
        await daemon.put(node("n1"), *others, tenant("first", "a", 2, on="n1"), tenant("second", "a", 2))
        for number in range(3):  # each departure has it tried again
            await anyio.sleep(0.15)
            daemon.delete("pods", f"default/b{number}")
        await until(lambda: notes(daemon, "second"))
        daemon.delete("pods", "default/first")
        await until(lambda: daemon.hub.histories.records.next_id >= 2)
        assert [each["message"] for each in (await daemon.get(BATCH))["EventRecords"]] == [
            "Request uid-second waits: queue root.a would exceed its maximum of cpu (asks 2, 1 left: 2 of 3 used)",
            "Request uid-second fits queue root.a again",
        ]
