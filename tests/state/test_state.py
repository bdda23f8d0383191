"""The cache, holds and sessions."""

import json
import random

import pytest

from berthd.decide.filters.room import room
from berthd.decide.fit import fit_for
from berthd.model.batch.usage import NODE_METRICS
from berthd.model.node import NODES
from berthd.model.pod import PODS
from berthd.model.policy.load import parse_policy
from berthd.model.topology import NODE_TOPOLOGIES
from berthd.state.cache import Cache
from berthd.state.holds import Holds
from berthd.state.session import Session
from berthd.state.snapshot import Hold
from berthd.state.store import Store
from berthd.state.views import Memo, PodIndex
from tests.support.objects import node, pod
from tests.support.planning import NOW
from tests.support.topology import aligned, node_topology
from tests.support.usage import BATCH_CPU, BATCH_MEMORY, batch_pod, node_metric

POLICY = parse_policy("")


def read(manifest):
    return {"Node": NODES, "Pod": PODS}[manifest["kind"]].read(json.dumps(manifest).encode())


def put(cache, manifest):
    value = read(manifest)
    cache.put(*((PODS, value.key) if manifest["kind"] == "Pod" else (NODES, value.name)), value)
    return value


def charged_cpus(snapshot):
    return {state.node.name: state.requested.get("cpu", 0) // 1000 for state in snapshot.states}


def test_a_ghost_keeps_its_accounts_and_is_never_listed():
    cache, holds = Cache(), Holds()
    put(cache, pod("p", 2, on="n"))
    early = holds.publish(cache.publish(0), 0)
    put(cache, node("n"))
    live = holds.publish(cache.publish(0), 0)
    cache.put(NODES, "n", None)
    late = holds.publish(cache.publish(0), 0)
    cache.put(PODS, "default/p", None)
    assert [charged_cpus(each) for each in (early, live, late)] == [{}, {"n": 2}, {}]
    assert [list(each.unknown_nodes) for each in (early.facts, live.facts, late.facts, cache.publish(0))] == [
        ["n"],
        [],
        ["n"],
        [],
    ]


def test_a_held_pod_is_charged_once_until_the_facts_show_it_and_a_failure_gives_its_room_back():
    cache, holds = Cache(), Holds()
    put(cache, node("n"))
    pods = [put(cache, pod(name, cpu)) for name, cpu in (("binds", 1), ("fails", 2), ("deleted", 4))]
    holds.publish(cache.publish(0), 0)
    for each in pods:
        holds.take(Hold(each.placed_on("n")))
    held = holds.publish(cache.publish(0), 0)
    put(cache, pod("binds", 1, on="n"))
    cache.put(PODS, "default/deleted", None)
    holds.fail("default/fails", "403", 0)
    after = holds.publish(cache.publish(0), 0)
    assert (charged_cpus(held), list(held.unplaced)) == ({"n": 7}, [])
    assert (charged_cpus(after), list(after.unplaced), after.holds) == ({"n": 1}, ["default/fails"], {})


class Uids(PodIndex):
    def __init__(self):
        super().__init__()
        self.uids = set()

    def count(self, pod, times):
        (self.uids.add if times > 0 else self.uids.remove)(pod.uid)


@pytest.mark.parametrize("seed", range(10))
def test_any_order_of_changes_gives_the_sums_and_views_of_a_fresh_start(seed):
    draw, cache, holds, memo = random.Random(seed), Cache(), Holds(), Memo()
    nodes, pods, history = set(), {}, []
    for step in range(300):
        name, host = f"p{draw.randrange(30)}", f"n{draw.randrange(6)}"
        match draw.randrange(6):
            case 0:
                nodes.add(put(cache, node(host, cpu=100, labels={"step": str(step)})).name)
            case 1:
                nodes.discard(host)
                cache.put(NODES, host, None)
            case 2:
                pods.pop(name, None)
                cache.put(PODS, f"default/{name}", None)
            case _:
                uid = {"uid": f"{name}-{host}-{draw.randrange(2)}"}
                pods[name] = put(cache, pod(name, draw.randint(1, 3), on=draw.choice([host, host, None]), meta=uid))
        if draw.random() < 0.5:
            placed = [each for each in pods.values() if each.node in nodes]
            history.append((holds.publish(cache.publish(0), 0), sorted(nodes), placed))
    draw.shuffle(history)  # old snapshots have not changed, and one memo may follow them in any order
    for snapshot, names, placed in history:
        session = Session(snapshot, POLICY, 0, memo)
        with session.trial():
            for each in placed[::2]:
                session.remove(each)
            assert session.view(Uids, Uids).uids == {each.uid for each in placed[1::2]}
        free = [100_000 - sum(each.shape.requests["cpu"] for each in placed if each.node == name) for name in names]
        assert (list(session.table.names), room(session, "cpu").free.tolist()) == (names, free)
        assert session.view(Uids, Uids).uids == {each.uid for each in placed}


@pytest.mark.parametrize("seed", range(3))
def test_views_that_skip_usage_reports_change_no_verdict_and_no_score(seed):
    draw, cache, holds, memo = random.Random(seed), Cache(), Holds(), Memo()
    policy, hosts = parse_policy("[batch]\nenable = true\n[load_aware]\nenable = true"), ["a", "b", "c"]
    for host in hosts:
        made = node(host, 16)
        made["status"]["allocatable"] |= {BATCH_CPU: "4000", BATCH_MEMORY: "8Gi"}
        put(cache, made)
        cache.put(NODE_TOPOLOGIES, host, NODE_TOPOLOGIES.read(json.dumps(node_topology(host)).encode()))
    asking = [put(cache, made) for made in (pod("plain", 3), aligned("pinned", 6), batch_pod("job"))]
    read_rows, outcomes = [], set()

    def verdicts(session):
        fits = [fit_for(session, each) for each in asking]
        scores = [{name: list(points) for name, points in fit.scores(session.table.all_rows).items()} for fit in fits]
        return [fit.fitting() for fit in fits], scores

    for step in range(100):
        host, is_report = draw.choice(hosts), draw.random() < 0.7
        if is_report:
            report = node_metric(host, system=(draw.randrange(16), "1Gi"), at=NOW - draw.choice((0, 0, 3600)))
            cache.put(NODE_METRICS, host, NODE_METRICS.read(json.dumps(report).encode()))
        else:
            put(cache, aligned(f"p{draw.randrange(6)}", draw.randint(1, 4), on=host, meta={"uid": str(step)}))
        snapshot = holds.publish(cache.publish(NOW), NOW)
        session = Session(snapshot, policy, NOW, memo)
        found = verdicts(session)
        assert found == verdicts(Session(snapshot, policy, NOW))
        outcomes.add(str(found[0]))
        read_rows.clear()
        session.column("rows read", lambda state: read_rows.append(state) or 0, ignores_use=True)
        assert bool(read_rows) == (step == 0 or not is_report)
    assert len(outcomes) > 5


def test_versions_of_a_store_know_what_changed():
    store = Store()
    for number in range(1000):
        store.put(str(number), [number])
    before = store.publish()
    for key, value in (("1", None), ("2", [0]), ("new", [0]), ("never there", None)):
        store.put(key, value)
    assert sorted(store.publish().changed_since(before)) == ["1", "2", "new"]
    assert (len(before), before["1"], len(store.publish())) == (1000, [1], 1000)
