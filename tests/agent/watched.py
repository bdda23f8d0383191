"""A made-up node under the agent's eye, on a clock that the test moves."""

import json

from berthd.agent.node import LocalNode
from berthd.model.batch.push import NodeOrders

ORDERS = NodeOrders(report_interval_seconds=10, window_seconds=100)
EPOCH = 1_800_000_000


class Watched:
    def __init__(self, tree, orders=ORDERS):
        self.tree, self.orders, self.now = tree, orders, 0.0
        self.node = LocalNode("n", tree.roots)
        self.read(0)

    def read(self, seconds=5):
        """Lets time pass without touching the tree."""
        self.now += seconds
        self.node.refresh(self.now)
        self.node.measure(self.now, self.orders)
        return self

    def run(self, seconds=5):
        for _ in range(seconds // 5):
            self.tree.advance(5)
            self.read()
        return self

    def item(self, kind):
        items = json.loads(self.node.report(True, EPOCH))["items"]
        return next((item for item in items if item["kind"] == kind), None)

    @property
    def status(self):
        return self.item("NodeMetric")["status"]

    @property
    def use(self):
        """(millicores, bytes) of the node, the system and each pod."""
        status = self.status
        uses = {key: status["nodeMetric"][f"{key}Usage"] for key in ("node", "system")}
        uses |= {f"{pod['namespace']}/{pod['name']}": pod["podUsage"] for pod in status["podsMetric"]}
        return {key: _figures(**use["resources"]) for key, use in uses.items()}

    @property
    def spec(self):
        return (self.item("NodeTopology") or {}).get("spec")

    @property
    def lacks(self):
        annotations = self.item("NodeMetric")["metadata"].get("annotations", {})
        return "\n".join(json.loads(annotations.get("berthd.io/agent-lacks", "[]")))


def _figures(cpu=None, memory=None):
    return cpu and int(cpu.removesuffix("m")), memory and int(memory)
