"""Kubernetes objects for tests, as plain dictionaries."""

import os
from pathlib import Path

DATA = Path(__file__).parent.parent / "data"
REPOSITORY = Path(__file__).parent.parent.parent
SHARED = Path(os.environ.get("BERTHD_TEST_DATA") or REPOSITORY.parent / "shared")
"""Other people's CRDs and traces, which cannot be shipped. Tests that need them skip where they are absent."""


def node(name, cpu="8", memory="32Gi", labels=None, resources=None, **spec):
    amounts = {"cpu": str(cpu), "memory": memory, "pods": "110", **(resources or {})}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **(labels or {})}},
        "spec": spec,
        "status": {"capacity": amounts, "allocatable": dict(amounts), "conditions": [_READY]},
    }


def pod(name, cpu="1", memory="1Gi", *, on=None, guaranteed=False, resources=None, owner=None, meta=None, **spec):
    """A pod for berthd, running if it is `on` a node. `name` may be `namespace/name`; `owner` is a ReplicaSet's."""
    namespace, _, name = name.rpartition("/")
    requests = {key: str(value) for key, value in {"cpu": cpu, "memory": memory}.items() if value}
    limits = {**(requests if guaranteed else {}), **(resources or {})}
    container = {"name": "app", "image": "pause", "resources": {"requests": requests | limits, "limits": limits}}
    made = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace or "default", **(meta or {})},
        "spec": {"schedulerName": "berthd", "containers": [container], **spec},
    }
    if owner:
        reference = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": owner, "uid": f"uid-{owner}"}
        made["metadata"]["ownerReferences"] = [{**reference, "controller": True}]
    if on:
        made["spec"]["nodeName"] = on
        made["status"] = {"phase": "Running", "conditions": [_READY]}
    return made


_READY = {"type": "Ready", "status": "True"}
