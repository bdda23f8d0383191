"""Which Volcano PodGroups berthd moves to `Inqueue`, and gangs in weighted queues."""

import pytest

from berthd.decide.pod_group_status import status_changes
from berthd.explain.plan import finish
from tests.support.objects import node
from tests.support.planning import plan_of, session_of
from tests.support.queues import member, pod_group, policy_with, preempted, queue
from tests.support.shares import queued, volcano_policy, volcano_queue

SMALL = volcano_queue("a", capability=2)
TAKEN_OVER = '[scheduler]\nnames = ["berthd", "volcano"]'
FULL = [volcano_queue("a"), volcano_queue("b"), *(queued(f"b{n}", "b", on="n") for n in range(8))]


@pytest.mark.parametrize(
    ("objects", "policy", "cpus", "outcome"),
    [
        pytest.param([SMALL], "", 4, None, id="an unknown queue is left to Volcano"),
        pytest.param([], policy_with(queue("b")), 4, None, id="also one that the file lacks"),
        pytest.param([], "[queues]\nadmit_pod_groups = true", 4, "Inqueue", id="unless the policy says otherwise"),
        pytest.param([], TAKEN_OVER, 4, "Inqueue", id="or berthd has replaced Volcano"),
        pytest.param([SMALL], TAKEN_OVER, 4, "berthd does not read the Queue", id="but an unread quota is not void"),
        pytest.param([SMALL], volcano_policy(), 4, "would exceed its maximum of cpu: it asks 4", id="a capability"),
        pytest.param([volcano_queue("a", state="Closed")], volcano_policy(), 1, "is Closed", id="a closed queue"),
        pytest.param(FULL, volcano_policy(), 4, "Inqueue", id="within the share that it would have"),
        pytest.param(FULL, volcano_policy(), 5, "the cluster has less than", id="above that share"),
        pytest.param(FULL, volcano_policy(actions="allocate"), 4, "the cluster has less than", id="nobody reclaims"),
    ],
)
def test_a_group_with_no_pods(objects, policy, cpus, outcome):
    group = pod_group("g", 2, queue="a", minResources={"cpu": str(cpus)})
    changes = finish(status_changes(session_of([node("n", 8), *objects, group], policy), {}))
    outcomes = [change.status.unschedulable or change.status.phase for change in changes]
    assert outcome in outcomes[0] if outcome else outcomes == []


@pytest.mark.parametrize(("size", "victims"), [(4, 4), (5, 0)], ids=["within its share", "a gang does not round up"])
def test_a_gang_reclaims_its_share(size, victims):
    gang = [pod_group("g", size, queue="a"), *(member(f"a{n}", "g") for n in range(size))]
    plan = plan_of([node("n", 9), *FULL, queued("b8", "b", on="n"), *gang], volcano_policy())
    assert sum(len(taken) for _, taken in preempted(plan).values()) == victims
