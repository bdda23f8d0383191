"""Each victim is told why, with the figures from just before its preemption."""

import pytest

from berthd.decide.preemption.rounds import preemption_round
from berthd.explain.plan import finish, place_pending
from tests.support.objects import node
from tests.support.planning import session_of
from tests.support.queues import policy_with, queue, tenant


def reasons(pods, policy=""):
    session = session_of([node("n1", 4), *pods], policy)
    waiting = finish(place_pending(session))[1]
    verdicts = filter(None, preemption_round(session, waiting))
    return [why for verdict in verdicts for why in verdict.outcome.reasons.values()]


def running(queue_name, **more):
    return [tenant(f"victim-{i}", queue_name, 2, on="n1", **more) for i in range(2)]


def test_by_priority():
    pods = [*running(None, priority=-5), tenant("urgent", None, 2, priority=1000)]
    assert reasons(pods) == ["its priority was -5, and the preemptor's 1,000"]


def test_a_second_preemption_of_one_round_counts_the_first():
    pods = [*running("b"), *(tenant(f"owed-{i}", "a", 2) for i in range(2))]
    unguaranteed = "queue root.b was guaranteed nothing that the preemptor asked for, while queue root.a used"
    assert reasons(pods, policy_with(queue("a", 4), queue("b"))) == [
        f"{unguaranteed} 0 cpu, below its guarantee of 4",
        f"{unguaranteed} 2 cpu, below its guarantee of 4",
    ]


@pytest.mark.parametrize(
    ("victims_queue", "leaf", "named"),
    [(queue("b", 1), "b", "root.b"), (queue("b", 1, children=[queue("c")]), "b.c", "root.b")],
    ids=["its own guarantee", "its parent's"],
)
def test_between_queues(victims_queue, leaf, named):
    assert reasons([*running(leaf), tenant("owed", "a", 2)], policy_with(queue("a", 2), victims_queue)) == [
        f"queue {named} used 4 cpu, above its guarantee of 1, while queue root.a used 0 cpu, below its guarantee of 2"
    ]
