import json
import re
import time

import pytest
import yaml

from berthd.web.ingest import MAX_UNKNOWN_NODES
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node, pod
from tests.support.usage import BATCH_CPU, BATCH_MEMORY, GI, batch_pod, node_metric, zones_report


async def post(daemon, body):
    data = body if isinstance(body, bytes | str) else json.dumps(body)
    async with daemon.http.post("/v1/metrics", data=data) as reply:
        return reply.status, await reply.json()


def listed(*items):
    return {"apiVersion": "v1", "kind": "List", "items": list(items)}


def with_cpu(literal, dump=json.dumps):
    return (
        dump(listed(node_metric("n"), node_metric("m", {"a": ("MARK", 0)})))
        .replace('"MARK"', "MARK")
        .replace("MARK", literal)
    )


async def test_usage_and_topology_are_taken_however_they_are_sent():
    both = listed(node_metric("n"), zones_report("n", (4, "16Gi")))
    async with embedded_daemon() as daemon:
        assert await post(daemon, yaml.safe_dump(both).encode("utf-16")) == (200, {"accepted": 2})
        await daemon.put(node("n"))
        state = daemon.hub.snapshot.state("n")
        assert (state.usage.node, len(state.reports)) == ("n", 1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        pytest.param(with_cpu('"-1"'), "item 2: NodeMetric m: status.podsMetric of 'default/a': cpu: '-1' is negative"),
        pytest.param(with_cpu('"NaN"'), "not a quantity"),
        pytest.param(with_cpu("NaN"), "request body"),
        pytest.param(with_cpu("Infinity"), "request body"),
        pytest.param(with_cpu("1e999"), "request body"),
        pytest.param(with_cpu(".inf", yaml.safe_dump), "request body"),
        pytest.param(listed(node_metric("n"), node_metric("m", at=time.time() + 86400)), "item 2.*in the future"),
        pytest.param(listed(node_metric("n"), node_metric("m", updateTime="noon")), "RFC 3339"),
        pytest.param(listed(node_metric("n"), node("m")), "'Node' is not one of NodeMetric"),
        pytest.param(listed(node_metric("n"), {"kind": "NodeMetric"}), "no metadata.name"),
        pytest.param(json.dumps(node_metric("n"))[:-5], "invalid JSON"),
        pytest.param(yaml.safe_dump(node_metric("n")) + "#" * (1 << 20), "must be one JSON document"),
        pytest.param("", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
async def test_a_bad_request_changes_nothing(body, message):
    async with embedded_daemon() as daemon:
        await daemon.put(node("n"))
        status, reply = await post(daemon, body)
        await daemon.hub.settle()
        assert (status, daemon.hub.snapshot.state("n").usage) == (400, None)
        assert re.search(message, reply["error"])


async def test_the_reply_tells_the_agent_what_to_enforce():
    open_ended = batch_pod("open", 500, on="n")
    open_ended["spec"]["containers"].append({"name": "proxy", "resources": {"limits": {BATCH_MEMORY: "1Gi"}}})
    pods = [batch_pod("job", 1500, "2Gi", on="n"), open_ended, pod("web", on="n"), pod("dns", None, None, on="n")]
    policy = "[batch]\nenable = true\nmetric_report_interval_seconds = 10\n[relief]\nsuppress_cpu_percent = 65"
    async with embedded_daemon(policy) as daemon:
        await daemon.put(node("n", resources={BATCH_CPU: "9000", BATCH_MEMORY: "9Gi"}), node("m"), *pods)
        orders = (await post(daemon, node_metric("n")))[1]["orders"]
        limits = {
            each["name"]: (each["cpuRequestMilli"], each.get("cpuLimitMilli"), each.get("memoryLimitBytes"))
            for each in orders.pop("batchPods")
        }
        assert limits == {"job": (1500, 1500, 2 * GI), "open": (500, None, 2 * GI)}
        assert orders == {"reportIntervalSeconds": 10, "windowSeconds": 300, "suppressCpuPercent": 65}
        assert await post(daemon, listed(node_metric("n"), node_metric("m"))) == (200, {"accepted": 2})


async def test_no_report_of_a_burst_is_lost():
    names = [f"n{i}" for i in range(700)]
    async with embedded_daemon() as daemon:
        await daemon.put(*map(node, names))
        for body in [*map(node_metric, names[:100]), listed(*map(node_metric, names[100:]))]:
            assert (await post(daemon, body))[0] == 200
        await until(lambda: all(state.usage for state in daemon.hub.snapshot.states))


async def test_reports_for_unknown_nodes_are_limited():
    strangers = ({"kind": "NodeMetric", "metadata": {"name": f"x{i}"}} for i in range(MAX_UNKNOWN_NODES + 1))
    async with embedded_daemon() as daemon:
        status, reply = await post(daemon, listed(*strangers))
        assert (status, len(daemon.hub.snapshot.facts.unknown_nodes)) == (503, 0)
        assert "not in the cluster" in reply["error"]


async def test_a_topology_that_only_repeats_itself_wakes_nobody():
    def topology(second, free="0-1", **listing):
        cpus = [{"id": i, "core": i} for i in range(2)]
        spec = {"cpus": cpus, "freeCpus": free, "observedAt": f"2026-01-15T12:00:{second:02}Z", **listing}
        return {"apiVersion": "berthd.io/v1alpha1", "kind": "NodeTopology", "metadata": {"name": "n"}, "spec": spec}

    async with embedded_daemon() as daemon:
        await daemon.put(node("n"))

        async def held_after(report):
            assert (await post(daemon, report))[0] == 200
            await daemon.hub.settle()
            return daemon.hub.snapshot.state("n").reports["nodetopologies.berthd.io"].written_at % 60

        reports = [topology(second, podUids=[]) for second in (1, 2)] + [topology(3, "0", podUids=[])]
        assert [await held_after(each) for each in (*reports, topology(4), topology(5))] == [1, 1, 3, 4, 5]
        await held_after(topology(6, podUids=[]))
        await daemon.put(topology(7, "1", podUids=[]))
        assert await held_after(topology(8, podUids=[])) == 8
        assert (await post(daemon, topology(99, podUids=[])))[0] == 400


async def test_a_dry_run_has_the_agent_limit_nothing():
    async with embedded_daemon("[batch]\nenable = true\n[relief]\nsuppress_cpu_percent = 65", dry_run=True) as daemon:
        await daemon.put(node("n"), batch_pod("job", on="n"))
        orders = (await post(daemon, node_metric("n")))[1]["orders"]
        assert not orders.get("batchPods") and "suppressCpuPercent" not in orders
