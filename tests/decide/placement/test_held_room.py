"""Who may use, and who must respect, room that is held or scarce. The outcomes are model-labelled."""

import pytest

from berthd.decide.placement.cycle import Placed, Waiting, schedule
from berthd.model.formats.times import format_time
from tests.support.objects import node
from tests.support.planning import NOW, placed, plan_of, session_of
from tests.support.queues import tenant, why_pending

ZONE = "topology.kubernetes.io/zone"
WEB = {"app": "web"}
IN_GANG = {"pod-group.scheduling.sigs.k8s.io/name": "job", "pod-group.scheduling.sigs.k8s.io/min-available": "2"}


def leaving(made):
    made["metadata"]["deletionTimestamp"] = format_time(NOW + 20)
    return made


def nominated(made, host):
    return made | {"status": {"nominatedNodeName": host}}


@pytest.mark.parametrize(
    ("labels", "max_skew", "is_placed"),
    [
        pytest.param(WEB, 1, False, id="it would break the spread"),
        pytest.param(WEB, 2, True, id="there is slack"),
        pytest.param({"app": "other"}, 1, True, id="the constraint does not count it"),
    ],
)
def test_a_pod_leaves_held_room_usable(labels, max_skew, is_placed):
    spread = {"maxSkew": max_skew, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"}
    constraints = [spread | {"labelSelector": {"matchLabels": WEB}}]
    objects = [
        *(node(name, cpus, labels={ZONE: name[0]}) for name, cpus in (("a1", 2), ("a2", 1), ("b1", 1))),
        tenant("db", on="b1", priority=99),
        leaving(tenant("victim", cpu=2, on="a1", labels=WEB)),
        nominated(tenant("first", cpu=2, priority=9, labels=WEB, topologySpreadConstraints=constraints), "a1"),
        tenant("replacement", labels=labels),
    ]
    made = plan_of(objects)
    assert placed(made) == ({"replacement": "a2"} if is_placed else {})
    assert "room is held for it" in why_pending(made)["first"]


def test_a_daemon_sets_pod_goes_before_older_pods_of_its_priority():
    field = {"key": "metadata.name", "operator": "In", "values": ["n"]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchFields": [field]}]}}
    logs = tenant("logs", age=1, affinity={"nodeAffinity": required})
    logs["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "name": "logs", "uid": "ds", "controller": True}]
    replicas = [tenant(f"web-{number}", cpu=2) for number in range(6)]
    assert placed(plan_of([node("n", 8), *replicas, logs])).keys() == {"logs", "web-0", "web-1", "web-2"}


def test_a_refusal_is_forgotten_after_a_placement_in_the_same_pass():
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": WEB}}
    affinity = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    pods = [tenant("early", affinity=affinity), tenant("web", labels=WEB), tenant("late", affinity=affinity)]
    session = session_of([node("n"), *pods])
    decisions = schedule(session, [session.snapshot.pod(f"default/{name}") for name in ("early", "web", "late")])
    assert [type(decision) for decision in decisions] == [Waiting, Placed, Placed]


def nominee_on(host, priority=10):
    """A node of 8 CPUs, where a pod of 6 waits for a victim of 4 to leave."""
    victim = leaving(tenant(f"victim-{host}", cpu=4, on=host))
    return [node(host, 8), victim, nominated(tenant(f"first-{host}", cpu=6, priority=priority), host)]


@pytest.mark.parametrize(("priority", "passes"), [(20, True), (10, False), (5, False)])
def test_held_room_yields_only_to_a_higher_priority(priority, passes):
    made = plan_of([*nominee_on("n"), tenant("urgent", cpu=3, priority=priority)])
    assert placed(made) == ({"urgent": "n"} if passes else {})
    assert ("room is held for it" in why_pending(made)["first-n"]) is not passes


def test_only_the_nominee_in_the_way_loses_its_room():
    made = plan_of([*nominee_on("a"), *nominee_on("b"), tenant("urgent", cpu=3, priority=20)])
    kept = {name for name, why in why_pending(made).items() if "room is held for it" in why}
    assert kept == {"first-a", "first-b"} - {f"first-{placed(made)['urgent']}"}


def test_free_room_is_taken_before_held_room():
    made = plan_of([*nominee_on("a"), node("b", 3), tenant("urgent", cpu=3, priority=20)])
    assert placed(made) == {"urgent": "b"}


def test_a_pod_that_needs_the_victims_room_takes_the_nomination_and_evicts_nobody():
    others = [node("other", 2), tenant("bystander", cpu=2, on="other"), tenant("urgent", cpu=7, priority=20)]
    made = plan_of([*nominee_on("n"), *others])
    assert "It waits for the pods that are leaving n" in why_pending(made)["urgent"]
    assert "room is held for it" not in why_pending(made)["first-n"]
    assert made["preemptions"] == []


def test_a_higher_priority_takes_the_room_once_the_victim_has_left():
    host, _, first = nominee_on("n")
    assert placed(plan_of([host, first, tenant("urgent", cpu=7, priority=20)])) == {"urgent": "n"}


def test_a_gang_passes_a_nominee():
    members = [tenant(f"member-{number}", cpu=2, priority=20, labels=IN_GANG) for number in range(2)]
    assert placed(plan_of([*nominee_on("n"), *members])) == {"member-0": "n", "member-1": "n"}
