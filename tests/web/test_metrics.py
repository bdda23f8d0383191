"""The series of queues, gangs and devices."""

import anyio
import pytest
from prometheus_client import CollectorRegistry, Counter

from berthd.actors.health import QueueSeries
from berthd.explain.devices import DeviceCounts, count_devices
from berthd.explain.gauges import MAX_QUEUES, MAX_RESOURCES, gauges_of
from berthd.explain.plan import finish, place_pending
from tests.support.embedded import until
from tests.support.objects import node, pod
from tests.support.planning import session_of
from tests.support.queues import member, pod_group, policy_with, queue, queued_daemon, tenant

GPU = "nvidia.com/gpu"


def gpu_node(name="n1", gpus=8, cpu=32, **more):
    return node(name, cpu, "512Gi", resources={GPU: str(gpus)}, **more)


def gpu_pod(name, gpus, cpu=1, **more):
    return pod(name, cpu, resources={GPU: str(gpus)}, **more)


@pytest.mark.parametrize(
    ("objects", "counts"),
    [
        pytest.param([gpu_node()], (8, 0, 8, 0), id="no pod wants them"),
        pytest.param([gpu_node(), gpu_pod("a", 2, 4, on="n1")], (8, 2, 6, 0), id="more such pods would fill the node"),
        pytest.param([gpu_node(), gpu_pod("a", 2, 16, on="n1")], (8, 2, 6, 4), id="the CPUs run out first"),
        pytest.param([gpu_node(), gpu_pod("a", 5, on="n1"), gpu_pod("b", 4)], (8, 5, 3, 3), id="too few for any pod"),
        pytest.param([gpu_node(), gpu_pod("a", 5, on="n1"), gpu_pod("b", 2)], (8, 5, 3, 1), id="a smaller pod waits"),
        pytest.param([gpu_node(), pod("a", 32, on="n1"), gpu_pod("b", 1)], (8, 0, 8, 8), id="a CPU pod has the node"),
        pytest.param([gpu_node(unschedulable=True)], (8, 0, 8, 8), id="a cordoned node"),
        pytest.param([gpu_node(), gpu_pod("a", 16)], (8, 0, 8, 0), id="a pod that never fits strands nothing"),
        pytest.param(
            [gpu_node(), gpu_pod("a", 5, on="n1"), gpu_pod("b", 1, nodeSelector={"pool": "other"})],
            (8, 5, 3, 3),
            id="the small pod is for another pool",
        ),
        pytest.param([gpu_node(gpus=1), gpu_pod("a", 2, on="n1")], (1, 2, 0, 0), id="a GPU has failed under its pod"),
    ],
)
def test_idle_and_stranded_devices(objects, counts):
    assert count_devices(session_of(objects), [GPU]) == {GPU: DeviceCounts(*counts)}


def test_only_the_managed_nodes_devices_count():
    session = session_of([gpu_node(labels={"pool": "a"}), gpu_node("n2")], '[cluster]\nnode_selector = {pool = "a"}')
    assert gauges_of(session, {})["devices_allocatable"] == {(GPU,): 8}


def test_a_queue_has_its_figures_and_says_why_its_pods_wait():
    teams = queue("ml", children=[queue("a", {"vcore": 4, GPU: 2}, {GPU: 6}), queue("b")])
    objects = [
        gpu_node(),
        tenant("running", "ml.a", "1500m", on="n1", resources={GPU: "6"}),
        tenant("capped", "ml.a", resources={GPU: "1"}, age=50),
        pod_group("job", 2),
        *(member(f"job-{i}", "job", queue="ml.b", resources={GPU: "2"}, age=100 + i) for i in range(2)),
        pod("others", schedulerName="default-scheduler"),
    ]
    session = session_of(objects, policy_with(teams, placementrules=[{"name": "provided"}]))
    _, refused = finish(place_pending(session.fork()))
    samples = gauges_of(session, {waiting.pod.uid: waiting for waiting in refused})
    amounts = ("used", "pending", "guaranteed", "maximum")
    assert [samples[f"queue_{name}"].get(("root.ml.a", GPU)) for name in amounts] == [6, 1, 2, 6]
    assert [samples[f"queue_{name}"].get(("root.ml.a", "cpu")) for name in amounts] == [1.5, 1, 4, None]
    assert {labels: count for labels, count in samples["queue_refused_pods"].items() if labels[0] != "root"} == {
        ("root.ml.a", "QueueFull", GPU): 1,
        ("root.ml.b", "Unschedulable", GPU): 2,
        ("root.ml", "QueueFull", GPU): 1,
        ("root.ml", "Unschedulable", GPU): 2,
    }
    waits = ("pending_pods", "oldest_pending_seconds", "waiting_gangs", "oldest_gang_seconds")
    assert [samples[f"queue_{name}"]["root",] for name in waits] == [3, 101, 1, 101]
    assert [samples[f"queue_{name}"]["root.ml.a",] for name in waits] == [1, 50, 0, 0]
    assert samples["queue_pending_pods"]["(none)",] == 0


def test_tenants_cannot_make_series_without_end():
    policy = policy_with(queue("idle"), placementrules=[{"name": "provided", "create": True}])
    offered = {f"example.com/d{i}": "1" for i in range(40)}
    pods = [
        tenant(f"p{i}", f"q{i}", memory="1Gi", resources={f"example.com/d{i}": "1"}) for i in range(MAX_QUEUES + 50)
    ]
    session = session_of([node("n1", resources=offered), *pods], policy)
    samples = gauges_of(session, {})
    assert len({path for path, _ in samples["queue_pending"]}) == MAX_QUEUES
    assert len({resource for _, resource in samples["queue_pending"]}) == MAX_RESOURCES
    assert samples["queues_left_out"] == {(): 52} and ("root.idle",) not in samples["queue_pending_pods"]
    assert samples["queue_pending_pods"]["root",] == len(pods)

    registry = CollectorRegistry()
    series = QueueSeries(Counter("evictions", "", ["queue"], registry=registry))
    for leaf in policy_with(*(queue(f"q{i}") for i in range(MAX_QUEUES + 50))).queue_file.queues.values():
        series.of(None).inc()
        series.of(leaf).inc()
    counts = [sample.value for sample in next(registry.collect()).samples if sample.name == "evictions_total"]
    assert len(counts) == MAX_QUEUES and max(counts) > MAX_QUEUES + 50, "the series that is in use stays"


@pytest.mark.anyio
async def test_the_daemon_counts_a_gangs_wait_once_and_a_victim_in_its_own_queue(tmp_path):
    async with queued_daemon(tmp_path, queue("a", 2), queue("b", 4), delay="1ms") as daemon:

        async def shows(*lines):
            with anyio.fail_after(30):
                while set(lines) - set((await (await daemon.http.get("/metrics")).text()).splitlines()):
                    await anyio.sleep(0.02)

        await daemon.put(node("n1"), pod_group("job", 2), *(member(f"job-{i}", "job", queue="a") for i in range(2)))
        await until(lambda: len(daemon.bound()) == 2)
        await daemon.put(member("job-extra", "job", queue="a"), tenant("large", "a", 5))
        await shows(
            'berthd_queue_wait_seconds_count{queue="root.a"} 4.0',
            'berthd_queue_gang_wait_seconds_count{queue="root.a"} 1.0',
            'berthd_queue_used{queue="root.a",resource="cpu"} 8.0',
        )
        await daemon.put(tenant("owner", "b", 4))
        await shows(
            'berthd_queue_evictions_total{cause="queue",queue="root.a"} 1.0',
            'berthd_queue_used{queue="root.b",resource="cpu"} 4.0',
        )
