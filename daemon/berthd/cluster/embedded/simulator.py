"""Simulates kubelets and controllers in the embedded cluster, for the pods that berthd binds or evicts."""

import time
from itertools import count

from berthd.cluster.embedded.claims import make_claims, release_claims
from berthd.cluster.embedded.objects import Json, Objects, merged
from berthd.model.formats.times import format_time
from berthd.model.pod import PODS, Pod
from berthd.model.workloads import BUDGETS, CONTROLLERS, Budget


class Simulator:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._serials = count(1)
        self._owed_budgets: dict[str, str] = {}
        """From a replacement's key to the budget that gets a disruption back once it runs."""

    def start(self, key: str, pod: Json) -> None:
        """Mark a pod that was just bound as running and ready."""
        ready = {"type": "Ready", "status": "True"}
        status = {"phase": "Running", "startTime": format_time(time.time()), "conditions": [ready]}
        self._objects.put(PODS.id, key, merged(pod, {"status": status}, by_type=True))
        if budget_key := self._owed_budgets.pop(key, None):
            self._adjust_budget(budget_key, 1)

    def stop(self, key: str, pod: Json, budgets: list[Budget]) -> None:
        """Delete an evicted pod at once, and create a replacement if its ReplicaSet exists."""
        evicted = PODS.read(self._objects.raw[PODS.id][key])
        self._objects.delete(PODS.id, key)
        claims = release_claims(self._objects, evicted)
        for budget in budgets:
            self._adjust_budget(budget.key, -1)
        owner, replica_sets = evicted.owner, self._objects.raw[CONTROLLERS["ReplicaSet"].id]
        if owner is None or owner.kind != "ReplicaSet" or f"{evicted.namespace}/{owner.name}" not in replica_sets:
            return
        name = f"{owner.name}-r{next(self._serials)}"
        ours = {key: None for key in pod["metadata"].get("annotations", {}) if key.startswith("berthd.io/")}
        metadata = {
            "name": name,
            "uid": f"uid-{name}",
            "creationTimestamp": format_time(time.time()),
            "annotations": ours,
        }
        new_key = f"{evicted.namespace}/{name}"
        replacement = merged(pod, {"metadata": metadata, "spec": {"nodeName": None}, "status": None})
        status = make_claims(self._objects, claims, new_key, f"uid-{name}")
        self._objects.put(PODS.id, new_key, merged(replacement, {"status": status}))
        if budgets:
            self._owed_budgets[new_key] = budgets[0].key

    def budgets_of(self, pod: Pod) -> list[Budget]:
        if pod.phase != "Running" or pod.terminating:
            return []
        budgets = (BUDGETS.read(raw) for _, raw in self._objects.in_namespace(BUDGETS.id, pod.namespace))
        return [
            budget
            for budget in budgets
            if budget.selector.matches(pod.labels) and (pod.ready or not budget.unready_pods_are_free)
        ]

    def _adjust_budget(self, key: str, change: int) -> None:
        if budget := self._objects.get(BUDGETS.id, key):
            allowed = budget.get("status", {}).get("disruptionsAllowed", 0) + change
            self._objects.put(BUDGETS.id, key, merged(budget, {"status": {"disruptionsAllowed": allowed}}))
