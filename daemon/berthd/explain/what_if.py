"""Makes the facts as they would be with nodes drained or added, or with further objects."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from berthd.decide.eviction.budgets import Disruptions
from berthd.decide.placeholders import unallocated_copies
from berthd.explain.answer import not_found
from berthd.explain.plan import offline_session
from berthd.model.annotations import declared_annotations
from berthd.model.batch.usage import NODE_METRICS
from berthd.model.catalog import KINDS
from berthd.model.devices.claims import CLAIM_TEMPLATES, RESOURCE_CLAIMS, ResourceClaim
from berthd.model.devices.slices import RESOURCE_SLICES, on_node
from berthd.model.formats.errors import BadInput
from berthd.model.formats.manifests import Manifest
from berthd.model.groups import PRIORITY_CLASSES
from berthd.model.kinds import Kind
from berthd.model.node import HOSTNAME_LABEL, NODES
from berthd.model.pod import PODS, Pod, belongs_to_node
from berthd.model.policy.root import Policy
from berthd.model.shape import Shape
from berthd.model.topology import REPORT_KINDS
from berthd.model.topology.prediction import PREDICTION
from berthd.model.topology.report import Report
from berthd.state.cache import Cache, Facts
from berthd.state.devices import without_devices
from berthd.state.node_state import NodeState
from berthd.state.store import EMPTY

_CONDITION_TAINTS = "node.kubernetes.io/"
_SYSTEM_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}


class Supposition:
    """Changes to a copy of the facts. `notes` say where the result rests on an assumption."""

    def __init__(self, facts: Facts, policy: Policy, now: float) -> None:
        self._facts, self._policy, self._now = facts, policy, now
        self._objects: dict[Kind[Any], dict[str, Any]] = {
            kind: dict(facts.objects.get(kind.id, EMPTY)) for kind in KINDS
        }
        self._objects[NODE_METRICS] |= {state.node.name: state.usage for state in facts.nodes.values() if state.usage}
        self._shapes: dict[Shape, Shape] = {}
        self.notes: dict[str, None] = {}

    def facts(self) -> Facts:
        cache = Cache()
        self._drop_ended_claims()
        for kind, objects in self._objects.items():
            for key, value in objects.items():
                cache.put(kind, key, value)
        return cache.publish(self._now)

    def drain(self, name: str) -> None:
        """Cordon the node. Its pods are pending again, but for those that belong to it or cannot be evicted."""
        state, pods = self._state(name), self._objects[PODS]
        # A drain waits for each replacement, so a budget blocks it only if it allows no disruption at all.
        budgets = Disruptions(offline_session(self._facts, self._policy, self._now))
        self._objects[NODES][name] = replace(without_devices(state.node), unschedulable=True)
        for pod in sorted(state.pods.values(), key=lambda pod: pod.key):
            if belongs_to_node(pod):
                continue
            if refusal := budgets.refusal(pod):
                self.notes[f"the drain of {name} would be blocked, since {pod.key} cannot be evicted: {refusal}"] = None
                continue
            if pod.owner and not pod.terminating:
                pods[pod.key] = self._for_berthd(self._made_again(pod, pod.key, ""))
                continue
            pods.pop(pod.key, None)
            if not pod.terminating:
                self.notes[f"{pod.key} has no controller, so it would not come back"] = None

    def copy_node(self, name: str, count: int) -> None:
        """Add nodes like this one, empty but for its DaemonSets' and static pods."""
        state = self._state(name)
        taints = tuple(taint for taint in state.node.taints if not taint.key.startswith(_CONDITION_TAINTS))
        for new in self._unused_names(name, count):
            labels = {**state.node.labels, HOSTNAME_LABEL: new}
            self._objects[NODES][new] = replace(
                without_devices(state.node),
                name=new,
                uid=new,
                labels=labels,
                taints=taints,
                unschedulable=False,
                ready=True,
            )
            self._copy_slices(name, new)
            for kind in REPORT_KINDS:
                if report := state.reports.get(kind.id):
                    self._objects[kind][new] = _emptied(report, new)
            for pod in filter(belongs_to_node, state.pods.values()):
                key = f"{pod.key}-{new}"
                self._objects[PODS][key] = replace(
                    self._made_again(pod, key, new), phase="Running", started_at=self._now
                )
        if state.usage:
            self.notes["a new node has no usage report yet, so it offers no batch capacity"] = None

    def add(self, manifests: Iterable[Manifest], as_berthds: bool = True) -> None:
        """Add objects. Each takes the place of any that has its name."""
        read = [(manifest.kind, manifest, manifest.read()) for manifest in manifests if manifest.kind]
        for kind, manifest, value in sorted(read, key=lambda entry: entry[0] is PODS):
            if kind is PODS and not value.node:
                value = self._with_new_claims(self._admitted(value, manifest.place))
                value = self._for_berthd(value) if as_berthds else value
            self._objects[kind][manifest.key] = value

    def vacate(self, kept: Container[str]) -> None:
        """Remove every pod but those with these keys, and those that belong to their nodes."""
        pods = self._objects[PODS].items()
        self._objects[PODS] = {key: pod for key, pod in pods if key in kept or (pod.node and belongs_to_node(pod))}
        for kind in REPORT_KINDS:
            self._objects[kind] = {key: _emptied(report, report.node) for key, report in self._objects[kind].items()}

    def _state(self, name: str) -> NodeState:
        state = self._facts.nodes.get(name)
        if state is None:
            raise not_found("node", name, self._facts.nodes)
        return state

    def _unused_names(self, name: str, count: int) -> list[str]:
        nodes = self._objects[NODES]
        names = (f"{name}-new-{number}" for number in range(1, len(nodes) + count + 1))
        return [candidate for candidate in names if candidate not in nodes][:count]

    def _made_again(self, pod: Pod, key: str, node: str) -> Pod:
        annotations = declared_annotations({key: text for key, text in pod.annotations.items() if key != PREDICTION})
        unplaced = replace(pod, phase="Pending", started_at=None, ready=False, nominated_node="", deleted_at=None)
        again = replace(unplaced, key=key, uid=f"new/{key}", node=node, annotations=annotations, created_at=self._now)
        return self._with_new_claims(replace(again, resource_claims=unallocated_copies(pod, again.uid)))

    def _with_new_claims(self, pod: Pod) -> Pod:
        """Make the claims that kube-controller-manager would make from the pod's templates."""
        entries, claims = [], self._objects[RESOURCE_CLAIMS]
        for entry in pod.resource_claims:
            template = self._objects[CLAIM_TEMPLATES].get(f"{pod.namespace}/{entry.template}")
            spec = entry.claim.spec if entry.claim else template
            if entry.template and entry.key not in claims:
                if spec is None:
                    self.notes[f"ResourceClaimTemplate {pod.namespace}/{entry.template} is not in the input"] = None
                else:
                    entry = replace(entry, key=f"{pod.key}-{entry.name}")
                    claims[entry.key] = ResourceClaim(entry.key, entry.key, spec, owner_uid=pod.uid)
            entries.append(entry)
        return replace(pod, resource_claims=tuple(entries)) if entries else pod

    def _drop_ended_claims(self) -> None:
        """Give back the devices of the pods that the changes have removed."""
        pods, claims = self._objects[PODS], self._objects[RESOURCE_CLAIMS]
        before = self._facts.objects.get(PODS.id, EMPTY)
        removed = {
            pod.uid
            for pod in before.values()
            if pod.resource_claims and getattr(pods.get(pod.key), "uid", "") != pod.uid
        }
        for key, claim in list(claims.items()) if removed else ():
            if claim.reserved_for and all(consumer.uid in removed for consumer in claim.reserved_for):
                claims[key] = replace(claim, allocation=None, reserved_for=())

    def _copy_slices(self, node: str, new: str) -> None:
        slices, reach = self._objects[RESOURCE_SLICES], (on_node(new),)
        for original in [found for found in slices.values() if found.node == node]:
            pool = original.pool[0], f"{original.pool[1]}-{new}"
            devices = tuple(replace(one, id=(*pool, one.id[2]), node=new, reach=reach) for one in original.devices)
            name = f"{original.name}-{new}"
            slices[name] = replace(original, name=name, pool=pool, node=new, reach=reach, devices=devices)

    def _admitted(self, pod: Pod, place: str) -> Pod:
        """Return the pod with the priority that the API server would fill in."""
        name = pod.shape.priority_class
        if not name or pod.shape.priority:
            return pod
        known: Mapping[str, int] = _SYSTEM_PRIORITIES | {
            name: found.value for name, found in self._objects[PRIORITY_CLASSES].items()
        }
        if name not in known:
            raise BadInput(f"{place}: {not_found('PriorityClass', name, known)} (include priorityclasses in the input)")
        return replace(pod, shape=self._shapes.setdefault(pod.shape, replace(pod.shape, priority=known[name])))

    def _for_berthd(self, pod: Pod) -> Pod:
        if self._policy.schedules(pod):
            return pod
        self.notes[f"pods for {pod.shape.scheduler} are placed by berthd's rules here; it may choose other nodes"] = (
            None
        )
        ours = replace(pod.shape, scheduler=self._policy.scheduler.names[0])
        return replace(pod, shape=self._shapes.setdefault(pod.shape, ours))


def _emptied(report: Report, node: str) -> Report:
    figures = report.figures
    supplies = {
        resource: {zone: replace(supply, free=supply.allocatable) for zone, supply in zones.items()}
        for resource, zones in figures.supplies.items()
    }
    free = replace(figures, free_cpus=sum(1 << cpu.id for cpu in figures.cpus), supplies=supplies, memory_groups={})
    return replace(report, node=node, figures=free, listed=frozenset(), holdings={}, fingerprint="")
