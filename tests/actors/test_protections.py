"""Each protection against each cause of eviction: in `plan`, in the allocator, and through the whole daemon."""

import copy

import pytest

from berthd.actors.messages import DECLINED
from berthd.decide.granting import Granted, grant
from berthd.decide.preemption.extender import allowed_victims, victims_refusal
from berthd.decide.steps import Cause, Evict, Reserve
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node
from tests.support.planning import NOW, plan_of, session_of
from tests.support.queues import budget, member, pod_group, policy_with, preempted, queue, queues_yaml, tenant

QUEUES = (queue("a", 2), queue("b"), queue("shielded", preemption_policy="disabled"), queue("owed", 8))


def daemon_set(made):
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "ds", "uid": "uid-ds", "controller": True}
    field = {"key": "metadata.name", "operator": "In", "values": ["n"]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchFields": [field]}]}}
    made["metadata"]["ownerReferences"], made["spec"]["affinity"] = [owner], {"nodeAffinity": required}
    return made


def marked(where, key, value):
    return lambda made: made["metadata"][where].update({key: value})


MARKS = {
    "none": lambda made: None,
    "static": marked("annotations", "kubernetes.io/config.mirror", "x"),
    "daemon set": daemon_set,
    "budget": marked("labels", "guarded", "yes"),
    "disabled": marked("labels", "queue", "root.shielded"),
    "guarantee": marked("labels", "queue", "root.owed"),
    "volcano": marked("annotations", "volcano.sh/preemptable", "false"),
    "volcano label": marked("labels", "volcano.sh/preemptable", "0"),
    "koordinator": marked("labels", "quota.scheduling.koordinator.sh/preemptible", "false"),
    "koordinator gang": marked("labels", "scheduling.koordinator.sh/disable-preemptible", "true"),
    "foreign": lambda made: made["spec"].update(schedulerName="default-scheduler"),
    "do not move": marked("annotations", "berthd.io/do-not-move", "true"),
}
ALWAYS = {"static", "budget"}
PREEMPTION = {*ALWAYS, "daemon set", "volcano", "volcano label", "koordinator", "koordinator gang"}
SPARED = {
    Cause.PRIORITY: PREEMPTION,
    Cause.QUEUE: {*PREEMPTION, "disabled", "guarantee", "foreign"},
    Cause.GANG_DEADLOCK: {*PREEMPTION, "disabled", "guarantee", "foreign"},
    Cause.DAEMON_SET: {*PREEMPTION, "disabled", "foreign"},
    Cause.SYSTEM_CRITICAL: ALWAYS,
    Cause.EXTENDER: {*PREEMPTION, "disabled", "guarantee"},
    Cause.EXTENDER_SYSTEM_CRITICAL: ALWAYS,
    Cause.RESCHEDULING: {*ALWAYS, "daemon set", "do not move"},
    Cause.PRESSURE: {*ALWAYS, "daemon set"},
    Cause.BATCH_STARVED: {*ALWAYS, "daemon set", "do not move"},
}
FOREIGN = {"schedulerName": "default-scheduler"}
PREEMPTORS = {
    Cause.PRIORITY: tenant("new", priority=9),
    Cause.QUEUE: tenant("new", "a"),
    Cause.GANG_DEADLOCK: member("new", "winner", queue="b"),
    Cause.DAEMON_SET: daemon_set(tenant("new", "b")),
    Cause.SYSTEM_CRITICAL: tenant("kube-system/new", priority=2_000_000_000),
    Cause.EXTENDER: tenant("new", priority=9, **FOREIGN),
    Cause.EXTENDER_SYSTEM_CRITICAL: tenant("kube-system/new", priority=2_000_000_000, **FOREIGN),
}
PLANNED = [Cause.PRIORITY, Cause.QUEUE, Cause.GANG_DEADLOCK, Cause.DAEMON_SET, Cause.SYSTEM_CRITICAL]


def cluster(cause, mark):
    """A full node, on which only `victim` could make room for `new`."""
    objects = [node("n", 1), budget("spent", 0, guarded="yes"), copy.deepcopy(PREEMPTORS.get(cause, tenant("new")))]
    victim = tenant("victim", "b", on="n")
    if cause is Cause.GANG_DEADLOCK:
        victim = member("victim", "loser", queue="b", on="n")
        halves = [member("first", "winner", queue="b", on="n", age=900), member("missing", "loser", queue="b")]
        objects[0] = node("n", 2)
        objects += [*halves, pod_group("winner", 2), pod_group("loser", 2)]
    MARKS[mark](victim)
    return [*objects, victim]


def policy_for(cause):
    return "" if cause is Cause.PRIORITY else policy_with(*QUEUES)


def the_preemptor(session):
    return next(pod for pod in session.snapshot.unplaced.values() if pod.name == "new")


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("cause", Cause)
def test_the_allocator_asks_the_table_whatever_a_planner_submits(cause, mark):
    session = session_of(cluster(cause, mark), policy_for(cause))
    steps = (Evict("default/victim", "uid-victim", cause, ""),)
    if cause in PREEMPTORS:
        new = the_preemptor(session)
        steps += (Reserve(new.key, new.uid, "n", NOW + 60, nominate=True),)
    assert isinstance(grant(session, steps), Granted) == (mark not in SPARED[cause])


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("cause", PLANNED)
def test_plan_shows_each_preemption_with_its_cause(cause, mark):
    planned = plan_of(cluster(cause, mark), policy_for(cause))["preemptions"]
    expected = [] if mark in SPARED[cause] else [(cause.value, ["default/victim"])]
    assert [(entry["cause"], entry["victims"]) for entry in planned] == expected


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("cause", [Cause.EXTENDER, Cause.EXTENDER_SYSTEM_CRITICAL])
def test_the_extenders_ask_the_table(cause, mark):
    session = session_of(cluster(cause, mark), policy_for(cause))
    new, victim = the_preemptor(session), session.snapshot.pod("default/victim")
    assert allowed_victims(session, new, [victim]) == ([] if mark in SPARED[cause] else [victim])
    assert bool(victims_refusal(session, new, "n", [victim])) == (mark in SPARED[cause])


@pytest.mark.parametrize("mark", ["none", "disabled", "guarantee", "volcano"])
@pytest.mark.parametrize("cause", [Cause.QUEUE, Cause.GANG_DEADLOCK, Cause.DAEMON_SET, Cause.SYSTEM_CRITICAL])
async def test_the_daemon_evicts_only_what_the_table_allows(tmp_path, cause, mark):
    (tmp_path / "queues.yaml").write_text(queues_yaml(*QUEUES))
    async with embedded_daemon('[queues]\nfile = "queues.yaml"', tmp_path / "policy.toml") as daemon:
        await daemon.put(*cluster(cause, mark))
        if mark in SPARED[cause]:
            await until(lambda: "uid-new" in daemon.hub.read(DECLINED))
            assert "default/victim" in daemon.bound()
        else:
            await until(lambda: any(key.endswith("/new") for key in daemon.bound()))
            assert "default/victim" not in daemon.bound()


def deadlock(**changes):
    objects = cluster(Cause.GANG_DEADLOCK, "none")
    objects[2]["spec"].update(changes)
    return objects


@pytest.mark.parametrize(
    ("objects", "policy", "now"),
    [
        pytest.param(deadlock(preemptionPolicy="Never"), "", NOW, id="preemptionPolicy Never"),
        pytest.param(deadlock(), "[preemption]\nenable = false", NOW, id="preemption is off"),
        pytest.param(deadlock(), policy_with(*QUEUES, preemption={"enabled": False}), NOW, id="off in the queues file"),
        pytest.param(deadlock(), "", NOW - 570, id="too soon"),
    ],
)
def test_a_deadlock_is_left_where_preemption_would_not_happen(objects, policy, now):
    assert preempted(plan_of(deadlock())) == {"new": ("n", ["victim"])}
    assert preempted(plan_of(objects, policy, now)) == {}


async def test_a_deadlock_counts_against_evictions_per_minute():
    async with embedded_daemon("[preemption]\nevictions_per_minute = 1") as daemon:
        await daemon.put(node("other", 1), tenant("low", on="other"), tenant("high", priority=9))
        await until(lambda: "default/high" in daemon.bound())
        await daemon.put(*deadlock())
        labels = {"result": "rate limited"}
        await until(lambda: daemon.hub.registry.get_sample_value("berthd_preemptions_total", labels))
        assert "default/victim" in daemon.bound()
