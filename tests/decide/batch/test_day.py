"""A shorter and smaller run of the simulated day that `scripts/bench colocation` runs in full."""

import pytest

from berthd.decide.filters import batch
from tests.support.colocation_day import GENEROUS_POLICY, POLICY, TRACE, Day

pytestmark = pytest.mark.skipif(not TRACE.exists(), reason=f"the trace of services' use is not at {TRACE}")


def harm(counts):
    return {name: count for name, count in counts.items() if name.startswith("harm")}


@pytest.mark.parametrize("policy", [POLICY, GENEROUS_POLICY], ids=["default thresholds", "an offer above relief's"])
def test_services_never_pay_and_nothing_loops(policy):
    counts = Day(nodes=12, seed=1, policy=policy).run(minutes=240)
    assert harm(counts) == {}
    assert counts["services placed"] and counts["agent deaths"] and counts["evictions for PressureRelief"]


def test_the_simulation_sees_a_loop_if_placement_ignores_relief(monkeypatch):
    monkeypatch.setattr(batch, "_relief_refusal", lambda *_: None)
    counts = Day(nodes=4, seed=1, policy=GENEROUS_POLICY).run(minutes=30)
    assert counts["harm: evicted under the load that it was placed under"]
