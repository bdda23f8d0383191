"""Binds a pod's volumes before the pod. Its room stays held meanwhile, and is given back if this fails.

If the provisioner gives up, by removing `selected-node`, the next attempt prefers another node. After `bind_timeout`
the pod waits without its room. After a restart the work carries on from the `claimRef` or `selected-node`.
"""

from itertools import count

import anyio

from berthd.actors.hub import Hub
from berthd.actors.messages import Binding, KubeEvent, Subject
from berthd.cluster.listing import Send
from berthd.cluster.port import NO_REPLY, Request, Verb, request
from berthd.decide.shared_nodes import missing_for
from berthd.decide.volumes.progress import BindClaim, ClaimFailed, next_step
from berthd.model.assignments import VolumeAssignment
from berthd.model.backoff import backoff
from berthd.model.storage import BOUND_BY_CONTROLLER, CLAIMS, SELECTED_NODE, VOLUMES

_FIRST_CHECK_SECONDS = 0.02
_LONGEST_CHECK_SECONDS = 0.5
_TELL_AFTER_SECONDS = 5.0


async def bind_volumes(hub: Hub, binding: Binding, assignment: VolumeAssignment, send: Send) -> str:
    """Write the choices, and wait until every claim is bound. Return why that failed, or nothing."""
    work, timeout = _VolumeBinding(hub, binding, assignment, send), hub.policy.volumes.bind_timeout
    checks, tell_at = count(1), anyio.current_time() + _TELL_AFTER_SECONDS
    with anyio.move_on_after(timeout):
        while not (why := await work.advance()) and work.unbound:
            if anyio.current_time() >= tell_at:
                tell_at = float("inf")
                note = f"Room is held on {binding.node} until these claims are bound: {', '.join(work.unbound)}"
                hub.send_event(
                    KubeEvent(Subject("Pod", binding.pod, binding.uid), "WaitingForVolumes", note, "Binding")
                )
            await anyio.sleep(backoff(next(checks), _FIRST_CHECK_SECONDS, _LONGEST_CHECK_SECONDS))
        return why
    return f"these claims were not bound within {timeout}: {', '.join(work.unbound)}"


class _VolumeBinding:
    def __init__(self, hub: Hub, binding: Binding, assignment: VolumeAssignment, send: Send) -> None:
        self._hub, self._binding, self._send, self._term = hub, binding, send, hub.gate.term
        self._choices = assignment.volumes
        self._written: dict[str, BindClaim] = {}
        self._overtaken: dict[str, BindClaim] = {}
        """Writes that met a newer version, which the watch has yet to bring."""
        self.unbound = list(self._choices)

    async def advance(self) -> str:
        """Check every claim, then write what is due. Return why the pod cannot be bound, or nothing."""
        hub, binding, snapshot = self._hub, self._binding, self._hub.snapshot
        state = snapshot.state(binding.node)
        if hub.draining or hub.gate.term != self._term or binding.uid not in snapshot.holds:
            return "the pod's room is no longer held"
        if state is None:
            return f"node {binding.node} is gone"
        namespace = binding.pod.partition("/")[0]
        steps = {
            name: next_step(snapshot, f"{namespace}/{name}", chosen, state.node, self._written.get(name))
            for name, chosen in self._choices.items()
        }
        self.unbound = [name for name, step in steps.items() if step is not None]
        if failed := next((step for step in steps.values() if isinstance(step, ClaimFailed)), None):
            return failed.why
        # Bound now, it would only be rejected by the kubelet.
        if missing := missing_for(state, snapshot.holds[binding.uid].pod):
            return f"its room on {binding.node} was taken while it waited for its volumes ({missing[0]})"
        # Existing volumes first: they are what somebody else may take, and nothing should be made in vain.
        writes = sorted(
            (step for step in steps.values() if isinstance(step, BindClaim)), key=lambda write: write.volume is None
        )
        for write in writes:
            if self._overtaken.get(write.claim.name) == write:
                break
            reply = await self._send(_request(write, binding.node))
            if reply.ok:
                self._written[write.claim.name] = write
                continue
            if reply.status in (404, 409):
                self._overtaken[write.claim.name] = write
            elif reply.status not in (NO_REPLY, 429) and reply.status < 500:
                return f"writing the choice for claim {write.claim.name} failed: {reply.message}"
            break
        return ""


def _request(write: BindClaim, node: str) -> Request:
    """Return the write, conditional on the version that was judged, so that nobody else's choice is overwritten."""
    version = {"resourceVersion": write.target.resource_version} if write.target.resource_version else {}
    if write.volume is None:
        patch = {"metadata": {**version, "annotations": {SELECTED_NODE: node}}}
        return request(Verb.MERGE_PATCH, CLAIMS, write.claim.key, patch)
    namespace, _, name = write.claim.key.partition("/")
    reference = {"apiVersion": "v1", "kind": CLAIMS.name, "namespace": namespace, "name": name, "uid": write.claim.uid}
    metadata = {**version, "annotations": {BOUND_BY_CONTROLLER: "yes"}}
    return request(
        Verb.MERGE_PATCH, VOLUMES, write.volume.name, {"metadata": metadata, "spec": {"claimRef": reference}}
    )
