"""The batch calculator's part of `/v1/status`."""

import time
from collections import Counter as Tally

from msgspec import Struct

from berthd.actors.messages import StatusPart, first_few
from berthd.decide.batch import Degraded, Figures, describe_degraded
from berthd.decide.refusal import SetAside
from berthd.model.formats.errors import printable
from berthd.state.store import Version


class BatchStatus(Struct, frozen=True):
    enabled: bool
    results: Version[Figures | SetAside]
    """By node."""

    def totals(self) -> Tally[str]:
        totals = Tally(dict.fromkeys(("offering", "degraded", "notEnabled", "cpuMilli", "memoryBytes"), 0))
        for result in self.results.values():
            if isinstance(result, Figures):
                totals[{None: "offering", Degraded.NOT_ENABLED: "notEnabled"}.get(result.cause, "degraded")] += 1
                totals["cpuMilli"] += result.cpu_milli or 0
                totals["memoryBytes"] += result.memory_bytes or 0
        return totals

    def render(self) -> StatusPart:
        now, degraded, warnings, problems = time.time(), [], {}, []
        for name in sorted(self.results):
            result = self.results[name]
            if isinstance(result, SetAside):
                problems.append(f"batch figures of node {name} are {result}")
                continue
            if result.warnings:
                warnings[name] = result.warnings
            if result.cause not in (None, Degraded.NOT_ENABLED):
                why = describe_degraded(result, now)
                age = None if result.reported_at is None else round(now - result.reported_at, 1)
                degraded.append({"node": name, "cause": result.cause, "why": why, "reportAgeSeconds": age})
                problems.append(f"node {name} offers no batch capacity: {why}")
        problems += [f"node {name}: {warning}" for name, of_node in warnings.items() for warning in of_node]
        details = {"enabled": self.enabled, **self.totals(), "degradedNodes": degraded, "warnings": warnings}
        return StatusPart(details, tuple(map(printable, first_few(problems, "batch capacity"))))
