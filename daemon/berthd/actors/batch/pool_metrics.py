"""Exports batch capacity by pool, and names the nodes whose agents have gone silent."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from berthd.actors.batch.status import BatchStatus
from berthd.actors.hub import Hub
from berthd.actors.messages import WAITING
from berthd.decide.batch import Figures
from berthd.decide.usage import Amounts
from berthd.model.batch.colocation import DEFAULT_POOL
from berthd.model.batch.colocation_node import asks_for_batch, batch_requests
from berthd.model.shape import NodeRule

ANY_POOL = "(any)"
"""The pool of a pending pod whose node selector and affinity allow several pools, or none."""
_STATES = ("offered", "requested", "used", "pending")
_NAMED_NODES = 100


class PoolCollector(Collector):
    def __init__(self, hub: Hub, status: Callable[[], BatchStatus]) -> None:
        self._hub, self._status = hub, status

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._status()
        amounts: defaultdict[str, Counter[tuple[str, int]]] = defaultdict(Counter)

        def add(pool: str, state: str, cpu_and_memory: Amounts) -> None:
            amounts[pool][state, 0] += cpu_and_memory[0]
            amounts[pool][state, 1] += cpu_and_memory[1]

        for result in status.results.values():
            if isinstance(result, Figures) and result.strategy.strategy.enable:
                add(result.strategy.pool, "offered", (result.cpu_milli or 0, result.memory_bytes or 0))
                if result.mid:
                    add(result.strategy.pool, "offered", (result.mid[0].published, result.mid[1].published))
        for node in status.nodes.values():
            add(node.pool, "requested", node.requested)
            add(node.pool, "used", node.used)
            add(node.pool, "throttled", (node.throttled_milli, 0))
        pending_pods = Counter(dict.fromkeys(amounts, 0))
        for pool, requests in self._pending():
            add(pool, "pending", requests)
            pending_pods[pool] += 1
        for line, name, states in ((0, "cpu_millicores", (*_STATES, "throttled")), (1, "memory_bytes", _STATES)):
            family = GaugeMetricFamily(f"berthd_batch_pool_{name}", "Batch and Mid capacity.", labels=["pool", "state"])
            for pool in sorted(amounts):
                for state in states:
                    family.add_metric([pool, state], amounts[pool][state, line])
            yield family
        family = GaugeMetricFamily("berthd_batch_pool_pending_pods", "Batch pods that wait.", labels=["pool"])
        for pool, count in sorted(pending_pods.items()):
            family.add_metric([pool], count)
        yield family
        yield self._named("silent", "1 for each node whose agent is silent.", status.silent_nodes())
        yield self._named("rewritten", "1 for each node whose figures are overwritten.", status.rewritten_nodes())

    @staticmethod
    def _named(what: str, meaning: str, nodes: list[str]) -> GaugeMetricFamily:
        family = GaugeMetricFamily(f"berthd_batch_{what}_node", meaning, labels=["node"])
        for name in islice(nodes, _NAMED_NODES):
            family.add_metric([name], 1)
        return family

    def _pending(self) -> Iterator[tuple[str, Amounts]]:
        pools: dict[NodeRule, str] = {}
        for waiting in self._hub.read(WAITING).values():
            if asks_for_batch(waiting.pod):
                rule = waiting.pod.shape.node_rule
                if rule not in pools:
                    pools[rule] = self._only_pool(rule)
                yield pools[rule], batch_requests(waiting.pod)

    def _only_pool(self, rule: NodeRule) -> str:
        """Return the one pool with batch enabled that has nodes which the rule allows."""
        table, colocation = self._hub.snapshot.table, self._hub.policy.colocation
        left, found = table.matching(rule), set()
        for pool in colocation.pools:
            in_pool = table.selected(pool.selector)
            if pool.strategy.enable and (left & in_pool).any():
                found.add(pool.name)
            left = left & ~in_pool
        if left.any():
            found.add(DEFAULT_POOL)
        return found.pop() if len(found) == 1 else ANY_POOL
