"""Writes that hang, fail or are denied, through the whole daemon on the embedded cluster."""

import json
from functools import partial

import anyio
import pytest

from berthd.actors.fair_pool import FairPool
from berthd.actors.messages import MAX_WRITES_IN_FLIGHT
from berthd.actors.writer import binder
from berthd.cluster.port import NO_REPLY, Reply
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node, pod
from tests.support.queues import member, pod_group
from tests.support.storage import DRIVER, claim, pod_with, storage_class

DENIED = Reply(403, b'{"message": "denied by policy"}')


def intercept(daemon, subresource, answer):
    """Have `answer` reply to these calls, unless it returns None. Returns the list of the calls that it has seen."""
    send, seen = daemon.hub.cluster.send, []

    async def intercepted(call, *gate):
        if call.subresource == subresource:
            seen.append(call)
            if reply := await answer(call):
                return reply
        return await send(call, *gate)

    daemon.hub.cluster.send = intercepted
    return seen


def problems(daemon):
    return "\n".join(daemon.hub.status("writer").problems)


async def test_binds_that_hang_in_some_namespaces_block_no_other():
    released = anyio.Event()

    async def hang(call):
        if call.namespace.startswith("slow"):
            await released.wait()

    async with embedded_daemon() as daemon:
        seen = intercept(daemon, "binding", hang)
        stuck = [pod(f"slow-{n % 3}/p{n}", "1m", "1Mi", priority=10) for n in range(2 * MAX_WRITES_IN_FLIGHT)]
        await daemon.put(*(node(f"n{n}") for n in range(12)), *stuck)
        await until(lambda: "writing bindings in namespace slow-0 is slow" in problems(daemon))
        await daemon.put(pod("other"))
        await until(lambda: daemon.hub.snapshot.pod("default/other").node)
        assert len(seen) <= 100 and not daemon.hub.in_burst
        released.set()
        await until(lambda: not (daemon.hub.snapshot.facts.pending or problems(daemon)))


async def test_namespaces_take_turns():
    order = []

    async def record(name):
        order.append(name)

    async with anyio.create_task_group() as tasks:
        pool = FairPool(tasks, 1)
        for name in ("a1", "a2", "a3", "b1", "c1", "c2"):
            pool.add(name[0], partial(record, name))
        pool.add("b", partial(record, "replaced"), "key")
        pool.add("b", partial(record, "b2"), "key")
        pool.dispatch()
    assert order == ["a1", "b1", "c1", "a2", "b2", "c2", "a3"]


@pytest.mark.parametrize("is_gang", [False, True], ids=["replicas", "a gang"])
async def test_a_node_to_which_binds_are_denied_is_avoided(is_gang):
    async def deny(call):
        return DENIED if json.loads(call.body)["target"]["name"] in ("n0", "n1") else None

    pods = [member(f"p{n}", "g", 4) if is_gang else pod(f"p{n}", 4) for n in range(4)]
    async with embedded_daemon() as daemon:
        seen = intercept(daemon, "binding", deny)
        await daemon.put(*(node(f"n{n}", 4) for n in range(8)), pod_group("g", 4), *pods)
        await until(lambda: len(daemon.bound()) == 4)
        await daemon.put(pod("later", 4))
        await until(lambda: len(daemon.bound()) == 5)
        assert len(seen) == 5 + 2


async def test_a_failing_webhook_gives_the_room_back_and_is_named():
    async def fail(call):
        return Reply(500, b'{"message": "Internal error occurred: failed calling webhook \\"w\\": timeout"}')

    async with embedded_daemon() as daemon:
        intercept(daemon, "binding", fail)
        await daemon.put(node("n"), pod("p"))
        reason, message = await until(lambda: daemon.hub.snapshot.pod("default/p").unscheduled)
        assert reason == "SchedulerError" and "failed calling webhook" in message
        await until(lambda: "writing bindings to pods p in namespace default failed" in problems(daemon))


async def test_a_bind_with_no_clear_result_keeps_its_room_through_a_bounded_number_of_retries(monkeypatch):
    monkeypatch.setattr(binder, "_LONGEST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(binder, "_REQUEST_LIFETIME_SECONDS", 0.1)
    failures_known = []

    async def lose(call):
        failures_known.append(len(daemon.hub.snapshot.bind_failures))
        return None if daemon.hub.snapshot.bind_failures else Reply(NO_REPLY)

    async with embedded_daemon() as daemon:
        intercept(daemon, "binding", lose)
        await daemon.put(node("n"), pod("p"))
        await until(daemon.bound)
    assert failures_known == [0] * 8 + [1]


@pytest.mark.parametrize(("owner", "most_attempts"), [("web", 1), (None, 4)], ids=["one workload", "bare pods"])
async def test_denied_evictions_are_not_repeated_and_other_victims_are_found(owner, most_attempts):
    async def deny(call):
        return DENIED if call.namespace == "guarded" else None

    full = [pod(f"guarded/low-{n}", on=f"n{n}", owner=owner) for n in range(20)]
    async with embedded_daemon() as daemon:
        seen = intercept(daemon, "eviction", deny)
        await daemon.put(*(node(f"n{n}", 1) for n in range(21)), *full, pod("mid", on="n20", priority=5))
        await daemon.put(pod("urgent", priority=100))
        await until(lambda: daemon.bound().get("default/urgent") == "n20")
        assert 1 <= sum(call.namespace == "guarded" for call in seen) <= most_attempts
        await until(
            lambda: "in namespace guarded failed" in problems(daemon) and "denied by policy" in problems(daemon)
        )


async def test_evictions_that_hang_in_one_namespace_stop_no_other_preemption():
    released = anyio.Event()

    async def hang(call):
        if call.namespace == "slow":
            await released.wait()

    async with embedded_daemon() as daemon:
        seen = intercept(daemon, "eviction", hang)
        await daemon.put(node("a", 1), pod("slow/low", on="a"), pod("first", priority=100))
        await until(lambda: seen)
        await daemon.put(node("b", 1), pod("low", on="b"), pod("second", priority=100))
        await until(lambda: daemon.bound().get("default/second") == "b")
        released.set()
        await until(lambda: daemon.bound().get("default/first") == "a")


async def test_evictions_that_hang_take_few_connections_however_many_the_victims():
    released = anyio.Event()

    async def hang(call):
        await released.wait()

    full = [pod(f"slow/low-{n}-{k}", on=f"n{n}") for n in range(8) for k in range(8)]
    async with embedded_daemon() as daemon:
        seen = intercept(daemon, "eviction", hang)
        await daemon.put(*(node(f"n{n}") for n in range(8)), *full, *(pod(f"p{n}", 8, priority=9) for n in range(8)))
        await until(lambda: seen and len(daemon.hub.snapshot.reservations) == 8)
        await anyio.sleep(0.1)
        assert len(seen) == 16
        released.set()
        await until(lambda: "default/p7" in daemon.bound())


async def test_a_conflict_over_a_live_pod_is_not_taken_for_its_eviction():
    async def conflict(call):
        return Reply(409, b'{"message": "Operation cannot be fulfilled on poddisruptionbudgets.policy"}')

    async with embedded_daemon() as daemon:
        intercept(daemon, "eviction", conflict)
        await daemon.put(node("n", 1), pod("low", on="n"), pod("urgent", priority=100))
        sample = partial(daemon.hub.registry.get_sample_value, "berthd_evictions_total")
        await until(lambda: sample({"cause": "Preempted", "result": "failed"}))
        assert not sample({"cause": "Preempted", "result": "evicted"})
        await until(lambda: "default/low" not in daemon.hub.snapshot.holds)


async def test_a_pod_is_nominated_for_as_long_as_it_waits_for_its_volumes():
    def nominated():
        return daemon.hub.snapshot.pod("default/p").nominated_node

    async with embedded_daemon() as daemon:
        await daemon.put(node("n"), storage_class("made", DRIVER), claim("data", "made"), pod_with("p", "data"))
        assert await until(nominated) == "n"
        daemon.delete("persistentvolumeclaims", "default/data")
        await until(lambda: not nominated() and not daemon.hub.snapshot.holds)
