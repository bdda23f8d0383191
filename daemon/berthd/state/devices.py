"""Joins ResourceClaims to their pods, and ResourceSlices to their nodes, as they enter the cache.

A pod then carries its devices, so a session that removes the pod frees them. An allocated claim that no pod on a node
accounts for is *loose*, and its devices are taken whatever a session does.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from berthd.model.devices.charges import allocated_devices, charges_for, least_devices
from berthd.model.devices.claims import EXTENDED_RESOURCES, RESOURCE_CLAIMS, Allocation, ResourceClaim
from berthd.model.devices.classes import DEVICE_CLASSES, DeviceClass
from berthd.model.devices.inventory import NodeDevices, class_allocatable, extended_classes
from berthd.model.devices.slices import RESOURCE_SLICES, TAINT_RULES, ResourceSlice, reaches
from berthd.model.kinds import Kind
from berthd.model.node import NODES, Node
from berthd.model.pausing import shared_checkpoint
from berthd.model.pod import PODS, Pod
from berthd.model.shape import with_device_requests
from berthd.state.store import Store, Version


class LooseClaim(Struct, frozen=True, gc=False):
    allocation: Allocation
    is_being_released: bool
    """All its consumers have ended, so kube-controller-manager is about to give its devices back."""
    only_user: str
    """The key of the pod that names it, if exactly one does."""


def without_devices(node: Node) -> Node:
    """Return the node as it was read."""
    if not node.from_devices:
        return node
    allocatable = {name: amount for name, amount in node.allocatable.items() if name not in node.from_devices}
    return replace(node, allocatable=allocatable, from_devices=frozenset())


class DeviceJoin:
    def __init__(self, objects: Mapping[str, Store[Any]]) -> None:
        self._objects = objects
        self._users: dict[str, set[str]] = {}
        """By a claim's key: the keys of the unfinished pods that name it."""
        self._stale_claims: set[str] = set()
        self._loose: Store[LooseClaim] = Store()
        self._slices: dict[str, dict[str, ResourceSlice]] = {}
        """By node, with "" for those that are not local to one."""
        self._classes: dict[str, DeviceClass] = {}
        self._providers: dict[str, DeviceClass] = {}
        self._nodes: dict[str, tuple[Node, Node, NodeDevices]] = {}
        """Each node that has devices: as it was read, with its devices counted, and its devices."""

    def record_pod(self, key: str, old: Pod | None, new: Pod | None) -> Pod | None:
        """Note a pod's new version, or its deletion, and return what the cache should store for now."""
        for entry in old.resource_claims if old else ():
            self._stale_claims.add(entry.key)
            if (users := self._users.get(entry.key)) is not None:
                users.discard(key)
                if not users:
                    del self._users[entry.key]
        for entry in new.resource_claims if new and not new.finished else ():
            if not entry.key:
                continue
            self._stale_claims.add(entry.key)
            self._users.setdefault(entry.key, set()).add(key)
        if new is None or any(len(self._users.get(entry.key, ())) > 1 for entry in new.resource_claims):
            return new  # who is charged for a shared claim is settled once, in `changed_pods`
        return self._joined(new, {entry.key: "" for entry in new.resource_claims})

    def record_node(self, pods: Mapping[str, Pod]) -> None:
        """Note that these pods' node has come or gone. Sessions do not see the pods of a node that is gone."""
        self._stale_claims.update(entry.key for pod in pods.values() for entry in pod.resource_claims)

    def record(self, kind: Kind[Any], key: str, old: Any, new: Any) -> set[str] | None:
        """Note a change to an object of DRA. Return the nodes whose devices it changes, or None for all."""
        if kind is RESOURCE_CLAIMS:
            self._stale_claims.add(key)
            return set()
        if kind is DEVICE_CLASSES:
            self._classes = dict(self._objects[kind.id].publish())
            self._providers = extended_classes(self._classes)
            self._stale_claims.update(self._users)
        elif kind is RESOURCE_SLICES:
            if old:
                del self._slices[old.node][key]
                if not self._slices[old.node]:
                    del self._slices[old.node]
            if new:
                self._slices.setdefault(new.node, {})[key] = new
            if "" not in (nodes := {version.node for version in (old, new) if version}):
                for node in nodes:
                    self._nodes.pop(node, None)
                return nodes
        elif kind is not TAINT_RULES:
            return set()
        self._nodes.clear()
        return None

    def with_devices(self, name: str, node: Node | None) -> tuple[Node | None, NodeDevices | None]:
        """Return the node with its devices counted in `allocatable`, and those devices."""
        known = self._nodes.pop(name, None)
        if node is None or not self._slices:
            return node, None
        if known is None or known[0] is not node:
            read, node = node, without_devices(node)
            remote = (found for found in self._slices.get("", {}).values() if reaches(found.reach, name, node.labels))
            if not (slices := [*self._slices.get(name, {}).values(), *remote]):
                return node, None
            devices = NodeDevices(node, slices, list(self._objects[TAINT_RULES.id].publish().values()))
            counted = class_allocatable(node, devices, self._providers)
            known = (
                read,
                replace(node, allocatable={**node.allocatable, **counted}, from_devices=frozenset(counted)),
                devices,
            )
        self._nodes[name] = known
        return known[1], known[2]

    def changed_pods(self) -> list[Pod]:
        """Bring the loose claims up to date, and return the pods whose claims have changed, as they now are."""
        stale, self._stale_claims = self._stale_claims, set()
        holders: dict[str, str] = {}
        for key in stale:
            shared_checkpoint()
            self._put_loose(key, self._objects[RESOURCE_CLAIMS.id].get(key))
        pods = [self._pod(key) for key in sorted({user for key in stale for user in self._users.get(key, ())})]
        return [joined for pod in pods if pod and (joined := self._joined(pod, holders)) != pod]

    def publish(self) -> Version[LooseClaim]:
        return self._loose.publish()

    def _pod(self, key: str) -> Pod | None:
        pod: Pod | None = self._objects[PODS.id].get(key)
        return pod

    def _holder(self, claim_key: str) -> str:
        """Return the one pod that is charged for an allocated claim: the first of its users that is on a node."""
        users = filter(None, map(self._pod, self._users.get(claim_key, ())))
        return min((pod.key for pod in users if self._objects[NODES.id].get(pod.node)), default="")

    def _put_loose(self, key: str, claim: ResourceClaim | None) -> None:
        loose = None
        if claim and claim.allocation:
            is_waited_for = False
            for consumer in claim.reserved_for:
                pod = self._pod(f"{key.partition('/')[0]}/{consumer.name}") if consumer.is_pod else None
                has_ended = consumer.is_pod and (pod is None or pod.finished or consumer.uid not in ("", pod.uid))
                is_accounted_for = pod and pod.key in self._users.get(key, ()) and self._objects[NODES.id].get(pod.node)
                is_waited_for |= not (has_ended or is_accounted_for)
            if is_waited_for or not self._holder(key):
                users = self._users.get(key, set())
                is_being_released = bool(claim.reserved_for) and not is_waited_for
                loose = LooseClaim(claim.allocation, is_being_released, min(users) if len(users) == 1 else "")
        if loose != self._loose.get(key):
            self._loose.put(key, loose)

    def _joined(self, pod: Pod, holders: dict[str, str]) -> Pod:
        shared_checkpoint()
        entries, charges, charged = [], Counter[str](), set[str]()
        for entry in pod.resource_claims:
            claim: ResourceClaim | None = self._objects[RESOURCE_CLAIMS.id].get(entry.key)
            entries.append(replace(entry, claim=claim, is_shared=len(self._users.get(entry.key, ())) > 1))
            if claim is None or claim.key in charged:
                continue
            charged.add(claim.key)
            if claim.key not in holders:
                holders[claim.key] = self._holder(claim.key)
            if holders[claim.key] in ("", pod.key):
                counts = (
                    allocated_devices(claim.spec, claim.allocation) if claim.allocation else least_devices(claim.spec)
                )
                charges += charges_for(counts, self._classes, as_extended=entry.name != EXTENDED_RESOURCES)
        return replace(pod, resource_claims=tuple(entries), shape=with_device_requests(pod.shape, charges))
