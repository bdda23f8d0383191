"""DeviceClasses, ResourceSlices and ResourceClaims for tests, as plain dictionaries."""

from collections import Counter

from tests.support.queues import tenant

DRIVER = "gpu.example.com"
GPUS = "gpu.deviceclass.resource.k8s.io/devices"
PCIE_ROOT, NUMA_NODE = "resource.kubernetes.io/pcieRoot", "resource.kubernetes.io/numaNode"


def _object(kind, name, spec, **metadata):
    return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def selecting(*expressions):
    return [{"cel": {"expression": expression}} for expression in expressions]


def device_class(name="gpu", driver=DRIVER, **spec):
    return _object("DeviceClass", name, {"selectors": selecting(f"device.driver == '{driver}'"), **spec})


def device(name, attributes=None, capacity=None, **fields):
    """An attribute's type is that of its Python value. A capacity is a quantity, or its whole entry."""
    types = {int: "int", bool: "bool", str: "string"}
    made = {"name": name, **fields}
    if attributes:
        made["attributes"] = {key: {types[type(value)]: value} for key, value in attributes.items()}
    if capacity:
        made["capacity"] = {
            key: value if isinstance(value, dict) else {"value": value} for key, value in capacity.items()
        }
    return made


def shareable(name, share="1000"):
    return device(name, capacity={"share": share}, allowMultipleAllocations=True)


def resource_slice(host, devices, driver=DRIVER, name=None, **spec):
    """`devices` is a list, or a number of plain ones. With no `host`, `spec` must say which nodes they reach."""
    devices = [device(f"gpu-{number}") for number in range(devices)] if isinstance(devices, int) else devices
    pool = {"name": host or "fabric", "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "pool": pool, "devices": devices, **({"nodeName": host} if host else {}), **spec}
    return _object("ResourceSlice", name or f"{pool['name']}-{driver}", spec)


def request(name="gpu", count=1, share=None, class_name="gpu", **exactly):
    size = {"allocationMode": "All"} if count is None else {"count": count}
    capacity = {"capacity": {"requests": {"share": str(share)}}} if share else {}
    return {"name": name, "exactly": {"deviceClassName": class_name, **size, **capacity, **exactly}}


def claim(name, *requests, **devices):
    spec = {"devices": {"requests": list(requests) or [request()], **devices}}
    return _object("ResourceClaim", name, spec, namespace="default")


def template(name, *requests):
    return _object("ResourceClaimTemplate", name, {"spec": claim(name, *requests)["spec"]}, namespace="default")


def using(*claims):
    """The part of a pod's spec that names these claims."""
    return {"resourceClaims": [{"name": f"c{n}", "resourceClaimName": name} for n, name in enumerate(claims)]}


def claimant(name, *requests, constraints=(), make=tenant, **more):
    """A pending pod, and the claim of the same name that was made for it from a template."""
    made = make(name, resourceClaims=[{"name": "gpus", "resourceClaimTemplateName": "t"}], **more)
    made.setdefault("status", {})["resourceClaimStatuses"] = [{"name": "gpus", "resourceClaimName": name}]
    its_claim = claim(name, *requests, constraints=list(constraints))
    its_claim["metadata"]["ownerReferences"] = [{"kind": "Pod", "name": name, "uid": f"uid-{name}", "controller": True}]
    return [made, its_claim]


def holder(name, host, *devices, share=None, **more):
    """A running pod, and its claim, which has these devices of its node."""
    made, its_claim = claimant(name, request(count=len(devices), share=share), on=host, **more)
    shared = {"shareID": f"share-{name}", "consumedCapacity": {"share": str(share)}} if share else {}
    results = [{"request": "gpu", "driver": DRIVER, "pool": host, "device": one, **shared} for one in devices]
    on_host = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [host]}]}
    its_claim["metadata"]["finalizers"] = ["resource.kubernetes.io/delete-protection"]
    its_claim["status"] = {
        "allocation": {"devices": {"results": results}, "nodeSelector": {"nodeSelectorTerms": [on_host]}},
        "reservedFor": [{"resource": "pods", "name": name, "uid": f"uid-{name}"}],
    }
    return [made, its_claim]


def given(plan):
    """From each placed pod's name to the names of its devices."""
    return {
        entry["pod"].removeprefix("default/"): [one["device"] for held in entry["devices"].values() for one in held]
        for entry in plan["placements"]
    }


def results_of(stored_claim):
    return stored_claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", [])


def served_twice(stored_claims):
    """The devices that more than one claim has to itself."""
    results = (result for stored in stored_claims for result in results_of(stored) if "shareID" not in result)
    return [held for held, count in Counter((one["pool"], one["device"]) for one in results).items() if count > 1]
