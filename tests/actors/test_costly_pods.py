"""No object holds the loop, and a pod that is costly to evaluate is the one that waits."""

import gc
import json
import random
import weakref
from contextlib import suppress

import anyio
import pytest

from berthd.actors.messages import WAITING
from berthd.actors.pacing import Pacer
from berthd.decide import fit
from berthd.model.formats.manifests import manifests_in
from berthd.model.pausing import checkpoint
from tests.support.embedded import embedded_daemon, until
from tests.support.large_objects import MAKERS, busy_cluster
from tests.support.objects import node, pod
from tests.support.topology import GPU, cpus_of, node_topology
from tests.support.work import counting_turns

MAX_CALLS_PER_TURN = 60_000
"""About 20 ms of work."""


def manifests(*objects):
    return manifests_in(json.dumps(objects), "test")


def is_decided(daemon, name):
    known = daemon.hub.snapshot.pod(f"default/{name}")
    return known and (known.node or known.uid in daemon.hub.read(WAITING))


@pytest.mark.parametrize("seed", range(3))
async def test_large_objects_never_hold_the_loop(seed):
    """The three seeds share out the kinds of object. Each pod is pending, or running beside the others, or both."""
    kinds = sorted(MAKERS)[seed::3]
    rng, objects, pending = random.Random(seed), [], []
    for number, kind in enumerate(rng.sample(kinds, len(kinds))):
        objects += MAKERS[kind](rng.randint(200, 500), f"odd-{number}", priority=rng.choice([-1, 0, 10]))
        pending.append(f"odd-{number}")
        if rng.random() < 0.5:
            objects += MAKERS[kind](rng.randint(200, 500), f"running-{number}", on=f"n{rng.randrange(20)}")
    arriving = manifests(*objects, pod("plain", "10m", priority=20))
    async with embedded_daemon() as daemon:
        await daemon.put(*busy_cluster(20))
        async with counting_turns() as work:
            daemon.hub.cluster.load(arriving)
            await until(lambda: all(is_decided(daemon, name) for name in ("plain", *pending)), 200)
            for path in ("/v1/status", "/v1/pending", "/v1/nodes/n0", f"/v1/pods/default/{rng.choice(pending)}"):
                await daemon.get(path)
        assert "default/plain" in daemon.bound()
        assert not any("internal error" in str(waiting.refusal) for waiting in daemon.hub.read(WAITING).values())
    assert work.longest_turn < MAX_CALLS_PER_TURN


async def test_ranking_nodes_of_eight_zones_does_not_hold_the_loop():
    amounts = {GPU: {"allocatable": "1", "free": "1"}, "memory": {"allocatable": "128Gi", "free": "128Gi"}}
    zones = [{"id": zone, "resources": amounts} for zone in range(8)]
    cluster = [node(f"n{n}", 128, "1Ti", resources={GPU: "8"}) for n in range(300)]
    cluster += [
        node_topology(f"n{n}", f"{n % 60}-{127 - n // 60}", cpus=cpus_of(8, 16), policy="best-effort", zones=zones)
        for n in range(300)
    ]
    trainer = pod("trainer", 20, guaranteed=True, resources={GPU: "2"})
    trainer["spec"]["initContainers"] = [trainer["spec"]["containers"][0] | {"name": "init"}]
    async with embedded_daemon() as daemon:
        await daemon.put(*cluster)
        async with counting_turns() as work:
            await daemon.put(trainer)
            await until(lambda: is_decided(daemon, "trainer"), 200)
    assert work.longest_turn < MAX_CALLS_PER_TURN < work.calls / 2


@pytest.fixture
def endless(monkeypatch):
    """The names of pods whose fit check goes on, pausing as it should, for as long as they are in this set."""
    names, original = set(), fit._Rules.__init__

    def make_rules(rules, session, pod, *others):
        while pod.name in names:
            checkpoint()
        original(rules, session, pod, *others)

    monkeypatch.setattr(fit._Rules, "__init__", make_rules)
    return names


async def test_a_costly_pod_waits_and_others_do_not(endless):
    endless.add("costly")
    async with embedded_daemon() as daemon:
        await daemon.put(node("n"), pod("tenant/costly", priority=100), pod("tenant/plain"), pod("other/plain"))
        await until(lambda: daemon.bound().keys() == {"tenant/plain", "other/plain"})
        assert (await daemon.get("/v1/status"))["pending"]["slowToEvaluate"] == ["tenant/costly"]
        endless.clear()
        await until(lambda: "tenant/costly" in daemon.bound())
        await until(lambda: "slowToEvaluate" not in daemon.hub.status("pending").details)


async def test_a_costly_pod_that_fits_nowhere_is_told_why_and_placed_when_room_comes(endless):
    endless.add("costly")
    async with embedded_daemon() as daemon:
        await daemon.put(node("n", cpu=1), pod("costly", 2), pod("replica", 2))
        await until(lambda: "slowToEvaluate" in daemon.hub.status("pending").details)
        endless.clear()
        await until(lambda: is_decided(daemon, "costly") and is_decided(daemon, "replica"))
        assert "insufficient cpu" in str(daemon.hub.read(WAITING)["default/costly"].refusal)
        await daemon.put(node("larger", cpu=4))
        await until(lambda: len(daemon.bound()) == 2)


async def test_a_costly_pod_may_be_deleted_or_outlive_its_term(endless):
    endless.update(("deleted", "kept"))
    async with embedded_daemon() as daemon:
        await daemon.put(node("n"), pod("a/deleted"), pod("b/kept"))
        await until(lambda: len(daemon.hub.status("pending").details.get("slowToEvaluate", ())) == 2)
        daemon.delete("pods", "a/deleted")
        daemon.hub.gate.close()
        await until(lambda: "slowToEvaluate" not in daemon.hub.status("pending").details)
        endless.clear()
        daemon.hub.gate.open()
        await until(lambda: daemon.bound() == {"b/kept": "n"})


async def test_a_new_pod_passes_a_long_queue_of_hopeless_ones():
    def refusals():
        return daemon.hub.registry.get_sample_value("berthd_decisions_total", {"result": "refused"}) or 0

    hopeless = [pod(f"hopeless-{n}", 2, f"{100 + n}Mi", priority=10) for n in range(3000)]
    async with embedded_daemon() as daemon:
        await daemon.put(node("n", cpu=1))
        daemon.hub.cluster.load(manifests(*hopeless))
        await until(lambda: len(daemon.hub.snapshot.unplaced) == len(hopeless))
        await daemon.put(pod("small"))
        await until(lambda: daemon.hub.snapshot.pod("default/small").node)
        assert refusals() < len(hopeless)
        # Each is tried once: writing its condition does not make it look like another pod.
        await until(lambda: all(pod.unscheduled for pod in daemon.hub.snapshot.unplaced.values()))
        await daemon.hub.wait_for_scheduler()
        assert refusals() == len(hopeless)


async def test_the_pacer_keeps_nothing_of_work_that_ended_failed_or_was_cancelled():
    class Snapshot:
        pass

    def work(snapshot, ending):
        while ending == "cancelled":
            checkpoint()
        return 1 / 0 if ending == "failed" else ending

    pacer, kept = Pacer(), weakref.WeakSet()
    for ending in ("ended", "failed", "cancelled", "ended"):
        kept.add(snapshot := Snapshot())
        with anyio.move_on_after(0.02 if ending == "cancelled" else None), suppress(ZeroDivisionError):
            assert await pacer.call(work, snapshot, ending) == "ended"
    del snapshot
    await anyio.sleep(0.001)  # the task holds its cancellation until it next waits
    gc.collect()
    assert not kept
