"""A stand-in for one node's kubelet, as far as admission goes.

It admits pods with the model that berthd predicts with, so it can show faults in bookkeeping but not in that model.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from berthd.kubelet.admission import admit
from berthd.kubelet.demand import AlignmentDemand, aligned_on, demand_of
from berthd.kubelet.machine import machine_of
from berthd.kubelet.verdicts import Admitted, Reason, Rejected
from berthd.model.formats.cpuset import format_cpuset, ids_of
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.quantity import CPU, added, parse_resources
from berthd.model.formats.times import format_micro_time
from berthd.model.formats.wire import Wire, decode
from berthd.model.pod import Pod
from berthd.model.policy.numa import NumaPool
from berthd.model.shape import Role
from berthd.model.topology import REPORT_KINDS
from berthd.model.topology.node_resource import fingerprint_of
from berthd.model.topology.report import NODE_RESOURCE_KIND, OWN_KIND, PodResources, is_memory


class _Typed(Wire):
    kind: str = OWN_KIND


class SimulatedKubelet:
    """Starts as a report of any kind describes the node; `pool` supplies the settings that the report leaves out."""

    def __init__(self, report_json: bytes, pool: NumaPool | None = None) -> None:
        name = decode(report_json, _Typed).kind
        kind = next((each for each in REPORT_KINDS if each.name == name), None)
        if kind is None:
            raise BadInput(f"{quoted(name)} is not a kind of topology report")
        report = kind.read(report_json)
        if report.problem:
            raise BadInput(f"node {report.node}: {report.problem}")
        self.node, self._cpus = report.node, report.figures.cpus
        self.machine, self.free = machine_of(report.figures, pool)
        self.holdings = {name: report.holdings.get(name, PodResources()) for name in sorted(report.listed or ())}
        """By uid, for every pod that it has admitted or that the first report listed."""
        self._keys: dict[str, str] = {}
        self._init_memory: dict[str, Counter[tuple[str, int]]] = {}

    def admit(self, pod: Pod) -> str | None:
        """None if the pod is admitted, now or before; otherwise the `status.reason` of its rejection."""
        if pod.uid not in self.holdings:
            demand = aligned_on(self.machine, demand_of(pod.shape))
            verdict = admit(self.machine, self.free, demand) if demand else None
            if isinstance(verdict, Rejected):
                return (verdict.reason or Reason.UNEXPECTED_ADMISSION).value
            self.free, self.holdings[pod.uid] = (
                (verdict.left, verdict.holding) if verdict else (self.free, PodResources())
            )
            if verdict and demand:
                self._init_memory[pod.uid] = _memory_of_init_containers(demand, verdict)
        self._keys[pod.uid] = pod.key
        return None

    def start(self, uid: str) -> None:
        """Start an admitted pod's containers. That frees what is left of its init containers' memory, but no CPU."""
        if freed := self._init_memory.pop(uid, None):
            holding = self.holdings[uid]
            self.free = self.machine.give(self.free, PodResources(amounts=tuple((*key, n) for key, n in freed.items())))
            kept = ((name, zone, amount - freed[name, zone]) for name, zone, amount in holding.amounts)
            self.holdings[uid] = replace(holding, amounts=tuple(item for item in kept if item[2]))

    def adopt(self, pod: Pod) -> None:
        """Note a pod that the first report's figures already include."""
        self.holdings.setdefault(pod.uid, PodResources())
        self._keys[pod.uid] = pod.key

    def release(self, uid: str) -> None:
        """Take back what a pod holds, if anything."""
        self._keys.pop(uid, None)
        self._init_memory.pop(uid, None)
        if holding := self.holdings.pop(uid, None):
            self.free = self.machine.give(self.free, holding)

    def report(self, observed_at: float | None = None) -> bytes:
        """A `NodeTopology`, or a `NodeResourceTopology` if it started from counts."""
        return msgspec.json.encode(self.node_topology(observed_at) if self.machine.has_ids else self.counts())

    def node_topology(self, observed_at: float | None = None) -> dict[str, Any]:
        machine, free = self.machine, self.free
        zones = [
            {
                "id": zone,
                "memoryGroup": ids_of(free.groups[zone]) if free.groups else [],
                "resources": {
                    name: {"allocatable": str(machine.allocatable[row][zone]), "free": str(free.amounts[row][zone])}
                    for name, row in machine.rows.items()
                },
                "distances": [machine.distances[zone][other] for other in machine.zone_ids if machine.distances],
            }
            for zone in machine.zone_ids
        ]
        spec = {
            "kubelet": {
                "topologyPolicy": machine.policy.value,
                "topologyScope": "pod" if machine.pod_scope else "container",
                "cpuPolicy": "static" if CPU in machine.aligned else "none",
                "memoryPolicy": "Static" if machine.memory_rows else "None",
                "options": list(machine.options),
            },
            "cpus": msgspec.json.decode(msgspec.json.encode(self._cpus)),
            "reservedCpus": format_cpuset(machine.reserved),
            "freeCpus": format_cpuset(free.cpus),
            "zones": zones,
            "podUids": list(self.holdings),
            "podAllocations": [
                {"uid": uid, "cpus": format_cpuset(holding.cpus), "zones": _held_by_zone(holding.amounts)}
                for uid, holding in self.holdings.items()
                if holding.cpus or holding.amounts
            ],
        }
        if observed_at is not None:
            spec["observedAt"] = format_micro_time(observed_at)
        return {"apiVersion": "berthd.io/v1alpha1", "kind": OWN_KIND, "metadata": {"name": self.node}, "spec": spec}

    def counts(self) -> dict[str, Any]:
        """The node as a `NodeResourceTopology`."""
        machine = self.machine
        figures = {
            name: (machine.total_by_zone(name), machine.by_zone(machine.empty, name), machine.by_zone(self.free, name))
            for name in sorted(machine.aligned)
        }
        attributes = {
            "topologyManagerPolicy": machine.policy.value,
            "topologyManagerScope": "pod" if machine.pod_scope else "container",
            "nodeTopologyPodsFingerprint": fingerprint_of(self._keys.values()),
        }
        zones = [
            {
                "name": f"node-{zone}",
                "type": "Node",
                "resources": [
                    {
                        "name": name,
                        "capacity": str(total[zone]),
                        "allocatable": str(most[zone]),
                        "available": str(left[zone]),
                    }
                    for name, (total, most, left) in figures.items()
                ],
            }
            for zone in machine.zone_ids
        ]
        return {
            "apiVersion": "topology.node.k8s.io/v1alpha2",
            "kind": NODE_RESOURCE_KIND,
            "metadata": {"name": self.node},
            "attributes": [{"name": name, "value": value} for name, value in attributes.items()],
            "zones": zones,
        }


def _memory_of_init_containers(demand: AlignmentDemand, verdict: Admitted) -> Counter[tuple[str, int]]:
    """Return, by resource and zone, the memory that no later container reuses. Blocks that span zones stay held."""
    left = Counter({(name, zone): amount for name, zone, amount in verdict.holding.amounts if is_memory(name)})
    for request, share in zip(demand.requests, verdict.shares, strict=True):
        for name, amount in request.memory if request.role is not Role.INIT else ():
            for zone in ids_of(share.memory_zones):
                left[name, zone] -= amount
    return +left


def rejected_at_restart(pods: Sequence[Pod], allocatable: dict[str, str]) -> dict[str, str]:
    """Return the reason, by pod key, for each of a node's pods that a restarting kubelet kills.

    It admits them all again, oldest first, against the Node's `status.allocatable` as it is then.
    """
    free, rejected = parse_resources(allocatable), {}
    for pod in sorted((pod for pod in pods if not pod.finished), key=lambda pod: pod.created_at or 0):
        if short := next((name for name, amount in pod.shape.requests.items() if amount > free.get(name, 0)), None):
            rejected[pod.key] = f"OutOf{short}"
        else:
            free = added(free, pod.shape.requests, -1)
    return rejected


def _held_by_zone(amounts: Sequence[tuple[str, int, int]]) -> list[dict[str, Any]]:
    return [
        {"id": zone, "resources": {name: str(amount) for name, where, amount in amounts if where == zone}}
        for zone in sorted({zone for _, zone, _ in amounts})
    ]
