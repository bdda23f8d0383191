"""Serves `/metrics`. The gauges that take a pass over the cluster are worked out first, in the pacer's slices."""

from collections.abc import Generator, Iterator

import anyio
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from berthd.actors.health import register_gauges
from berthd.actors.hub import Hub
from berthd.actors.messages import WAITING
from berthd.actors.pacing import DutyCycle
from berthd.explain.gauges import GAUGES, Samples, gauges_of
from berthd.model.pausing import checkpoint
from berthd.state.views import Memo
from berthd.web.common import Right, Route

_REST_PER_WORKING_SECOND, _LONGEST_REST_SECONDS = 50, 60.0
"""However often it is scraped, a daemon spends about 2% of its time on these gauges."""


class _ClusterGauges(Collector):
    def __init__(self, hub: Hub) -> None:
        self._hub, self._memo, self._turn = hub, Memo(), anyio.Lock()
        self._passes = DutyCycle(_REST_PER_WORKING_SECOND, _LONGEST_REST_SECONDS)
        self._samples: Samples = {}

    async def refresh(self) -> None:
        async with self._turn:
            if self._hub.synced.is_set() and not self._passes.rest_seconds:
                # It does not wait for a turn, since a burst of pods would then make the scrape time out.
                self._samples = await self._hub.pacer.run(self._passes.round(self._work_out()), in_turn=False)

    def _work_out(self) -> Generator[None, None, Samples]:
        session = self._hub.session(self._memo)
        with session.isolated("working out the gauges of", "queues and devices"):
            yield
            return gauges_of(session, self._hub.read(WAITING))
        return {}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        samples = self._samples
        for name, (meaning, labels) in GAUGES.items():
            checkpoint()  # there can be thousands of series to write out
            family = GaugeMetricFamily(f"berthd_{name}", meaning, labels=labels)
            for values, value in sorted(samples.get(name, {}).items()):
                family.add_metric(values, value)
            yield family


def metrics_route(hub: Hub) -> Route:
    register_gauges(hub)
    hub.registry.register(gauges := _ClusterGauges(hub))
    disable_created_metrics()  # type: ignore[no-untyped-call]

    async def metrics(request: web.Request) -> web.Response:
        await gauges.refresh()
        body = await hub.pacer.call(generate_latest, hub.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    return Route("GET", "/metrics", metrics, Right.READ, "Prometheus metrics.", "text/plain")
