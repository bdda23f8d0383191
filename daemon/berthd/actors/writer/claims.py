"""Allocates and reserves a pod's ResourceClaims before the pod is bound, and undoes that if it is not bound.

Every write is conditional on the version of the claim that was judged. After a conflict, or a write whose outcome is
unknown, the claim is read from the API server and judged again.
"""

import time
from itertools import count
from typing import Any

import anyio
import msgspec

from berthd.actors.hub import Hub
from berthd.actors.messages import Binding
from berthd.actors.writer.calls import is_unknown
from berthd.cluster.listing import Send
from berthd.cluster.port import Reply, Verb, request
from berthd.model.backoff import backoff
from berthd.model.devices.claims import (
    FINALIZER,
    RESOURCE_CLAIMS,
    ClaimAssignment,
    Consumer,
    DeviceAssignment,
    ResourceClaim,
)
from berthd.model.formats.times import format_time
from berthd.model.pod import PODS

_MAX_WRITES = 12
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5
_EXTENDED_CLAIM = "resource.kubernetes.io/extended-resource-claim"

Patch = tuple[dict[str, Any], str]
"""A merge patch, and the subresource that it goes to."""


class _Refused(Exception):
    pass


def waits_for_drivers(assignment: DeviceAssignment) -> bool:
    return any(result.binding_conditions for claim in assignment.claims for result in claim.allocation.devices.results)


class ClaimWriter:
    """Makes the writes for one pod."""

    def __init__(self, hub: Hub, binding: Binding, assignment: DeviceAssignment) -> None:
        self._hub, self._binding, self._assignment = hub, binding, assignment
        self._consumer = Consumer("pods", binding.pod.partition("/")[2], binding.uid)
        self._has_written: set[str] = set()
        """The keys of the claims whose status it has written, or may have."""
        self._has_unknown_write = False

    async def reserve(self, send: Send) -> str:
        """Allocate and reserve every claim. Return why that failed, or nothing."""
        try:
            for assigned in self._assignment.claims:
                known = self._hub.snapshot.objects(RESOURCE_CLAIMS).get(assigned.key)
                await self._converge(
                    send, assigned, known if assigned.uid else await self._create(send, assigned), undo=False
                )
        except _Refused as refused:
            return str(refused)
        return ""

    async def undo(self, send: Send) -> bool:
        """Take back the pod's reservations, and allocations that nobody else uses. Return whether that is certain."""
        is_undone = True
        for assigned in self._assignment.claims:
            try:
                if assigned.key in self._has_written:
                    await self._converge(send, assigned, None, undo=True)
            except _Refused:
                is_undone = False  # the claims controller clears it if it keeps the pod pending
        return is_undone and not self._has_unknown_write

    async def wait_for_drivers(self) -> str:
        """Wait until the binding conditions of all the devices are true. Return why they never will be, or nothing."""
        if not waits_for_drivers(self._assignment):
            return ""
        hub, term, timeout = self._hub, self._hub.gate.term, self._hub.policy.devices.binding_timeout
        with anyio.move_on_after(timeout):
            for check in count(1):
                if hub.draining or hub.gate.term != term or self._binding.uid not in hub.snapshot.holds:
                    return "the pod's room is no longer held"
                is_ready = True
                for assigned in self._assignment.claims:
                    claim = hub.snapshot.objects(RESOURCE_CLAIMS).get(assigned.key)
                    reported = set(claim.true_conditions if claim else ())
                    for result in assigned.allocation.devices.results:
                        if failed := [
                            c for c in result.binding_failure_conditions if (result.device_id, c) in reported
                        ]:
                            return f"device {result.device} of ResourceClaim {assigned.key} reports {failed[0]}"
                        is_ready &= all((result.device_id, wanted) in reported for wanted in result.binding_conditions)
                if is_ready:
                    return ""
                await anyio.sleep(backoff(check, _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS))
        return f"its devices did not meet their binding conditions within {timeout}"

    async def _converge(self, send: Send, assigned: ClaimAssignment, claim: ResourceClaim | None, undo: bool) -> None:
        why, failures = "it kept changing", 0
        for _ in range(_MAX_WRITES):
            if claim is None:
                reply = await send(request(Verb.GET, RESOURCE_CLAIMS, assigned.key))
            elif (patch := self._undoing(assigned, claim) if undo else self._reserving(assigned, claim)) is None:
                return
            else:
                body, subresource = patch
                if claim.resource_version:
                    body.setdefault("metadata", {})["resourceVersion"] = claim.resource_version
                reply = await send(request(Verb.MERGE_PATCH, RESOURCE_CLAIMS, claim.key, body, subresource))
                if subresource and (reply.ok or is_unknown(reply)):
                    self._has_written.add(claim.key)
                    self._has_unknown_write |= not reply.ok
            claim = RESOURCE_CLAIMS.read(reply.body) if reply.ok else None
            if not reply.ok:
                why, failures = reply.message, failures + 1
                if not _may_pass(reply):
                    break
                await anyio.sleep(backoff(failures, _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS))
        raise _Refused(f"writing ResourceClaim {assigned.key} failed: {why}")

    def _reserving(self, assigned: ClaimAssignment, claim: ResourceClaim) -> Patch | None:
        """Return the next write that the claim needs, or None once it is allocated and reserved for the pod."""
        is_ours = claim.uid == assigned.uid if assigned.uid else claim.owner_uid == self._binding.uid
        if claim.terminating or not is_ours:
            raise _Refused(f"ResourceClaim {claim.key} was deleted")
        if claim.allocation and not claim.allocation.has_same_devices(assigned.allocation):
            raise _Refused(f"ResourceClaim {claim.key} has been allocated other devices")
        others = [consumer for consumer in claim.reserved_for if consumer.uid != self._binding.uid]
        if len(others) < len(claim.reserved_for):
            # An earlier attempt left this. Writing it anew defeats a clearing of the claim that may be on its way.
            return None if claim.key in self._has_written else ({"status": {"reservedFor": others}}, "status")
        status: dict[str, Any] = {"reservedFor": [*others, self._consumer]}
        if claim.allocation is None:
            if assigned.config is None:
                raise _Refused(f"ResourceClaim {claim.key} has lost its allocation")
            if FINALIZER not in claim.finalizers:
                return {"metadata": {"finalizers": [*claim.finalizers, FINALIZER]}}, ""
            status["allocation"] = allocation = msgspec.to_builtins(assigned.allocation)
            allocation.setdefault("devices", {})["config"] = msgspec.Raw(assigned.config)
            if waits_for_drivers(self._assignment):
                allocation["allocationTimestamp"] = format_time(time.time())
        return {"status": status}, "status"

    def _undoing(self, assigned: ClaimAssignment, claim: ResourceClaim) -> Patch | None:
        others = [consumer for consumer in claim.reserved_for if consumer.uid != self._binding.uid]
        if len(others) == len(claim.reserved_for):
            return None
        # kube-controller-manager leaves a claim alone that is allocated and reserved for nobody.
        if not others and FINALIZER in claim.finalizers:
            return {"status": {"reservedFor": None, "allocation": None, "devices": None}}, "status"
        return {"status": {"reservedFor": others}}, "status"

    async def _create(self, send: Send, assigned: ClaimAssignment) -> ResourceClaim | None:
        """Create the claim for extended resources. The pod names it first, so that a later leader finds it."""
        binding, extended = self._binding, self._assignment.extended
        namespace, _, name = assigned.key.partition("/")
        named = {"resourceClaimName": name, "requestMappings": [mapping for mapping, _ in extended]}
        patch = {"metadata": {"uid": binding.uid}, "status": {"extendedResourceClaimStatus": named}}
        reply = await send(request(Verb.MERGE_PATCH, PODS, binding.pod, patch, "status"))
        if reply.ok:
            owner = {"apiVersion": "v1", "kind": "Pod", "name": self._consumer.name, "uid": binding.uid}
            metadata = {
                "name": name,
                "namespace": namespace,
                "annotations": {_EXTENDED_CLAIM: "true"},
                "finalizers": [FINALIZER],
                "ownerReferences": [owner | {"controller": True}],
            }
            requests = [
                {"name": wanted.name, "exactly": {"deviceClassName": wanted.device_class, "count": wanted.count}}
                for _, wanted in extended
            ]
            body = {"apiVersion": RESOURCE_CLAIMS.api_version, "kind": RESOURCE_CLAIMS.name, "metadata": metadata}
            body["spec"] = {"devices": {"requests": requests}}
            reply = await send(request(Verb.CREATE, RESOURCE_CLAIMS, f"{namespace}/", body))
            if reply.ok or reply.status == 409:
                return RESOURCE_CLAIMS.read(reply.body) if reply.ok else None
        raise _Refused(f"creating ResourceClaim {assigned.key} failed: {reply.message}")


def _may_pass(reply: Reply) -> bool:
    return reply.status in (409, 429) or is_unknown(reply)
