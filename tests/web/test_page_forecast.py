"""A node's forecast on the status page, in headless Chromium."""

import time

from playwright.sync_api import expect

from tests.support.browser import text_of
from tests.support.objects import node
from tests.support.showcase import serving
from tests.support.usage import node_metric
from tests.support.waiting import eventually

RISK = "[batch]\nenable = true\nprediction_horizon_seconds = 12\ncpu_overload_risk_percent = 25\n"


def test_use_predicted_peak_and_offer_are_plotted_to_scale(page, tmp_path):
    with serving(tmp_path, RISK) as daemon:

        def steps():
            forecasts = daemon.get("/v1/nodes/n")["batch"]["forecasts"]
            return forecasts[0]["history"] if forecasts else []

        daemon.post("/v1/objects", [node("n", 100)])
        start = time.time() - 100
        for step, cpus in enumerate([30, *[10] * 40]):
            daemon.post("/v1/metrics", node_metric("n", system=(cpus, 0), at=start + 2 * step))
            if eventually(lambda step=step: steps()[step:], "the step")[0]["predictedPeak"]:
                break
        page.goto(f"{daemon.url}/#/nodes/n")
        text_of(page).to_contain_text("The predicted peak is 30 cores")
        expect(page.locator(".forecast")).to_have_count(1)
        ends = [
            page.locator(f".forecast .{line}").get_attribute("d").split()[-1]
            for line in ("used", "predictedPeak", "offered")
        ]
        assert [round(100 - float(end.removesuffix("h0")) / 10, -1) for end in ends] == [10, 30, 70]
