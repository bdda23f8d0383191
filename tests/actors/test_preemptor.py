"""Preemption, starvation and gangs through the whole daemon, on the embedded cluster."""

import json
import time
from collections import Counter

import anyio
import pytest
import yaml

from berthd.actors.messages import DECLINED, WAITING
from berthd.actors.pacing import Allowance
from berthd.actors.preemptor.attempts import GaveUp
from berthd.decide.preemption.verdicts import NoVictims
from berthd.model.formats.times import format_time, parse_time
from berthd.web.api.history import preemptions
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import DATA, node
from tests.support.queues import budget, member, pod_group, queue, queued_daemon, tenant

CASES = [json.loads(line) for line in (DATA / "preemption" / "cases.jsonl").read_text().splitlines()]


def names(daemon):
    return {key.removeprefix("default/") for key in daemon.objects("pods")}


def evicted(daemon):
    labels = {"cause": "Preempted", "result": "evicted"}
    return daemon.hub.registry.get_sample_value("berthd_evictions_total", labels) or 0


def declined(daemon, name, kind):
    return isinstance(daemon.hub.read(DECLINED).get(f"uid-{name}"), kind)


def replica_set(name):
    return {"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": name, "namespace": "default"}}


def created_now(pod):
    pod["metadata"]["creationTimestamp"] = format_time(time.time())
    return pod


async def test_each_victim_gets_one_record_while_it_still_exists(tmp_path):
    records = []

    def sink(message):
        if message.allocation:
            records.append((message, names(daemon)))

    async with queued_daemon(tmp_path, queue("a", 2), queue("b", 2), sink=sink) as daemon:
        running = [tenant(f"a{n}", "a", on="n1", age=900 - n, labels={"applicationId": "crunch"}) for n in range(4)]
        await daemon.put(node("n1", 4), *running, tenant("ask", "b", 2, labels={"applicationId": "shop"}))
        await until(lambda: "default/ask" in daemon.bound())
    assert [(r.subject.uid, r.allocation.application, r.note) for r, _ in records] == [
        (uid, "crunch", "Preempted by uid-ask from application shop in root.b") for uid in ("uid-a3", "uid-a2")
    ]
    assert all(record.subject.uid.removeprefix("uid-") in existing for record, existing in records)
    assert names(daemon) == {"a0", "a1", "ask"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
async def test_the_daemon_agrees_with_yunikorn(case, tmp_path):
    (tmp_path / "queues.yaml").write_text(yaml.safe_dump(case["queues"]))
    pods = {
        f"{m.get('namespace')}/{m['name']}": m for m in (o["metadata"] for o in case["objects"] if o["kind"] == "Pod")
    }
    expected, objects = case["expected"], json.loads(json.dumps(case["objects"]))
    for meta in (each["metadata"] for each in objects if "creationTimestamp" in each["metadata"]):
        meta["creationTimestamp"] = format_time(
            time.time() - parse_time(case["now"]) + parse_time(meta["creationTimestamp"])
        )
    async with embedded_daemon('[queues]\nfile = "queues.yaml"', tmp_path / "policy.toml") as daemon:
        await daemon.put(*objects)
        await until(lambda: case["pending"] in daemon.bound() if expected["preempts"] else daemon.hub.read(DECLINED))
    victims = sorted(pods.keys() - daemon.objects("pods").keys())
    assert victims == expected.get("victims", victims)
    assert Counter(pods[key]["labels"]["queue"] for key in victims) == expected.get("victimCountByQueue", {})
    assert "node" not in expected or daemon.bound()[case["pending"]] == expected["node"]


async def test_a_pod_preempts_once_its_queues_delay_has_passed(tmp_path):
    async with queued_daemon(tmp_path, queue("a"), queue("b", 1, preemption_delay="3s")) as daemon:
        await daemon.put(node("n1", 1), tenant("old", "a", on="n1"), created_now(tenant("ask", "b")))
        await until(lambda: "default/ask" in daemon.bound())
        [record] = await until(lambda: preemptions(daemon.hub))
        assert parse_time(record.at) >= daemon.hub.snapshot.pod("default/ask").created_at + 3


async def test_replacements_do_not_take_the_room_back(tmp_path):
    async with queued_daemon(tmp_path, queue("a", 2), queue("b", 6), delay="1ms") as daemon:
        running = [tenant(f"a{n}", "a", on=f"n{n % 2}", owner="a") for n in range(10)]
        await daemon.put(node("n0", 5), node("n1", 5), replica_set("a"), *running)
        await daemon.put(*(tenant(f"b{n}", "b") for n in range(9)))
        await until(lambda: len(daemon.bound()) == 10 and len(daemon.hub.read(DECLINED)) == 9 and evicted(daemon))
        await anyio.sleep(1.2)  # every declined pod is considered again
        assert (Counter(key[len("default/")] for key in daemon.bound()), evicted(daemon)) == ({"a": 4, "b": 6}, 6)


async def test_an_eviction_refused_halfway_leads_to_a_new_plan_on_the_same_node():
    def sink(message):
        # The budget runs out between the rehearsal and the second eviction.
        if message.allocation and message.subject.uid == "uid-first":
            daemon.hub.cluster.objects.put("poddisruptionbudgets.policy", "default/b", budget("b", 0, app="guarded"))

    async with embedded_daemon(sink=sink) as daemon:
        here = [tenant("first", on="n1", age=1), tenant("guarded", on="n1", age=2, labels={"app": "guarded"})]
        elsewhere = [node("n2", 3), tenant("free", on="n2", age=5), tenant("safe", cpu=2, on="n2", priority=100)]
        await daemon.put(node("n1", 3), budget("b", 1, app="guarded"), *here, tenant("spare", on="n1"), *elsewhere)
        await daemon.put(tenant("ask", cpu=2, priority=100))
        await until(lambda: "default/ask" in daemon.bound())
        assert names(daemon) == {"ask", "guarded", "free", "safe"}
        assert daemon.hub.registry.get_sample_value("berthd_preemptions_total", {"result": "interrupted"}) == 1


async def test_a_declined_pod_preempts_when_a_budget_allows_it_again():
    async with embedded_daemon() as daemon:
        hopeless = [tenant(f"big{n}", cpu=f"{2001 + n}m", priority=200) for n in range(40)]
        running = [tenant("low", on="n1", labels={"a": "x"}), tenant("safe", cpu=2, on="n1", priority=999)]
        await daemon.put(node("n1", 3), budget("b", 0, a="x"), *running, *hopeless, tenant("ask", priority=100))
        await until(lambda: declined(daemon, "ask", NoVictims))
        await daemon.put(budget("b", 1, a="x"))
        await until(lambda: "default/ask" in daemon.bound())


async def test_the_rate_bounds_evictions():
    async with embedded_daemon("[preemption]\nevictions_per_minute = 3") as daemon:
        running = [tenant(f"low{n}", on="n1") for n in range(8)]
        await daemon.put(node("n1", 8), *running, *(tenant(f"ask{n}", priority=100) for n in range(8)))
        sample = daemon.hub.registry.get_sample_value
        await until(lambda: (sample("berthd_preemptions_total", {"result": "rate limited"}) or 0) >= 2)
        assert evicted(daemon) == 3


def test_the_rate_holds_in_any_minute():
    allowance = Allowance()
    assert [now for now in range(125) if allowance.take(2, 5, now)] == [0, 1, 60, 61, 120, 121]
    assert [now for now in range(125, 500) if allowance.take(10, 5, now)] == [181, 301, 421]
    allowance.give_back(10)
    assert allowance.take(5, 5, 500)


async def test_evictions_stop_when_another_scheduler_keeps_taking_the_room():
    def sink(message):
        if message.allocation:
            host = message.subject.uid.removeprefix("uid-low-")
            thief = tenant(f"thief-{host}", on=host, schedulerName="default-scheduler", priority=100)
            daemon.hub.cluster.objects.put("pods", f"default/thief-{host}", thief)

    async with embedded_daemon("[preemption]\nattempts = 2", sink=sink) as daemon:
        full = [each for n in range(5) for each in (node(f"n{n}", 1), tenant(f"low-n{n}", on=f"n{n}"))]
        await daemon.put(*full, tenant("ask", priority=100))
        await until(lambda: declined(daemon, "ask", GaveUp) and not daemon.hub.snapshot.reservations)
        await until(lambda: not daemon.hub.snapshot.pod("default/ask").nominated_node)
        assert evicted(daemon) == 2
        assert any("stopped preempting" in each for each in (await daemon.get("/v1/status"))["problems"])


async def test_a_gang_preempts_and_binds_whole():
    async with embedded_daemon() as daemon:
        full = [each for n in range(4) for each in (node(f"n{n}", 1), tenant(f"low{n}", on=f"n{n}", owner="low"))]
        members = [member(f"g{n}", "g", priority=100) for n in range(3)]
        await daemon.put(*full, replica_set("low"), pod_group("g", 3), *members)
        await until(lambda: {f"default/g{n}" for n in range(3)} <= daemon.bound().keys())
        assert evicted(daemon) == 3


async def test_of_two_broken_gangs_that_block_each_other_the_later_gives_way():
    async with embedded_daemon('[queues]\ngang_deadlock_after = "0s"') as daemon:
        halves = [member("a0", "a", on="n1", age=900), member("b0", "b", on="n1"), member("a1", "a"), member("b1", "b")]
        await daemon.put(node("n1", 2), pod_group("a", 2), pod_group("b", 2), *halves)
        await until(lambda: daemon.bound().keys() == {"default/a0", "default/a1"})


async def test_a_large_pod_does_not_starve_behind_small_ones():
    async with embedded_daemon() as daemon:
        await daemon.put(node("n1", 3), *(tenant(f"s{n}", on="n1") for n in range(3)), tenant("large", cpu=3))
        await until(lambda: daemon.hub.read(WAITING))
        held_back = False
        for number in range(3, 200):  # one small pod ends, and another arrives
            if (oldest := min(daemon.bound(), key=lambda key: (len(key), key))) == "default/large":
                break
            daemon.delete("pods", oldest)
            await daemon.put(tenant(f"s{number}", age=1))
            key, uid = f"default/s{number}", f"uid-s{number}"
            await until(lambda key=key, uid=uid: key in daemon.bound() or uid in daemon.hub.read(WAITING))
            held_back |= any("is set aside for" in str(each.refusal) for each in daemon.hub.read(WAITING).values())
            await anyio.sleep(0.1)
        assert (daemon.bound(), held_back, evicted(daemon)) == ({"default/large": "n1"}, True, 0)
