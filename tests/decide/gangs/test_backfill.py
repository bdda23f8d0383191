"""Which nodes a blocked gang reserves, and who may use them meanwhile."""

import pytest

from berthd.decide.granting import grant
from berthd.decide.placement.reservations import Patience, can_come_true, plan_reservation
from berthd.explain.plan import finish
from berthd.model.formats.times import format_time
from berthd.model.pod import RESERVED_CONDITION
from tests.support.gangs import REQUIRED, annotated, members, pod_affinity
from tests.support.job_stream import Simulation, jobs
from tests.support.objects import node
from tests.support.planning import NOW, placed, plan_of, session_of
from tests.support.queues import member, pod_group, policy_with, queue, tenant, why_pending

MAX_EXEC_TIME = "kueue.x-k8s.io/max-exec-time-seconds"


def running(name, host, cpu, ends_in=None, queue=None, **more):
    """A pod that started 100 s ago. `ends_in` includes its grace period of 30 s."""
    made = tenant(name, queue, cpu, on=host, activeDeadlineSeconds=ends_in and ends_in + 70, **more)
    made["status"]["startTime"] = format_time(NOW - 100)
    return made


def in_job(pod, started_ago=0, labels=None, **spec):
    name = pod["metadata"]["name"]
    pod["metadata"]["ownerReferences"] = [{"kind": "Job", "name": name, "uid": name, "controller": True}]
    metadata = {"name": name, "namespace": "default", "uid": name, "labels": labels}
    status = {"startTime": format_time(NOW - started_ago)}
    return [pod, {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec, "status": status}]


def reserved(plan):
    return [(entry["nodes"], entry["expectedStart"]) for entry in plan.get("reservations", ())]


def gang(count=2, cpu=6, **more):
    return [pod_group("g", count), *members("g", count, cpu, **more)]


BLOCKED = [node("a"), node("b"), running("x", "a", 4, 600), running("y", "b", 4, 300), *gang()]
"""Each node has 4 CPUs free now, and 2 once the gang has started in 600 s."""


def test_a_gang_reserves_the_nodes_that_are_free_soonest():
    pods = [
        running(f"on-{host}", host, 8, ends_in) for host, ends_in in zip("abcd", (900, 200, None, 500), strict=True)
    ]
    assert reserved(plan_of([*map(node, "abcd"), *pods, *gang()])) == [(["b", "d"], format_time(NOW + 500))]


def test_a_reservation_keeps_to_one_rack():
    nodes = [node(name, labels={"rack": name[0]}) for name in ("a1", "a2", "b1", "b2")]
    pods = [running(f"on-{host}", host, 8, at) for host, at in (("a1", 100), ("a2", 900), ("b1", 200), ("b2", 500))]
    waiting = [pod_group("g", 2), *annotated(members("g", 2, 6), {REQUIRED: "rack"})]
    assert reserved(plan_of([*nodes, *pods, *waiting])) == [(["b1", "b2"], format_time(NOW + 500))]


@pytest.mark.parametrize(
    ("objects", "is_placed"),
    [
        pytest.param([tenant("new", cpu=4, age=1)], False, id="no deadline"),
        pytest.param([tenant("new", cpu=2, age=1)], True, id="what the gang leaves over"),
        pytest.param([tenant("new", cpu=4, age=1, activeDeadlineSeconds=500)], True, id="ends in time"),
        pytest.param([tenant("new", cpu=4, age=1, activeDeadlineSeconds=590)], False, id="not with its grace period"),
        pytest.param([tenant("new", cpu=4, age=1, labels={MAX_EXEC_TIME: "500"})], True, id="Kueue's time on the pod"),
        pytest.param(in_job(tenant("new", cpu=4, age=1), activeDeadlineSeconds=500), True, id="its Job's deadline"),
        pytest.param(in_job(tenant("new", cpu=4, age=1), activeDeadlineSeconds=900), False, id="its Job's is too late"),
        pytest.param(
            in_job(tenant("new", cpu=4, age=1), 400, activeDeadlineSeconds=900), True, id="counted from its start"
        ),
        pytest.param(in_job(tenant("new", cpu=4, age=1), labels={MAX_EXEC_TIME: "500"}), True, id="Kueue's on the Job"),
        pytest.param([pod_group("new", 2), *members("new", 2, 4, age=1)], False, id="a gang with no deadline"),
        pytest.param(
            [pod_group("new", 2), *members("new", 2, 4, age=1, activeDeadlineSeconds=99)], True, id="a short gang"
        ),
        pytest.param(
            [pod_group("new", 40), *members("new", 40, "100m", age=1)], True, id="a large gang in what is left"
        ),
        pytest.param([pod_group("new", 41), *members("new", 41, "100m", age=1)], False, id="and one member more"),
    ],
)
def test_backfill(objects, is_placed):
    plan = plan_of([*BLOCKED, *objects])
    assert bool(placed(plan)) == is_placed
    assert is_placed or all("set aside" in why for name, why in why_pending(plan).items() if name.startswith("new"))


def test_pods_without_deadlines_share_what_is_left_over():
    assert len(placed(plan_of([*BLOCKED, *(tenant(f"new{n}", age=1) for n in range(8))]))) == 4


def test_a_pod_that_the_gang_would_shun_stays_out():
    waiting = gang(affinity=pod_affinity("podAntiAffinity", "kubernetes.io/hostname", app="noisy"))
    late = [tenant("noisy", age=1, labels={"app": "noisy"}), tenant("quiet", age=1)]
    assert set(placed(plan_of([*BLOCKED[:4], *waiting, *late]))) == {"quiet"}


def test_the_reservation_also_keeps_headroom_under_a_maximum():
    policy = policy_with(queue("a", None, 8), queue("b"))
    objects = [node("n", 64), running("x", "n", 4, 600, "a"), pod_group("g", 2, queue="a"), *members("g", 2, 3)]
    late = [tenant("large", "a", 3, age=3), tenant("small", "a", 2, age=2), tenant("other", "b", 3, age=1)]
    assert set(placed(plan_of([*objects, *late], policy))) == {"small", "other"}


@pytest.mark.parametrize(
    ("used", "ends_in", "admitted"),
    [
        pytest.param(4, None, {"other"}, id="its queue is full, and nobody knows for how long"),
        pytest.param(4, 60, {"other"}, id="its queue frees the room in time"),
        pytest.param(2, None, set(), id="it waits for the node alone"),
    ],
)
def test_a_gang_above_its_maximum_keeps_no_idle_room_from_other_queues(used, ends_in, admitted):
    policy = policy_with(queue("a", None, 8), queue("b"))
    waiting = recorded([pod_group("g", 2, queue="a"), *members("g", 2, 3)])
    objects = [node("n", 12), running("x", "n", used, ends_in, "a"), running("y", "n", 7 - used, None, "b"), *waiting]
    plan = plan_of([*objects, tenant("own", "a", 3, age=2), tenant("other", "b", 3, age=1)], policy)
    assert reserved(plan) and set(placed(plan)) == admitted


def recorded(objects):
    objects[1]["status"] = {"conditions": [{"type": RESERVED_CONDITION, "status": "True"}]}
    return objects


def test_a_recorded_reservation_is_restored_and_yields_to_a_higher_priority():
    objects = [node("a"), node("b"), running("x", "a", 4, owner="web"), running("y", "b", 4), *recorded(gang())]
    plan = plan_of([*objects, tenant("older", cpu=3, age=999), tenant("urgent", cpu=3, age=1, priority=1)])
    assert reserved(plan) == [(["a", "b"], None)] and set(placed(plan)) == {"urgent"}


@pytest.mark.parametrize(
    ("waiting", "policy"),
    [
        pytest.param(gang(age=29), "", id="too young"),
        pytest.param(gang(3), "", id="it could never fit"),
        pytest.param(gang(), "[queues]\nstarvation_hold = 0", id="switched off"),
        pytest.param([*gang()[:2], member("g1", "g", 6, schedulingGates=[{"name": "kueue"}])], "", id="gated"),
    ],
)
def test_nothing_is_reserved(waiting, policy):
    assert reserved(plan_of([*BLOCKED[:4], *waiting], policy)) == []


@pytest.mark.parametrize(
    ("later", "holds"),
    [
        pytest.param([tenant("x", cpu=4, on="a", activeDeadlineSeconds=600)], True, id="a pod has yet to start"),
        pytest.param([running("x", "a", 4, 900)], False, id="it started too late"),
        pytest.param([running("x", "a", 4, 100), tenant("urgent", cpu=3, on="a")], False, id="the room was taken"),
    ],
)
def test_whether_a_reservation_can_still_come_true(later, holds):
    waiting = [node("a"), *gang(2, 3)]
    session = session_of([*waiting, tenant("x", cpu=4, on="a", activeDeadlineSeconds=600)])
    grant(session, finish(plan_reservation(session, session.snapshot.pod("default/g0"), Patience.DEADLINES, 60)))
    assert can_come_true(session_of([*waiting, *later], now=NOW + 10), session.lent) == holds


def test_in_a_stream_every_gang_starts_by_the_time_first_promised():
    run, in_order = (Simulation(jobs(1, 70, 8), 8, in_order=in_order).run() for in_order in (False, True))
    promised = [job for job in run.jobs.values() if job.promised_at]
    assert sum(job.pods > 1 for job in promised) >= 5 and all(job.started_at <= job.promised_at for job in promised)
    assert all(job.started_at for job in run.jobs.values()) and run.utilization() > in_order.utilization()
