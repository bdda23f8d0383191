import json

import anyio
import pytest

from tests.support.embedded import embedded_daemon, until
from tests.support.objects import DATA, node, pod
from tests.support.topology import aligned, node_topology


def capture(name):
    return json.loads((DATA / "kube-scheduler" / f"{name}.request.json").read_text())


def guest(name, cpu, **more):
    return aligned(name, cpu, schedulerName="default-scheduler", **more)


async def call(daemon, verb, body):
    async with daemon.http.post(f"/kube/{verb}", json=body) as reply:
        assert reply.status == 200, await reply.text()
        return await reply.json()


async def bind(daemon, name, to):
    return (
        await call(daemon, "bind", {"PodName": name, "PodNamespace": "default", "PodUID": f"uid-{name}", "Node": to})
    )["Error"]


@pytest.fixture
async def daemon():
    async with embedded_daemon() as running:
        await running.put(*(node(f"node-{i}", cpu=16, labels={"n": str(i)}) for i in range(3)))
        yield running


async def test_a_captured_pod_from_filter_to_bind(daemon):
    ask, binding = capture("filter-names"), capture("bind")
    assert (await call(daemon, "filter", ask))["NodeNames"] == ask["NodeNames"]
    for name in ("prioritize-names", "prioritize-nodes"):
        scores = await call(daemon, "prioritize", capture(name))
        assert scores and all(type(each["Score"]) is int and 0 <= each["Score"] <= 10 for each in scores)
    async with anyio.create_task_group() as tasks:  # the watch shows the pod only after bind was called
        tasks.start_soon(daemon.put, {"kind": "Pod", **ask["Pod"]})
        assert await call(daemon, "bind", binding) == {"Error": ""}
    assert daemon.bound() == {"default/web": binding["Node"]}


async def test_whole_nodes_are_answered_with_whole_nodes(daemon):
    ask = capture("filter-nodes")
    reply = await call(daemon, "filter", ask)
    assert "NodeNames" not in reply
    assert reply["Nodes"]["items"] == ask["Nodes"]["items"]


@pytest.mark.parametrize("name", ["preempt-names", "preempt-pods"])
async def test_captured_victims_are_accepted_as_uids(daemon, name):
    expected = json.loads((DATA / "kube-scheduler" / f"{name}.reply.json").read_text())
    expected["NodeNameToMetaVictims"]["node-0"].setdefault("NumPDBViolations", 0)
    assert await call(daemon, "preempt", capture(name)) == expected


async def test_filter_tells_curable_from_hopeless_without_a_node_s_figures(daemon):
    small = [{"id": cpu, "core": cpu, "socket": cpu // 4, "zone": cpu // 4} for cpu in range(16)]
    await daemon.put(node_topology("node-0", "0-3,8-11"), node_topology("node-1", cpus=small), node_topology("node-2"))
    reply = await call(daemon, "filter", {"Pod": guest("p", 6), "NodeNames": ["node-0", "node-1", "node-2"]})
    assert (reply["NodeNames"], list(reply["FailedNodes"]), list(reply["FailedAndUnresolvableNodes"])) == (
        ["node-2"],
        ["node-0"],
        ["node-1"],
    )


async def test_binds_that_race_get_exactly_the_room_there_is(daemon):
    await daemon.put(node_topology("node-0"), *(guest(f"p{i}", 6) for i in range(8)))
    errors = []

    async def one(name):
        errors.append(await bind(daemon, name, "node-0"))

    async with anyio.create_task_group() as tasks:
        for i in range(8):
            tasks.start_soon(one, f"p{i}")
    assert errors.count("") == len(daemon.bound()) == 2


async def test_preempt_vetoes_a_node_whose_victims_free_no_zone(daemon):
    held = {"a": "0-3", "b": "8-11", "c": "4-5"}
    allocations = [{"uid": f"uid-{name}", "cpus": cpus} for name, cpus in held.items()]
    report = node_topology("node-0", "6-7,12-15", podUids=[f"uid-{name}" for name in held], podAllocations=allocations)
    await daemon.put(report, guest("a", 4, on="node-0"), guest("b", 4, on="node-0"), guest("c", 2, on="node-0"))
    for victim, kept in (("c", []), ("b", ["node-0"])):
        proposal = {"node-0": {"Pods": [{"UID": f"uid-{victim}"}], "NumPDBViolations": 0}}
        reply = await call(daemon, "preempt", {"Pod": guest("p", 8), "NodeNameToMetaVictims": proposal})
        assert list(reply["NodeNameToMetaVictims"]) == kept


async def test_preempt_vetoes_a_node_whose_victims_would_break_a_gang(daemon):
    group = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "spec": {"minMember": 2}}
    member = {"annotations": {"scheduling.k8s.io/group-name": "gang"}}
    members = [pod(name, on="node-0", meta=member) for name in "ab"]
    await daemon.put(group | {"metadata": {"name": "gang", "namespace": "default"}}, *members)
    for victims, kept in (("a", []), ("ab", ["node-0"])):
        proposal = {"node-0": {"Pods": [{"UID": f"default/{name}"} for name in victims]}}
        reply = await call(daemon, "preempt", {"Pod": pod("p", priority=10), "NodeNameToMetaVictims": proposal})
        assert list(reply["NodeNameToMetaVictims"]) == kept


async def test_a_pod_with_an_unbound_claim_gets_one_node_and_holds_it(daemon):
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    stateful, names = guest("db", 16, volumes=volumes), ["node-0", "node-1"]
    (held,) = (await call(daemon, "filter", {"Pod": stateful, "NodeNames": names}))["NodeNames"]
    assert held not in (await call(daemon, "filter", {"Pod": guest("other", 1), "NodeNames": names}))["NodeNames"]
    await daemon.put(stateful, guest("other", 1))
    assert "insufficient cpu" in await bind(daemon, "other", held)
    assert await bind(daemon, "db", held) == ""


async def test_a_refused_pod_is_woken_when_only_a_report_changes(daemon):
    await daemon.put(node_topology("node-0", "0-1"), guest("p", 4))
    assert (await call(daemon, "filter", {"Pod": guest("p", 4), "NodeNames": ["node-0"]}))["NodeNames"] == []
    await daemon.put(node_topology("node-0", "0-7"))
    await until(lambda: "berthd.io/woken-at" in daemon.objects("pods")["default/p"]["metadata"].get("annotations", {}))


async def test_a_standby_passes_binds_to_the_leader_or_refuses_them(daemon):
    await daemon.put(guest("p", 1))
    async with (
        embedded_daemon() as alone,
        embedded_daemon(f'[extender]\npeers = ["{alone.url}", "{daemon.url}"]') as standby,
    ):
        for each in (alone, standby):
            each.hub.gate.close()
        assert "standby" in await bind(alone, "p", "node-0")
        assert (await call(alone, "filter", {"Pod": pod("q"), "NodeNames": ["n"]}))["NodeNames"] == ["n"]
        assert await bind(standby, "p", "node-0") == ""
    assert daemon.bound() == {"default/p": "node-0"}


@pytest.mark.parametrize(
    ("verb", "body"), [("filter", {"Pod": None}), ("prioritize", {}), ("bind", {}), ("preempt", [])]
)
async def test_bad_bodies_get_400(daemon, verb, body):
    async with daemon.http.post(f"/kube/{verb}", json=body) as reply:
        assert reply.status == 400


async def test_a_pod_that_is_too_costly_fails_alone(daemon, monkeypatch):
    monkeypatch.setattr("berthd.actors.pacing._SLICE_SECONDS", 0)  # Every checkpoint pauses, so pauses count work.
    monkeypatch.setattr("berthd.web.extender.paced._MAX_PAUSES", 100)
    terms = [{"matchExpressions": [{"key": "n", "operator": "In", "values": [f"v{i}"]}]} for i in range(1000)]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    costly = pod("costly", affinity={"nodeAffinity": required})
    async with daemon.http.post("/kube/filter", json={"Pod": costly, "NodeNames": ["node-0"]}) as reply:
        assert reply.status == 503 and "too many terms" in await reply.text()
    assert (await call(daemon, "filter", {"Pod": pod("p"), "NodeNames": ["node-0"]}))["NodeNames"] == ["node-0"]
    for subject, is_refused in ((costly, True), (pod("p"), False)):
        async with daemon.http.post("/predicate", json={"task": {"Pod": subject}, "node": {"Name": "node-0"}}) as reply:
            assert ("in time" in (await reply.json()).get("errorMessage", "")) == is_refused
