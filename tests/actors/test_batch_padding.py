"""A Node never advertises less batch capacity than its pods hold, whatever makes the figure fall."""

import time

import anyio
import pytest

from berthd.cluster.port import Verb, request
from berthd.model.node import NODES
from berthd.model.pod import PODS
from berthd.model.policy.load import parse_policy
from tests.actors.test_batch import offer, push
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node
from tests.support.usage import BATCH_CPU, batch_pod, node_metric

POLICY = '[cluster]\nnode_selector = { pool = "a" }\n'
ON = POLICY + "[batch]\nenable = true\ndegrade_time_minutes = 5\n"


async def patch_node(daemon, metadata):
    await daemon.hub.cluster.send(request(Verb.MERGE_PATCH, NODES, "n", {"metadata": metadata}))


async def spike(daemon):
    await push(daemon, node_metric("n", system=(55, 0)))


async def old_report(daemon):
    await patch_node(daemon, {"annotations": {"node.koordinator.sh/colocation-strategy": '{"degradeTimeMinutes": 1}'}})


async def deselected(daemon):
    await patch_node(daemon, {"labels": {"pool": "b"}})


async def switched_off(daemon):
    daemon.set_policy(parse_policy(POLICY))


@pytest.mark.parametrize(
    ("fall", "figure"), [(spike, 5000), (old_report, None), (deselected, None), (switched_off, None)]
)
async def test_the_node_shows_what_is_held_and_no_new_pod_gets_in(fall, figure):
    async with embedded_daemon(ON) as daemon:
        jobs = [batch_pod(name, 20000) for name in ("first", "second")]
        await daemon.put(node("n", 100, labels={"pool": "a"}), *jobs)
        await push(daemon, node_metric("n", system=(10, 0), at=time.time() - 90))
        await until(lambda: len(daemon.bound()) == 2 and offer(daemon) == 50000)

        await fall(daemon)
        await until(lambda: offer(daemon) == 40000 and daemon.hub.snapshot.state("n").node.padded)
        assert daemon.hub.snapshot.state("n").node.allocatable.get(BATCH_CPU) == figure
        async with daemon.http.get("/v1/nodes/n") as reply:
            explained = (await reply.json())["batch"]
        assert explained["onNode"][BATCH_CPU] == explained["padded"][BATCH_CPU] == 40000

        await daemon.put(batch_pod("late", 10000))
        await daemon.hub.cluster.send(request(Verb.DELETE, PODS, "default/first", {"gracePeriodSeconds": 0}))
        await until(lambda: offer(daemon) == 20000)
        await daemon.hub.cluster.send(request(Verb.DELETE, PODS, "default/second", {"gracePeriodSeconds": 0}))
        await until(lambda: offer(daemon) == figure)
        await anyio.sleep(0.05)
        assert daemon.bound() == {}
        assert "berthd.io/offered" not in daemon.objects("nodes")["n"]["metadata"].get("annotations", {})
