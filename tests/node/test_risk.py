"""Batch capacity at a stated risk, beside a service that follows a piece of the Bitbrains trace."""

import csv
import gzip
import time

import pytest

from berthd.model.formats.quantity import parse_amount
from tests.node.machine import NODE, until
from tests.node.pods import batch, hold_memory, service
from tests.support.objects import SHARED
from tests.support.usage import BATCH_MEMORY

TRACE = SHARED / "traces" / "usage" / "bitbrains-2013-week.csv.gz"
STEPS, STEP_SECONDS, BLOCK_MEBIBYTES, MOST_BLOCKS, MOST_BUSY_SECONDS = 24, 5, 64, 8, 3
MI = 1 << 20

POLICY = f"""
[batch]
enable = true
memory_reclaim_threshold_percent = 35
cpu_overload_risk_percent = 10
memory_overload_risk_percent = 10
prediction_horizon_seconds = {12 * STEP_SECONDS}
metric_report_interval_seconds = {STEP_SECONDS}
metric_aggregate_duration_seconds = {STEP_SECONDS}
update_time_threshold_seconds = {STEP_SECONDS}

[relief]
enable = true
"""


def scaled_trace():
    """Return the busy seconds and blocks of memory for each step of the two hours around one machine's memory peak."""
    if not TRACE.exists():
        pytest.skip(f"{TRACE} belongs to others and is not here")
    with gzip.open(TRACE, "rt") as lines:
        rows = [row for row in csv.DictReader(lines) if row["pod"] == "vm243"]
    cpus, memories = ([parse_amount(name, row[name]) for row in rows] for name in ("cpu", "memory"))
    first = max(memories.index(max(memories)) - STEPS // 2, 0)
    cpus, memories = cpus[first : first + STEPS], memories[first : first + STEPS]
    return [
        (round(MOST_BUSY_SECONDS * cpu / max(cpus)), round(MOST_BLOCKS * memory / max(memories)))
        for cpu, memory in zip(cpus, memories, strict=True)
    ]


def following(steps):
    """Return work that goes through the steps again and again. Its memory is files in a tmpfs at /held."""
    return (
        f"while :; do for step in {' '.join(f'{busy}:{blocks}' for busy, blocks in steps)}; do "
        f"sleep {STEP_SECONDS} & "
        f"for block in $(seq {MOST_BLOCKS}); do "
        "if [ $block -gt ${step#*:} ]; then rm -f /held/$block; elif [ ! -e /held/$block ]; then "
        f"dd if=/dev/zero of=/held/$block bs=1M count={BLOCK_MEBIBYTES} 2>/dev/null; fi; done; "
        "[ ${step%:*} = 0 ] || timeout ${step%:*} sh -c 'while :; do :; done'; "
        "wait; done; echo round; done"
    )


def test_batch_pods_run_on_predicted_capacity_beside_a_service_that_follows_a_trace(cluster, node, figure):
    def memory_forecast():
        forecasts = node.get(f"/v1/nodes/{NODE}")["batch"]["forecasts"]
        return forecasts[1] if forecasts and not forecasts[1]["whyUnused"] else None

    def offered_bytes():
        return parse_amount(BATCH_MEMORY, cluster.allocatable().get(BATCH_MEMORY, "0"))

    web = service("web", memory="600Mi", work=following(scaled_trace()))
    web["spec"]["volumes"] = [{"name": "held", "emptyDir": {"medium": "Memory"}}]
    web["spec"]["containers"][0]["volumeMounts"] = [{"name": "held", "mountPath": "/held"}]
    cluster.create(web)
    cluster.wait_phase("web")
    node.set_policy(POLICY)
    until(lambda: BATCH_MEMORY in cluster.allocatable(), "an offer by the threshold")
    by_threshold_bytes = offered_bytes()

    # The threshold leaves room for one of these at most.
    jobs = [batch(f"job-{number}", memory="800Mi", work=hold_memory(400)) for number in range(2)]
    assert by_threshold_bytes < 1600 * MI
    cluster.create(*jobs)
    for job in jobs:
        cluster.wait_phase(job["metadata"]["name"])
    rounds = cluster.logs("web").count("round")
    until(
        lambda: cluster.logs("web").count("round") > rounds + 1, "a whole round of the trace", 6 * STEPS * STEP_SECONDS
    )

    forecast = until(memory_forecast, "a prediction")
    steps, ceiling = forecast["history"], 0.85 * forecast["capacity"]
    uses = [step["used"] for step in steps]
    assert max(uses) - min(uses) > 2 * BLOCK_MEBIBYTES * MI
    assert forecast["predictedPeak"] > max(uses[-STEPS:]) - BLOCK_MEBIBYTES * MI
    overloads = [
        at
        for at in range(12, len(steps))
        if uses[at] + max(step["offered"] for step in steps[at - 12 : at]) > ceiling * 1.012
    ]  # the chart rounds both figures up to half a percent
    assert len(overloads) <= 2 * 0.1 * (len(steps) - 12)
    assert {name: pod["status"]["phase"] for name, pod in cluster.pods().items()} == dict.fromkeys(
        ("web", "job-0", "job-1"), "Running"
    )
    figure(
        f"services used {min(uses) // MI} to {max(uses) // MI} MiB; "
        f"the threshold offered {by_threshold_bytes // MI} MiB and "
        f"a risk of 10% {offered_bytes() // MI} MiB; {len(overloads)} of {len(steps) - 12} steps were overloaded"
    )

    node.run("systemctl restart berthd")
    node.wait_leading()
    restarted_at = time.monotonic()
    restored = until(memory_forecast, "a prediction from the stored history")
    assert restored["peak"] > forecast["peak"] - 0.06 * forecast["capacity"] and len(restored["history"]) < len(steps)
    figure(f"after a restart, the prediction was back in {time.monotonic() - restarted_at:.0f} s")
