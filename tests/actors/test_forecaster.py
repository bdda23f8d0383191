"""Batch capacity at a stated risk, in the whole daemon on the embedded cluster."""

import time

import anyio

from berthd.model.batch.history import HISTORY_ANNOTATION, read_history
from berthd.model.formats.quantity import parse_amount
from berthd.model.policy.load import parse_policy
from tests.support.commands import berthd
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node, pod
from tests.support.usage import BATCH_CPU, node_metric

ON = "[batch]\nenable = true\nresource_diff_threshold = 0.001\n"
RISK = ON + "prediction_horizon_seconds = 12\ncpu_overload_risk_percent = 25\n"


async def report(daemon, cpus, at):
    async with daemon.http.post("/v1/metrics", json=node_metric("n", {"web": (cpus, "1Gi")}, (0, 0), at=at)) as reply:
        assert reply.status == 200, await reply.text()
    await until(lambda: (history := daemon.hub.snapshot.state("n").history) and history.stepped_at == at)


async def watch_a_peak_of_30(daemon):
    """Report for 16 seconds that have already passed, and return the time of the last report."""
    await daemon.put(node("n", 100), pod("web", on="n", meta={"creationTimestamp": "2026-01-01T00:00:00Z"}))
    start = int(time.time()) - 60
    for step, cpus in enumerate([30, *[10] * 8]):
        await report(daemon, cpus, start + 2 * step)
    return start + 16


def offered_cpus(daemon):
    return round(
        parse_amount(BATCH_CPU, daemon.objects("nodes")["n"]["status"]["allocatable"].get(BATCH_CPU, 0)) / 1000
    )


def stored(daemon):
    return daemon.objects("nodes")["n"]["metadata"].get("annotations", {}).get(HISTORY_ANNOTATION, "")


def stored_samples(daemon):
    calibration = stored(daemon) and read_history(stored(daemon)).resources[0].calibration
    return calibration.samples if calibration else 0


async def test_the_offer_follows_the_prediction_and_outlives_a_restart():
    async with embedded_daemon(RISK) as daemon:
        last_report_at = await watch_a_peak_of_30(daemon)
        await until(lambda: offered_cpus(daemon) == 70 and stored_samples(daemon) >= 4)
        assert (await daemon.get("/v1/plan"))["batch"]["n"]["cpuMilli"] // 1000 == 70
        (forecast,) = (await daemon.get("/v1/nodes/n"))["batch"]["forecasts"]
        assert [step["used"] for step in forecast["history"]] == [30_000, *[10_000] * 8]
        text = (await anyio.to_thread.run_sync(berthd, "explain", "node", "n", "--server", daemon.url)).out
        assert "a recent peak of 29.99" in text and "▃▁▁▁▁▁▁▁▁" in text
        labels = {"pool": "default", "resource": "cpu"}
        assert daemon.hub.registry.get_sample_value("berthd_batch_overload_risk_asked_ratio", labels) == 0.25
        left_behind = [*daemon.objects("nodes").values(), *daemon.objects("pods").values()]
        left_behind[0]["status"]["allocatable"][BATCH_CPU] = "1"
    async with embedded_daemon(RISK) as daemon:
        await daemon.put(*left_behind)
        await report(daemon, 10, last_report_at + 2)
        await until(lambda: offered_cpus(daemon) == 70)


async def test_a_new_policy_takes_effect_at_once_and_one_without_a_risk_removes_the_history():
    async with embedded_daemon(RISK) as daemon:
        await watch_a_peak_of_30(daemon)
        await until(lambda: offered_cpus(daemon) == 70 and stored(daemon))
        daemon.set_policy(parse_policy(RISK.replace("25", "0.1")))
        await until(lambda: offered_cpus(daemon) == 50)
        daemon.set_policy(parse_policy(RISK.replace("25", "20")))
        await until(lambda: offered_cpus(daemon) == 70)
        daemon.set_policy(parse_policy(ON))
        await until(lambda: offered_cpus(daemon) == 50 and not stored(daemon))


async def test_a_dry_run_predicts_and_stores_nothing():
    async with embedded_daemon(RISK, dry_run=True) as daemon:
        await watch_a_peak_of_30(daemon)
        await until(lambda: daemon.hub.status("batch").details["cpuMilli"] // 1000 == 70)
        assert not stored(daemon)


async def test_a_risk_far_above_the_asked_one_is_a_problem():
    async with embedded_daemon(RISK) as daemon:
        last_report_at = await watch_a_peak_of_30(daemon)
        await until(lambda: offered_cpus(daemon) == 70)
        for step in range(1, 22):
            await report(daemon, 30 + step**2 // 10, last_report_at + step)
        (problem,) = await until(lambda: daemon.hub.status("forecast").problems)
        assert problem.startswith("batch cpu in pool default has been offered at a risk of")
        labels = {"pool": "default", "resource": "cpu"}
        assert daemon.hub.registry.get_sample_value("berthd_batch_overload_risk_observed_ratio", labels) > 0.5
