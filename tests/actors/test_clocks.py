"""A time from outside never counts as later than berthd's own clock."""

import time

import pytest

from berthd.actors.messages import WAITING
from berthd.model.formats.times import format_micro_time, format_time
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node, pod
from tests.support.topology import aligned, node_topology
from tests.support.usage import node_metric

YEAR = 365 * 86400


async def deliver(daemon, how, report):
    if how == "watched":
        await daemon.put(report)
        return
    async with daemon.http.post("/v1/metrics", json=report) as reply:
        assert reply.status == 200, await reply.text()
    await daemon.hub.settle()


@pytest.mark.parametrize("how", ["pushed", "watched"])
async def test_a_topology_report_from_the_future_hides_no_later_one(how):
    async with embedded_daemon() as daemon:
        await daemon.put(node("n", 16))
        await deliver(daemon, how, node_topology("n", podUids=[], observedAt=format_micro_time(time.time() + YEAR)))
        assert "in the future; check the node's clock" in daemon.hub.status("cache").problems[0]
        await deliver(
            daemon, "pushed", node_topology("n", "0-1", podUids=[], observedAt=format_micro_time(time.time()))
        )
        await daemon.put(aligned("p", 6))
        [waiting] = await until(lambda: list(daemon.hub.read(WAITING).values()))
        assert "TopologyAffinityError" in str(waiting.refusal)
        assert daemon.hub.status("cache").problems == ()


@pytest.mark.parametrize("how", ["pushed", "watched"])
async def test_usage_from_the_future_ages_from_its_arrival_and_hides_nothing(how):
    async with embedded_daemon() as daemon:
        await daemon.put(node("n"))
        await deliver(daemon, how, node_metric("n", total=(1, "1Gi"), at=time.time() + 3000))
        first = daemon.hub.snapshot.state("n").usage
        assert first.updated_at <= time.time()
        await deliver(daemon, "pushed", node_metric("n", total=(7, "1Gi")))
        assert daemon.hub.snapshot.state("n").usage.total != first.total


async def test_a_pod_from_the_future_is_as_old_as_berthd_has_known_it():
    meta = {"creationTimestamp": format_time(time.time() + YEAR)}
    async with embedded_daemon() as daemon:
        await daemon.put(pod("p", meta=meta))
        created_at = daemon.hub.snapshot.pod("default/p").created_at
        await daemon.put(pod("p", meta=meta | {"labels": {"changed": "yes"}}))
        assert daemon.hub.snapshot.pod("default/p").created_at == created_at <= time.time()
