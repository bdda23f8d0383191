"""Storage objects for tests, as plain dictionaries."""

from tests.support.objects import pod

HOSTNAME, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
DRIVER = "disks.example.com"


def _storage_object(kind, name, **fields):
    return {"apiVersion": "storage.k8s.io/v1", "kind": kind, "metadata": {"name": name}, **fields}


def storage_class(name, provisioner="kubernetes.io/no-provisioner", mode="WaitForFirstConsumer", zones=()):
    allowed = (
        {"allowedTopologies": [{"matchLabelExpressions": [{"key": ZONE, "values": list(zones)}]}]} if zones else {}
    )
    return _storage_object("StorageClass", name, provisioner=provisioner, volumeBindingMode=mode, **allowed)


def csi_driver(name=DRIVER, publishes_capacity=True):
    return _storage_object("CSIDriver", name, spec={"storageCapacity": publishes_capacity})


def csi_node(node, limits):
    drivers = [{"name": name, "nodeID": node, "allocatable": {"count": count}} for name, count in limits.items()]
    return _storage_object("CSINode", node, spec={"drivers": drivers})


def capacity(name, of_class, size, labels, **fields):
    topology = None if labels is None else {"matchLabels": labels}
    fields = {"storageClassName": of_class, "capacity": size, "nodeTopology": topology, **fields}
    return _storage_object("CSIStorageCapacity", name, **fields)


def attachment(volume_name, node, driver=DRIVER):
    spec = {"attacher": driver, "nodeName": node, "source": {"persistentVolumeName": volume_name}}
    return _storage_object("VolumeAttachment", f"{volume_name}-{node}", spec=spec)


def affinity(key, *values, operator="In"):
    term = {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}
    return {"required": {"nodeSelectorTerms": [term]}}


def volume(name, of_class="local", size="10Gi", *, on=None, modes=("ReadWriteOnce",), labels=None, source=None, **spec):
    """A local volume if it is `on` a node, else one of `DRIVER` unless `source` says otherwise."""
    if on:
        spec = {"nodeAffinity": affinity(HOSTNAME, on), **spec}
    source = source or (
        {"local": {"path": f"/mnt/{name}"}} if on else {"csi": {"driver": DRIVER, "volumeHandle": name}}
    )
    spec = {"storageClassName": of_class, "capacity": {"storage": size}, "accessModes": list(modes), **source, **spec}
    metadata, status = {"name": name, "labels": labels or {}}, {"phase": "Available"}
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec, "status": status}


def claim(name, of_class="local", size="1Gi", *, modes=("ReadWriteOnce",), meta=None, **spec):
    requests = {"requests": {"storage": size}}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name, "namespace": "default", **(meta or {})},
        "spec": {"storageClassName": of_class, "accessModes": list(modes), "resources": requests, **spec},
        "status": {"phase": "Pending"},
    }


def bound(a_claim, a_volume):
    """The two as the PersistentVolume controller leaves them."""
    a_claim["metadata"].setdefault("annotations", {})["pv.kubernetes.io/bind-completed"] = "yes"
    a_claim["spec"]["volumeName"] = a_volume["metadata"]["name"]
    a_volume["spec"]["claimRef"] = {"namespace": "default", "name": a_claim["metadata"]["name"]}
    a_claim["status"] = a_volume["status"] = {"phase": "Bound"}
    return [a_claim, a_volume]


def pod_with(name, *claims, **options):
    """Each of `claims` is a claim's name, or a whole source such as `{"ephemeral": ...}`."""
    sources = [{"persistentVolumeClaim": {"claimName": each}} if isinstance(each, str) else each for each in claims]
    return pod(name, volumes=[{"name": f"v{position}", **each} for position, each in enumerate(sources)], **options)


def ephemeral(of_class="local", size="1Gi"):
    return {"ephemeral": {"volumeClaimTemplate": {"spec": claim("", of_class, size)["spec"]}}}
