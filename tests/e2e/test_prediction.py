"""Batch capacity at a stated risk, on the real API server."""

import time

from berthd.model.batch.history import HISTORY_ANNOTATION, read_history
from berthd.model.formats.quantity import parse_amount
from tests.support.daemon import run_berthd
from tests.support.objects import node
from tests.support.usage import BATCH_CPU, batch_pod, node_metric
from tests.support.waiting import eventually

RISK = "[batch]\nenable = true\nprediction_horizon_seconds = 12\ncpu_overload_risk_percent = 25\n"


def test_the_history_survives_a_crash_and_cleanup_removes_it(cluster, berthd):
    def stored():
        return cluster.get("nodes", "n")["metadata"].get("annotations", {}).get(HISTORY_ANNOTATION)

    def offered_cpus():
        return round(
            parse_amount(BATCH_CPU, cluster.get("nodes", "n")["status"]["allocatable"].get(BATCH_CPU, 0)) / 1000
        )

    def report(step, cpus):
        def is_recorded():
            forecasts = daemon.get("/v1/nodes/n")["batch"]["forecasts"]
            return forecasts and len(forecasts[0]["history"]) > step

        daemon.post("/v1/metrics", node_metric("n", system=(cpus, 0), at=start + 2 * step))
        eventually(is_recorded, "the step")

    def has_stored_margin():
        calibration = stored() and read_history(stored()).resources[0].calibration
        return calibration and not calibration.is_provisional

    cluster.create(node("n", 100))
    daemon, start = berthd(RISK), time.time() - 30
    for step, cpus in enumerate([30, *[10] * 9]):
        report(step, cpus)
    eventually(lambda: offered_cpus() == 70 and has_stored_margin(), "an offer by the prediction, and its history")
    daemon.kill()

    cluster.create(batch_pod("more-than-the-threshold-offers", 60_000))
    daemon = berthd(RISK)
    daemon.post("/v1/metrics", node_metric("n", system=(10, 0), at=start + 20))
    assert cluster.wait_bound("more-than-the-threshold-offers") == "n"
    assert daemon.get("/v1/nodes/n")["batch"]["forecasts"][0]["peak"] > 29_900
    cluster.delete("pods", "more-than-the-threshold-offers")
    assert daemon.stop() == 0
    assert run_berthd("cleanup", "--config", daemon.policy_path).returncode == 0
    assert not stored()
