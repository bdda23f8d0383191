"""Batch capacity at a stated risk: the recorder, the calibration and the calculator together."""

import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from berthd.decide.batch import figures, itemize
from berthd.decide.batch.calibration import calibrate, with_error
from berthd.decide.batch.forecast import service_use
from berthd.decide.batch.recorder import Recorder
from berthd.model.batch.history import HISTORY_ANNOTATION, ResourceHistory, read_history, write_history
from berthd.model.batch.usage import NewestSample, NodeUsage
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import NANOS
from berthd.model.formats.times import format_time
from berthd.model.policy.load import parse_policy
from tests.support.objects import node, pod
from tests.support.planning import NOW, plan_of, session_of
from tests.support.usage import batch_pod, node_metric, zones_report

ON = "[batch]\nenable = true\n"
RISK = ON + "cpu_overload_risk_percent = 5\n"


class Watched:
    """A node of 100 CPUs with one old service, whose reports go through the recorder as they do in the daemon."""

    def __init__(self, policy=RISK, *objects):
        self.policy, self.recorder, self.time = parse_policy(policy), Recorder(), NOW
        self.put(*objects)

    def put(self, *objects):
        self.state = session_of([node("n", 100), pod("web", on="n"), *objects]).state("n")

    def report(self, *web_cpus, every=300, **other_cpus):
        """Send a report for each figure, and return the last offer in CPUs."""
        for cpus in web_cpus:
            self.time += every
            uses = {f"default/{name}": (int(used * NANOS), 0) for name, used in {"web": cpus, **other_cpus}.items()}
            state = replace(self.state, usage=NodeUsage("n", self.time, (0, 0), pods=uses))
            self.recorder.record_report(state, state.usage, self.policy.colocation.for_node(state.node))
            self.recorder.calibrate()
            self.verdict = figures(state.with_history(self.history), self.policy, self.time)
            if self.history.stepped_at == self.time:
                self.recorder.record_offer(state, self.verdict.terms, self.policy)
        assert sum(term.amount for term in itemize(self.verdict.terms[0])) == self.verdict.cpu_milli
        return round(self.verdict.cpu_milli / 1000, 1)

    @property
    def history(self):
        return self.recorder.history("n")

    @property
    def why_unused(self):
        return self.verdict.terms[0].forecast.why_unused


def test_the_threshold_applies_until_the_node_is_warm_and_its_pool_has_enough_samples():
    watched = Watched()
    assert (watched.report(*[10] * 6), watched.why_unused) == (50, "the node has not yet reported for 30m")
    assert (watched.report(10), watched.why_unused) == (50, "its pool has 5 of the 20 samples that this risk needs")
    assert (watched.report(*[10] * 15), watched.why_unused) == (90, "")
    assert watched.verdict.terms[1].forecast is None


@pytest.mark.parametrize(
    ("more", "offer"),
    [
        pytest.param("cpu_reclaim_threshold_percent = 40", 30, id="a low threshold"),
        pytest.param("cpu_reclaim_threshold_percent = 95", 50, id="a high one gives way to the default"),
        pytest.param("[relief]\nsuppress_cpu_percent = 50", 40, id="and the default to a lower ceiling"),
    ],
)
def test_a_node_without_history_is_offered_cautiously(more, offer):
    assert Watched(RISK + more).report(10) == offer


def test_until_then_the_offer_also_leaves_room_for_the_peak_and_the_largest_error():
    assert 8 < Watched().report(10, 10, 50, *[10] * 6) <= 10.6  # 100, less a peak of 49.4 and an error of about 40


@pytest.mark.parametrize(
    ("more", "offer"),
    [
        pytest.param("[relief]\nenable = true", 80, id="relief's threshold"),
        pytest.param("[relief]\nsuppress_cpu_percent = 65", 55, id="suppression"),
        pytest.param("batch_cpu_threshold_percent = 30", 30, id="a cap"),
    ],
)
def test_what_lowers_the_offer(more, offer):
    assert Watched(RISK + more).report(*[10] * 30) == offer


def test_a_burst_between_two_steps_counts_and_fades_by_half_in_a_day():
    watched = Watched()
    watched.report(*[10] * 60)
    assert watched.report(50, 10, every=10) == 50
    assert watched.report(*[10] * 288) == 70


def test_frequent_reports_are_no_more_evidence():
    watched = Watched()
    watched.report(*[10] * 400, every=10)
    assert "has 12 of the 20 samples" in watched.why_unused


def test_a_new_pod_counts_as_its_request_for_a_horizon_and_takes_its_use_along_when_it_leaves():
    watched = Watched()
    watched.report(30, *[10] * 99)
    before = watched.report(10)
    watched.put(pod("new", 20, on="n", meta={"creationTimestamp": format_time(watched.time)}))
    assert watched.report(10, every=1) == pytest.approx(before - 20, abs=0.1)
    assert watched.report(10, every=1, new=5) == pytest.approx(before - 20, abs=0.1)
    assert watched.report(*[10] * 13, new=5) == pytest.approx(before - 5, abs=1)
    watched.put()
    assert watched.report(10) == pytest.approx(before, abs=1)


def test_batch_pods_use_is_no_part_of_the_peak():
    assert Watched(RISK, batch_pod("job", on="n")).report(*[10] * 30, job=70) == 90


def test_the_newest_memory_sample_counts_where_it_is_above_the_mean():
    newest = NewestSample(1, {"default/web": 30, "default/job": 50})
    usage = NodeUsage(
        "n", NOW, (0, 0), pods={"default/web": (0, 10 * NANOS), "default/job": (0, 0)}, newest_sample=newest
    )
    assert service_use(Watched(RISK, batch_pod("job", on="n")).state, usage, 3600).total == (0, 31 * NANOS)


def test_the_recorder_keeps_no_second_copy_of_the_snapshots_history():
    watched = Watched()
    watched.report(10, 10)
    watched.state = watched.state.with_history(replace(watched.history))
    watched.report(10, every=10)
    assert watched.history is watched.state.history


def test_zones_share_the_predicted_rise():
    watched = Watched(RISK, zones_report("n", (50, "1Gi"), (50, "1Gi")))
    offer = watched.report(30, *[10] * 30)
    assert [zone.cpu_milli / 1000 for zone in watched.verdict.zones.values()] == pytest.approx([offer / 2] * 2, abs=0.1)


def test_after_a_long_silence_the_node_warms_up_again_but_keeps_what_it_learned():
    watched = Watched()
    offer = watched.report(30, *[10] * 30)
    assert watched.report(10, every=86400) == 50
    assert watched.report(*[10] * 6) == pytest.approx(offer, abs=0.5)


@pytest.mark.parametrize("risk_percent", [1, 5])
@pytest.mark.parametrize(
    "workload",
    [
        pytest.param(lambda noise, step: 10 + noise.expovariate(1 / 4), id="bursts"),
        pytest.param(lambda noise, step: 25 + 15 * np.sin(step / 288 * 2 * np.pi) + noise.random(), id="a daily wave"),
        pytest.param(lambda noise, step: 5 + step / 50 + noise.random(), id="steady growth"),
    ],
)
def test_the_risk_holds_on_other_workloads_and_is_observed_as_it_is(workload, risk_percent):
    watched, noise = Watched(ON + f"cpu_overload_risk_percent = {risk_percent}"), random.Random(3)
    uses, offers = [workload(noise, step) for step in range(1500)], []
    for used in uses:
        watched.report(used)
        offers.append(watched.verdict.cpu_milli / 1000)
    overloads = [uses[step] + max(offers[step - 13 : step]) > 100.001 for step in range(13, len(uses))]
    overloaded_percent = 100 * overloads.count(True) / len(overloads)
    assert overloaded_percent <= 2 * risk_percent and np.mean(offers) > 100 - max(uses) - 5
    assert watched.recorder.risks()[0].observed_percent == pytest.approx(overloaded_percent, rel=0.4, abs=0.05)


@given(st.lists(st.floats(-1, 2), min_size=50, max_size=300), st.floats(2.1, 25))
def test_about_the_asked_share_of_errors_is_above_the_margin(errors, risk_percent):
    packed = ResourceHistory().errors
    for error in errors:
        packed = with_error(packed, error, 1.0)
    counts = np.frombuffer(packed, "<f4").astype(float)
    margin, widest_bin = calibrate(counts, risk_percent).margin_share, 0.043
    errors, allowed = np.clip(errors, 0, 1), len(errors) * risk_percent / 100
    assert np.count_nonzero(errors > margin + widest_bin) <= allowed <= np.count_nonzero(errors >= margin - widest_bin)
    assert calibrate(counts, 25).margin_share <= margin


def stored(annotation, policy=RISK):
    """What `plan` offers, in CPUs, on a Node with this history."""
    annotated = node("n", 100)
    annotated["metadata"]["annotations"] = {HISTORY_ANNOTATION: annotation}
    at = NOW + 100 * 300
    objects = [annotated, pod("web", on="n"), node_metric("n", {"web": (10, 0)}, system=(0, 0), at=at)]
    return round(plan_of(objects, policy, at)["batch"]["n"]["cpuMilli"] / 1000, 1)


def noisy_history():
    watched, noise = Watched(), random.Random(1)
    offer = watched.report(*(10 + step / 5 + noise.random() * 5 for step in range(99)), 10)
    return offer, write_history(watched.history)


def test_plan_finds_the_history_on_the_node_and_calibrates_it_for_another_risk():
    offer, annotation = noisy_history()
    assert stored(annotation) == offer
    assert stored(annotation, RISK.replace("5", "25")) > offer > 50
    assert stored(annotation, RISK.replace("5", "0.1")) == stored(annotation, ON) == 50
    assert stored(annotation, RISK + "prediction_horizon_seconds = 7200") == 50


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda history: history.update(version=2), id="a later version"),
        pytest.param(lambda history: history["resources"][0].update(errors="AAAA"), id="too few counts"),
        pytest.param(lambda history: history["resources"][0].update(errors="/" * 256), id="counts that are NaN"),
        pytest.param(lambda history: history["resources"][0].update(peak=-1), id="a negative peak"),
        pytest.param(lambda history: history["resources"].pop(), id="one resource"),
    ],
)
def test_a_history_that_cannot_be_read_is_as_none(spoil):
    history = json.loads(noisy_history()[1])
    spoil(history)
    with pytest.raises(BadInput):
        read_history(json.dumps(history))
    assert stored(json.dumps(history)) == 50


@pytest.mark.parametrize(
    ("pool_keys", "labels", "risk_percent"),
    [
        pytest.param("", {}, 5, id="a pool inherits the risk"),
        pytest.param("cpu_overload_risk_percent = 1", {}, 1, id="or has its own"),
        pytest.param("cpu_reclaim_threshold_percent = 30", {}, None, id="its threshold switches the risk off"),
        pytest.param(
            "cpu_reclaim_threshold_percent = 30\ncpu_overload_risk_percent = 5", {}, 5, id="unless it has both"
        ),
        pytest.param("", {"node.koordinator.sh/cpu-reclaim-ratio": "0.3"}, None, id="so does a node's label"),
    ],
)
def test_layers(pool_keys, labels, risk_percent):
    session = session_of([node("n", labels=labels)], f"{RISK}[[batch.pools]]\n{pool_keys}")
    assert session.policy.colocation.for_node(session.state("n").node).strategy.risk_percents == (risk_percent, None)
