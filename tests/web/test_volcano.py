"""Volcano's captured calls, and the replies that are known to crash or mislead it."""

import copy
import json
import random

import anyio
import pytest

from berthd.decide.filters.pod_itself import pod_filter
from berthd.web.extender.volcano_session import VolcanoSession
from tests.support.embedded import embedded_daemon
from tests.support.extenders import shipped
from tests.support.objects import DATA, pod
from tests.support.planning import session_of


def capture(name):
    return json.loads((DATA / "volcano" / f"{name}.json").read_text())


async def call(daemon, verb, body):
    async with daemon.http.post(f"/{verb}", json=body) as reply:
        assert reply.status == 200, await reply.text()
        return json.loads(await reply.text() or "null")


@pytest.fixture
async def volcano():
    async with embedded_daemon() as daemon:
        await daemon.put(capture("cluster"))
        await call(daemon, "onSessionOpen", capture("onSessionOpen"))
        yield daemon


def task_like(task, name, **fields):
    task = copy.deepcopy(task) | {"Name": name, "UID": f"uid-{name}"} | fields
    task["Pod"]["metadata"] |= {"name": name, "uid": f"uid-{name}"}
    return task


def with_tasks(body, *tasks):
    placed = {f"team-a/{each['Name']}": each | {"Status": 2, "NodeName": body["node"]["Name"]} for each in tasks}
    return body | {"node": body["node"] | {"Tasks": body["node"]["Tasks"] | placed}}


def code_of(reply):
    return reply["status"][0]["Code"] if reply else 0


@pytest.mark.parametrize(
    ("name", "code", "why"),
    [
        ("predicate", 0, ""),
        ("predicate.after-placement", 0, ""),
        ("predicate.best-effort-pod", 0, ""),
        ("predicate.extended-resource", 0, ""),
        ("predicate.no-numatopology", 3, "no topology report"),
        ("predicate.v1.7.0", 3, "best-effort"),
    ],
)
async def test_captured_predicates(volcano, name, code, why):
    reply = await call(volcano, "predicate", capture(name))
    assert code_of(reply) == code, reply
    assert why in reply.get("errorMessage", "")


@pytest.mark.parametrize(
    ("verb", "name", "reply"),
    [
        ("jobReady", "jobReady", {"status": True}),
        ("jobEnqueueable", "jobEnqueueable", {"status": 0}),
        ("jobEnqueued", "jobEnqueueable", {}),
        ("queueOverused", "queueOverused", {"overused": False}),
        ("preemptable", "preemptable.null-evictees", {"status": 0}),
        ("onSessionClose", "onSessionClose", None),
        pytest.param("reclaimable", "jobEnqueueable", {"status": 0}, id="1.7 posts jobEnqueueable to reclaimable"),
        pytest.param("reclaimable", "queueOverused", {"overused": False}, id="1.7 posts queueOverused there too"),
    ],
)
async def test_neutral_answers(volcano, verb, name, reply):
    assert await call(volcano, verb, capture(name)) == reply


@pytest.mark.parametrize("verb", ["preemptable", "reclaimable"])
async def test_victims_come_back_whole_and_protected_ones_do_not(volcano, verb):
    body = capture(verb)
    assert await call(volcano, verb, body) == {"status": 1, "victims": body["evictees"]}
    budget = {"metadata": {"name": "all", "namespace": body["evictees"][0]["Namespace"]}, "spec": {"selector": {}}}
    await volcano.put({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", **budget})
    await call(volcano, "onSessionClose", {})
    assert await call(volcano, verb, body) == {"status": 1, "victims": []}


@pytest.mark.parametrize("nodes", ["captured", None, [], [None], [{"Name": "unheard-of", "Tasks": None}]])
async def test_prioritize_always_has_scores_and_none_is_negative(volcano, nodes):
    body = capture("prioritize") | ({} if nodes == "captured" else {"nodes": nodes})
    reply = await call(volcano, "prioritize", body)
    assert list(reply) == ["nodeScore"]
    assert list(reply["nodeScore"]) == [each["Name"] for each in body["nodes"] or () if each]
    assert all(score >= 0 for score in reply["nodeScore"].values())


async def test_a_refusal_has_the_shape_that_the_caller_s_version_reads(volcano):
    body = capture("predicate.no-numatopology")
    old = await call(volcano, "predicate", body)
    assert old == {"errorMessage": old["errorMessage"], "status": [{"Code": 3, "Reason": old["errorMessage"]}]}
    new = await call(volcano, "predicate", body | {"task": body["task"] | {"TaskRole": ""}})
    assert new == {"errorMessage": old["errorMessage"], "status": old["errorMessage"], "code": 3}


@pytest.mark.parametrize("in_session", [True, False])
async def test_tentative_placements_take_cpus_and_a_silent_undo_gives_them_back(volcano, in_session):
    if not in_session:
        await call(volcano, "onSessionClose", {})
    body = capture("predicate")
    fits_once = task_like(body["task"], "big")
    fits_once["Pod"]["spec"]["containers"][0]["resources"] = {"limits": {"cpu": "7", "memory": "1Gi"}}
    fits_once["Pod"]["status"]["qosClass"] = "Guaranteed"
    ask = body | {"task": task_like(fits_once, "second")}
    assert await call(volcano, "predicate", ask) == {}
    refused = await call(volcano, "predicate", with_tasks(ask, fits_once))
    assert code_of(refused) == 2
    assert await call(volcano, "predicate", ask) == {}


@pytest.mark.parametrize("seed", range(4))
async def test_remembered_verdicts_are_those_of_the_plain_check(volcano, monkeypatch, seed):
    chance, body, calls = random.Random(seed), capture("predicate"), []
    nodes, tasks = list(capture("onSessionOpen")["Nodes"].values()), []
    for cpus in range(1, 8):
        tasks.append(task_like(body["task"], f"of-{cpus}"))
        tasks[-1]["Pod"]["spec"]["containers"][0]["resources"] = {"limits": {"cpu": str(cpus), "memory": "1Gi"}}
    for _ in range(30):
        task, *others = chance.sample(tasks, 4)
        for _ in range(8):
            ask = {"task": task, "node": chance.choice(nodes)}
            calls.append(("predicate", with_tasks(ask, *others[: chance.choice((0, 0, 0, 1, 3))])))
            if chance.random() < 0.15:
                placed = chance.choice((task, *others)) | {"NodeName": ask["node"]["Name"], "Status": 2}
                calls.append((chance.choice(("allocateFunc", "deallocateFunc", "deallocateFunc")), {"task": placed}))

    async def answers(surely_fits):
        monkeypatch.setattr(VolcanoSession, "surely_fits", surely_fits)
        await call(volcano, "onSessionOpen", capture("onSessionOpen"))
        return [await call(volcano, verb, body) for verb, body in calls]

    remembered, real = [], VolcanoSession.surely_fits
    quick = await answers(lambda *arguments: remembered.append(real(*arguments)) or remembered[-1])
    assert quick == await answers(lambda *_: False)
    assert any(remembered) and 2 in map(code_of, quick)


async def test_an_announced_placement_holds_until_it_is_undone(volcano):
    body = capture("predicate")
    placed = [task_like(body["task"], name, NodeName="node-single", Status=2) for name in ("a", "b")]
    for task in placed:
        assert await call(volcano, "allocateFunc", {"task": task}) == {}
    assert code_of(await call(volcano, "predicate", body)) == 2
    assert await call(volcano, "deallocateFunc", {"task": placed[0]}) == {}
    assert await call(volcano, "predicate", body) == {}


async def test_a_session_pins_its_snapshot_until_it_expires():
    async with embedded_daemon('[extender]\nsession_expiry = "1s"') as daemon:
        await call(daemon, "onSessionOpen", {"Nodes": None, "Jobs": None})
        await daemon.put(capture("cluster"))
        await anyio.sleep(1.1)
        assert await call(daemon, "predicate", capture("predicate")) == {}
        await call(daemon, "onSessionOpen", capture("onSessionOpen"))
        report = next(
            each
            for each in capture("cluster")["items"]
            if each["metadata"]["name"] == "node-single" and "numares" in each["spec"]
        )
        report["spec"]["numares"]["cpu"]["allocatable"] = "0,16"
        await daemon.put(report)
        assert await call(daemon, "predicate", capture("predicate")) == {}
        await anyio.sleep(1.1)
        assert code_of(await call(daemon, "predicate", capture("predicate"))) == 2


async def test_a_node_that_only_volcano_knows_is_judged_by_its_description_and_its_report():
    async with embedded_daemon() as daemon:
        assert code_of(await call(daemon, "predicate", capture("predicate"))) == 3
        await daemon.put(*(each for each in capture("cluster")["items"] if each["kind"] == "Numatopology"))
        assert await call(daemon, "predicate", capture("predicate")) == {}


@pytest.mark.parametrize(
    ("best_effort", "tasks", "refused", "score"),
    [(True, 5, False, 1), (True, 6, False, 0), (True, 10, False, 0), (True, 11, True, 0), (False, 11, False, 1)],
)
async def test_the_crowding_rule(best_effort, tasks, refused, score):
    task, node = {"BestEffort": best_effort}, {"Name": "n", "Tasks": {str(i): {} for i in range(tasks)}}
    async with embedded_daemon("[crowding]\nvolcano = true") as volcano:
        reply = await call(volcano, "predicate", {"task": task, "node": node})
        assert reply.get("errorMessage") == ("Too many tasks on the node" if refused else None)
        assert await call(volcano, "prioritize", {"task": task, "nodes": [node]}) == {"nodeScore": {"n": score}}


async def test_by_default_a_best_effort_task_fits_beside_many_others(volcano):
    body = capture("predicate.best-effort-pod")
    crowded = with_tasks(body, *(task_like(body["task"], f"idle-{i}") for i in range(11)))
    assert await call(volcano, "predicate", crowded) == {}


@pytest.mark.parametrize("hook", ["enablePreemptable", "enableReclaimable"])
def test_in_the_shipped_configuration_berthd_has_the_last_word_on_victims(hook):
    """Volcano 1.11 and later lets any plugin after the extender choose afresh, once the extender has allowed none."""
    config = shipped("volcano-scheduler.yaml", "")
    never_pick = ("predicates", "nodeorder")
    picking = [
        (position, plugin["name"])
        for position, tier in enumerate(config["tiers"])
        for plugin in tier["plugins"]
        if plugin.get(hook, True) and plugin["name"] not in never_pick
    ]
    assert picking[-1] == (0, "extender")
    assert set(config["actions"].split(", ")).isdisjoint({"gangpreempt", "gangreclaim", "shuffle"})


def test_a_gate_that_only_volcano_removes_is_named_after_a_takeover():
    gates = [{"name": "scheduling.volcano.sh/queue-allocation-gate"}]
    for names, why in (('["volcano"]', "nobody will remove its gate"), ('["berthd"]', "waiting for its scheduling")):
        session = session_of(
            [pod("p", schedulerName="volcano", schedulingGates=gates)], f"[scheduler]\nnames = {names}"
        )
        assert why in str(pod_filter(session, session.snapshot.pod("default/p")))


async def test_a_full_node_stays_open_to_preemption(volcano):
    body = capture("predicate")
    body["task"]["Pod"]["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "20"}}
    body["task"]["Pod"]["status"]["qosClass"] = "Burstable"
    assert code_of(await call(volcano, "predicate", body)) == 2
    assert await call(volcano, "predicate", body | {"node": body["node"] | {"Capability": {}}}) == {}
    body["node"]["Tasks"]["team-b/train-0"]["Status"] = 64
    assert await call(volcano, "predicate", body) == {}


@pytest.mark.parametrize(
    ("verb", "body"),
    [
        ("predicate", b"{"),
        ("predicate", b'{"task": null, "node": {}}'),
        ("predicate", b'{"task": {}}'),
        ("prioritize", b'{"nodes": []}'),
        ("onSessionOpen", b"[]"),
        ("preemptable", b"{}"),
    ],
)
async def test_bad_bodies_get_400(volcano, verb, body):
    async with volcano.http.post(f"/{verb}", data=body, headers={"Content-Type": "application/json"}) as reply:
        assert reply.status == 400


async def test_a_body_with_5000_nodes_passes(volcano):
    body = capture("prioritize")
    body["nodes"] = [body["nodes"][0] | {"Name": f"n{i}"} for i in range(5000)]
    assert len((await call(volcano, "prioritize", body))["nodeScore"]) == 5000
