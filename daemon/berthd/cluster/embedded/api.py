"""Implements the cluster port in memory. It answers the few API calls that berthd makes as Kubernetes does."""

import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

import anyio
import anyio.lowlevel
import msgspec

from berthd.cluster.embedded.objects import Json, Objects, merged
from berthd.cluster.embedded.simulator import Simulator
from berthd.cluster.embedded.volumes import bind_claim_of
from berthd.cluster.port import NOT_SENT, Page, Reply, Request, Verb, WatchHealth
from berthd.model.formats.manifests import Manifest
from berthd.model.formats.times import format_time
from berthd.model.kinds import Kind
from berthd.model.pod import PODS

_PAGE_OBJECTS = 250


def _failure(status: int, message: str, **details: Any) -> Reply:
    return Reply(
        status, msgspec.json.encode({"kind": "Status", "code": status, "message": message, "details": details})
    )


class EmbeddedCluster:
    def __init__(self) -> None:
        self.objects = Objects()
        self._simulator = Simulator(self.objects)
        self._kinds: Sequence[Kind[Any]] = ()
        self._delivered = anyio.Event()

    def load(self, manifests: Iterable[Manifest]) -> None:
        """Keep the objects as they are given."""
        for manifest in manifests:
            kind_id = manifest.kind.id if manifest.kind else manifest.kind_name
            self.objects.put(kind_id, manifest.key, manifest.raw)

    async def watch(self, kinds: Sequence[Kind[Any]], deliver: Callable[[Page], Awaitable[None]]) -> None:
        self._kinds = kinds
        for kind in kinds:
            await deliver(Page(kind.id, starts_listing=True, ends_listing=True))
        while True:
            await self.objects.changed.wait()
            self.objects.changed = anyio.Event()
            delivered, self._delivered = self._delivered, anyio.Event()
            changes = dict(self.objects.undelivered)
            self.objects.undelivered.clear()
            for kind_id, deltas in changes.items():
                for start in range(0, len(deltas), _PAGE_OBJECTS):
                    await deliver(Page(kind_id, tuple(deltas[start : start + _PAGE_OBJECTS])))
            delivered.set()

    async def catch_up(self) -> None:
        self.objects.changed.set()
        await self._delivered.wait()

    def separate_client(self) -> AbstractAsyncContextManager[Callable[[Request], Awaitable[Reply]]]:
        return nullcontext(self.send)

    def health(self) -> dict[str, WatchHealth]:
        return {kind.id: WatchHealth(kind.api_version, time.time()) for kind in self._kinds}

    async def send(self, request: Request, may_send: Callable[[], bool] | None = None) -> Reply:
        await anyio.lowlevel.checkpoint()
        if may_send and not may_send():
            return Reply(NOT_SENT, b"this berthd does not hold the Lease")
        group = request.api_version.rpartition("/")[0]
        kind_id = f"{request.plural}.{group}" if group else request.plural
        body: Json = msgspec.json.decode(request.body) if request.body else {}
        if not request.name:
            return self._on_collection(request, kind_id, body)
        key = f"{request.namespace}/{request.name}".removeprefix("/")
        stored = self.objects.get(kind_id, key)
        if stored is None:
            return _failure(404, f'{kind_id} "{request.name}" not found')
        expected = body.get("deleteOptions", body).get("preconditions", body.get("metadata", {})).get("uid")
        if expected and expected != (stored["metadata"].get("uid") or key):
            return _failure(409, f"the uid in the precondition ({expected}) is not the object's")
        match request.verb, request.subresource:
            case Verb.CREATE, "binding":
                return self._bind(key, stored, body)
            case Verb.CREATE, "eviction":
                return self._evict(key, stored, body)
            case Verb.GET, _:
                return Reply(200, self.objects.raw[kind_id][key])
            case Verb.DELETE, _:
                self.objects.delete(kind_id, key)
                return Reply(200)
            case Verb.UPDATE, _:
                return Reply(200, self.objects.put(kind_id, key, request.body))
        body.get("metadata", {}).pop("uid", None)
        patched = self.objects.put(kind_id, key, merged(stored, body, request.verb is Verb.STRATEGIC_PATCH))
        if kind_id == "persistentvolumes":
            bind_claim_of(self.objects, key)
        return Reply(200, patched)

    def _on_collection(self, request: Request, kind_id: str, body: Json) -> Reply:
        if request.verb is Verb.GET:
            items = [msgspec.Raw(raw) for _, raw in self.objects.in_namespace(kind_id, request.namespace)]
            return Reply(200, msgspec.json.encode({"metadata": {}, "items": items}))
        key = f"{request.namespace}/{body['metadata']['name']}".removeprefix("/")
        if key in self.objects.raw[kind_id]:
            return _failure(409, f'{kind_id} "{key}" already exists')
        body["metadata"].setdefault("creationTimestamp", format_time(time.time()))
        return Reply(201, self.objects.put(kind_id, key, body))

    def _bind(self, key: str, pod: Json, binding: Json) -> Reply:
        spec = pod.get("spec", {})
        if spec.get("nodeName") or spec.get("schedulingGates") or pod["metadata"].get("deletionTimestamp"):
            return _failure(409, f"pod {key} is already assigned to a node, gated or being deleted")
        patch = {
            "metadata": {"annotations": binding["metadata"].get("annotations") or {}},
            "spec": {"nodeName": binding["target"]["name"]},
            "status": {"conditions": [{"type": "PodScheduled", "status": "True", "reason": None, "message": None}]},
        }
        self._simulator.start(key, merged(pod, patch, by_type=True))
        return Reply(201)

    def _evict(self, key: str, pod: Json, eviction: Json) -> Reply:
        budgets = self._simulator.budgets_of(PODS.read(self.objects.raw[PODS.id][key]))
        if len(budgets) > 1:
            return _failure(500, "This pod has more than one PodDisruptionBudget")
        if budgets and budgets[0].disruptions_allowed <= 0:
            message = "Cannot evict pod as it would violate the pod's disruption budget."
            return _failure(429, message, causes=[{"reason": "DisruptionBudget"}])
        if not eviction.get("deleteOptions", {}).get("dryRun"):
            self._simulator.stop(key, pod, budgets)
        return Reply(201)
