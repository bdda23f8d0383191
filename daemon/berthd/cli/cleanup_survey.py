"""Finds what berthd left in a cluster, and whether one is still running there. It changes nothing."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import anyio
import msgspec

from berthd.actors.controllers.waker import WOKEN_AT
from berthd.cluster.lease import LEASES
from berthd.cluster.listing import Listing, list_kind
from berthd.cluster.port import Cluster, Page, Request, Verb, request
from berthd.decide.batch.sync import OWNER_ANNOTATION, held_by, is_ours, node_patch, topology_patch
from berthd.decide.unenforced import NOT_ENFORCED
from berthd.decide.webhook import NOT_BATCH
from berthd.decide.webhook.profiles import PROFILED
from berthd.model.assignments import CHOICES
from berthd.model.batch.colocation_node import asks_for_batch, topology_zones
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import BATCH_CPU
from berthd.model.formats.times import format_duration, parse_time
from berthd.model.formats.wire import Condition, ObjectMeta, Wire, decode
from berthd.model.kinds import Kind
from berthd.model.movement import MOVEMENTS
from berthd.model.node import NODES, Node
from berthd.model.pod import PODS, Pod
from berthd.model.policy.root import Policy
from berthd.model.queues.history import QUEUE_HISTORIES
from berthd.model.topology import NODE_RESOURCE_TOPOLOGIES
from berthd.model.topology.known import ALIGNS_ANNOTATION
from berthd.model.topology.prediction import PREDICTION

T = TypeVar("T")

POD_ANNOTATIONS = (PREDICTION, CHOICES, NOT_ENFORCED, NOT_BATCH, PROFILED, WOKEN_AT)
"""Those that berthd writes. Others with its prefix are the user's."""

_DEFAULT_LEASE_NAME = re.compile(r"berthd(-[0-9a-f]{8})?")


@dataclass(frozen=True)
class Removal:
    what: str
    subject: str
    request: Request


@dataclass
class Survey:
    removals: list[Removal] = field(default_factory=list)
    batch_pods: list[str] = field(default_factory=list)
    workloads: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)


class _Spec(Wire):
    """The spec of a Lease, or any level of a workload's spec down to its pod template."""

    holder_identity: str = ""
    renew_time: str | None = None
    lease_duration_seconds: int = 0
    scheduler_name: str = ""
    template: "_Template | None" = None
    job_template: "_Template | None" = None


class _Template(Wire):
    spec: _Spec = msgspec.field(default_factory=_Spec)


class _Status(Wire):
    conditions: tuple[Condition, ...] = ()


class _Named(Wire):
    metadata: ObjectMeta


class _Object(_Named):
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


def _outline(name: str, group: str) -> Kind[_Object]:
    return Kind(name, group, ("v1",), f"{name.lower()}s", True, partial(decode, shape=_Object))


_LEASES = _outline(LEASES.name, LEASES.group)
_MOVEMENTS = Kind(
    MOVEMENTS.name, MOVEMENTS.group, MOVEMENTS.versions, MOVEMENTS.plural, False, partial(decode, shape=_Named)
)
_QUEUE_HISTORIES = replace(_MOVEMENTS, name=QUEUE_HISTORIES.name, plural=QUEUE_HISTORIES.plural)
_WORKLOADS = (
    *(_outline(name, "apps") for name in ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet")),
    *(_outline(name, "batch") for name in ("CronJob", "Job")),
    _outline("ReplicationController", ""),
)


async def _list(cluster: Cluster, kind: Kind[T], handle: Callable[[T, bytes], None], required: bool = False) -> str:
    """Pass each object to a handler. Return the API version, or "" if an optional kind is absent or forbidden."""

    async def deliver(page: Page) -> None:
        for delta in page.deltas:
            try:
                value = kind.read(delta.raw)
            except BadInput as error:
                if kind.salvage is None:
                    continue  # berthd could not read it either, and so wrote nothing to it
                value = kind.salvage(delta.raw, str(error))
            handle(value, delta.raw)

    outcome = await list_kind(cluster.send, kind, deliver)
    if isinstance(outcome, Listing):
        return outcome.api_version
    if outcome.status in (403, 404) and not required:
        return ""
    raise BadInput(f"cannot list {kind.id}: {outcome.message}")


async def _leases(cluster: Cluster, policy: Policy) -> dict[str, _Spec]:
    """Return the policy's Lease and, unless it is for one pool, every visible Lease that has a default name."""
    own, leases = policy.election.lease_key(policy.cluster), {}

    def handle(lease: _Object, _: bytes) -> None:
        if _DEFAULT_LEASE_NAME.fullmatch(lease.metadata.name) and lease.metadata.namespace != "kube-node-lease":
            leases[lease.metadata.key] = lease.spec

    if not policy.cluster.node_selector:
        await _list(cluster, _LEASES, handle)
    reply = await cluster.send(request(Verb.GET, LEASES, own))
    if reply.ok:
        leases[own] = decode(reply.body, _Object).spec
    elif reply.status != 404:
        raise BadInput(f"cannot tell whether a berthd is running: reading Lease {own}: {reply.message}")
    return leases


async def running_berthd(cluster: Cluster, policy: Policy) -> str:
    """Return the evidence that a berthd is still running, or nothing."""
    held = {key: lease for key, lease in (await _leases(cluster, policy)).items() if lease.holder_identity}
    for key, lease in held.items():
        seconds_left = (
            parse_time(lease.renew_time) + lease.lease_duration_seconds - time.time() if lease.renew_time else 0
        )
        if seconds_left > 0:
            return (
                f"a berthd is running: {lease.holder_identity} holds the Lease {key}. Stop every berthd first; "
                f"if it has crashed, its Lease lapses in {format_duration(seconds_left)}"
            )
    if held:
        # The Lease looks lapsed, but this clock may be ahead of its holder's: see whether it is still being renewed.
        await anyio.sleep(2 * policy.election.retry_period)
        for key, lease in (await _leases(cluster, policy)).items():
            if lease.holder_identity and lease != held.get(key):
                return f"a berthd is running: {lease.holder_identity} renews the Lease {key}. Stop every berthd first"
    return ""


async def _survey_nodes(
    cluster: Cluster, policy: Policy, found: Survey, nodes: dict[str, Node], pods: dict[str, list[Pod]]
) -> None:
    """Find the figures and annotations to remove from Nodes. `pods` has the batch pods of each node."""
    topologies: dict[str, bytes] = {}
    version = await _list(cluster, NODE_RESOURCE_TOPOLOGIES, lambda report, raw: topologies.update({report.node: raw}))
    owner, others, still_held = policy.election.lease_key(policy.cluster), 0, 0
    for name, node in nodes.items():
        in_pool = policy.manages(node)
        if in_pool and ALIGNS_ANNOTATION in node.annotations:
            unmarked = {"metadata": {"annotations": {ALIGNS_ANNOTATION: None}}}
            write = request(Verb.MERGE_PATCH, NODES, name, unmarked, "status")
            found.removals.append(Removal("NUMA annotations from Nodes", f"Node {name}", write))
        if not (is_ours(node, policy.colocation) if in_pool else node.annotations.get(OWNER_ANNOTATION) == owner):
            if in_pool and BATCH_CPU in node.allocatable:
                others += 1
            continue
        # Zones go first: once the Node's mark is gone, nothing says that their figures were berthd's.
        if (raw := topologies.get(name)) and (patch := topology_patch(raw, topology_zones(raw), None)):
            write = msgspec.structs.replace(
                request(Verb.MERGE_PATCH, NODE_RESOURCE_TOPOLOGIES, name, patch), api_version=version
            )
            found.removals.append(Removal("batch figures from nodes' zones", f"Node {name}", write))
        if held := held_by(pods.get(name, ())):
            still_held += 1
        if patch := node_patch(node, None, held, owner):
            write = request(Verb.MERGE_PATCH, NODES, name, patch, "status")
            found.removals.append(Removal("batch figures and annotations from Nodes", f"Node {name}", write))
    if still_held:
        found.warnings.append(
            f"{still_held} of the nodes still advertise the batch resources that their pods hold, since a restarting "
            "kubelet would kill those pods otherwise; run cleanup again once they have ended"
        )
    if others:
        found.warnings.append(f"batch figures that berthd did not write are left alone, on {others} of the nodes")


async def _survey_workloads(cluster: Cluster, policy: Policy, found: Survey) -> dict[str, str]:
    """Record the workloads that name berthd. Return, by uid, the name to report for each, such as its Deployment's."""
    controllers, unseen = {}, []

    def handle(kind: Kind[Any], workload: _Object, _: bytes) -> None:
        spec, meta = workload.spec, workload.metadata
        while inner := spec.template or spec.job_template:
            spec = inner.spec
        ended = any(
            condition.type in ("Complete", "Failed") and condition.status == "True"
            for condition in workload.status.conditions
        )
        if controller := next((owner for owner in meta.owner_references if owner.controller), None):
            controllers[meta.uid] = f"{controller.kind} {meta.namespace}/{controller.name}"
        elif spec.scheduler_name in policy.scheduler.names and not ended:
            found.workloads.add(f"{kind.name} {meta.key}")

    for kind in _WORKLOADS:
        if not await _list(cluster, kind, partial(handle, kind)):
            unseen.append(kind.plural)
    if unseen:
        found.warnings.append(
            f"these credentials may not list {', '.join(unseen)}, so only those that have pods now are named; "
            "give an administrator's --kubeconfig to see all"
        )
    return controllers


async def survey(cluster: Cluster, policy: Policy) -> Survey:
    found = Survey()
    nodes: dict[str, Node] = {}
    batch_pods_by_node: dict[str, list[Pod]] = {}
    await _list(cluster, NODES, lambda node, _: nodes.update({node.name: node}), required=True)
    pool = {name for name, node in nodes.items() if policy.manages(node)}
    controllers = await _survey_workloads(cluster, policy, found)

    def take_pod(pod: Pod, raw: bytes) -> None:
        if pod.node and asks_for_batch(pod):
            batch_pods_by_node.setdefault(pod.node, []).append(pod)
        node = pod.node or pod.nominated_node
        if node and node not in pool and policy.cluster.node_selector:
            return
        patch: dict[str, Any] = {}
        written = decode(raw, _Named).metadata.annotations  # a Pod keeps only those that decide something
        if annotations := {name: None for name in POD_ANNOTATIONS if name in written}:
            patch["metadata"] = {"uid": pod.uid, "annotations": annotations}
        if pod.nominated_node and not pod.node and policy.schedules(pod):
            patch["status"] = {"nominatedNodeName": None}
        if patch:
            write = request(Verb.MERGE_PATCH, PODS, pod.key, patch, "status")
            found.removals.append(Removal("annotations and nominations from pods", f"Pod {pod.key}", write))
        if pod.finished or pod.terminating:
            return
        if asks_for_batch(pod):
            found.batch_pods.append(f"{pod.key} ({f'on {pod.node}' if pod.node else 'pending'})")
        if policy.schedules(pod) and pod.owner:
            found.workloads.add(controllers.get(pod.owner.uid, f"{pod.owner.kind} {pod.namespace}/{pod.owner.name}"))
        elif policy.schedules(pod) and not pod.node:
            found.workloads.add(f"Pod {pod.key}")

    await _list(cluster, PODS, take_pod, required=True)
    await _survey_nodes(cluster, policy, found, nodes, batch_pods_by_node)

    def delete(kind: Kind[Any], key: str) -> None:
        found.removals.append(
            Removal(f"{kind.name}s".replace("ys", "ies"), f"{kind.name} {key}", request(Verb.DELETE, kind, key))
        )

    if not policy.cluster.node_selector:  # a Movement does not say which pool's berthd made it
        await _list(cluster, _MOVEMENTS, lambda movement, _: delete(_MOVEMENTS, movement.metadata.name))
    own_history = policy.election.lease_key(policy.cluster).partition("/")[2]

    def take_history(history: _Named, _: bytes) -> None:
        if history.metadata.name == own_history or not policy.cluster.node_selector:
            delete(_QUEUE_HISTORIES, history.metadata.name)

    await _list(cluster, _QUEUE_HISTORIES, take_history)
    for key in await _leases(cluster, policy):
        delete(_LEASES, key)
    return found
