"""The batch calculator's part of `/v1/status`."""

import time
from collections import Counter as Tally

from msgspec import Struct

from berthd.actors.messages import StatusPart, first_few
from berthd.decide.batch import Degraded, Figures, describe_degraded
from berthd.decide.batch.wording import describe_rewrites, describe_silence
from berthd.decide.refusal import SetAside
from berthd.decide.usage import Amounts
from berthd.model.formats.errors import printable
from berthd.state.store import Version


class NodeBatchWork(Struct, frozen=True, gc=False):
    """What a node's batch pods take, and what is wrong around its figures. Most nodes with no such pod have none."""

    pool: str
    requested: Amounts = (0, 0)
    used: Amounts = (0, 0)
    throttled_milli: int = 0
    """The part of their CPU requests that suppression withholds."""
    silent_after_seconds: float = 0.0
    """Above 0 while the agent is silent: the limit that its report has passed."""
    reported_at: float | None = None
    rewrites: int = 0
    """How often berthd's figures have been replaced of late, if that is often enough to tell."""


class BatchStatus(Struct, frozen=True):
    enabled: bool
    results: Version[Figures | SetAside]
    """By node."""
    nodes: Version[NodeBatchWork]

    def silent_nodes(self) -> list[str]:
        return sorted(name for name in self.nodes if self.nodes[name].silent_after_seconds)

    def rewritten_nodes(self) -> list[str]:
        return sorted(name for name in self.nodes if self.nodes[name].rewrites)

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
        silent, rewritten = self.silent_nodes(), self.rewritten_nodes()
        named = {entry["node"] for entry in degraded}
        for name in silent:
            node = self.nodes[name]
            if name not in named and node.reported_at is not None:
                why = describe_silence(now - node.reported_at, node.silent_after_seconds)
                problems.append(f"node {name} takes no new batch pod: {why}")
        problems += [f"node {name}: {describe_rewrites(self.nodes[name].rewrites)}" for name in rewritten]
        problems += [f"node {name}: {warning}" for name, of_node in warnings.items() for warning in of_node]
        details = {"enabled": self.enabled, **self.totals(), "degradedNodes": degraded, "warnings": warnings}
        details |= {"silentNodes": silent, "rewrittenNodes": rewritten}
        return StatusPart(details, tuple(map(printable, first_few(problems, "batch capacity"))))
