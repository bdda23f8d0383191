"""How long a workload is left alone after the API server has denied an eviction."""

from berthd.actors.preemptor.refused_victims import RefusedVictims
from tests.support.objects import node, pod
from tests.support.planning import session_of


def test_denials_that_come_together_count_as_one():
    snapshot = session_of([node("n"), *(pod(name, on="n", owner="web") for name in "ab")]).snapshot
    first, second = snapshot.pod("default/a"), snapshot.pod("default/b")
    refused = RefusedVictims()

    def is_spared_at(now):
        refused.sync(now)
        return first in refused

    refused.record_refused(first, True, 0)
    refused.record_refused(second, True, 1)
    assert [is_spared_at(29), is_spared_at(31)] == [True, False]
    refused.record_refused(second, True, 40)
    assert [is_spared_at(99), is_spared_at(101)] == [True, False]
