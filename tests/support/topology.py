"""Topology reports and aligned pods for tests, as plain dictionaries."""

import json

from berthd.model.formats.cpuset import format_cpuset, parse_cpuset
from tests.support.objects import DATA, pod

GPU = "nvidia.com/gpu"


def cpus_of(zones=2, per_zone=8, threads=2):
    """Zone z has CPUs z * per_zone and up; siblings are neighbours; each zone is a socket."""
    return [
        {"id": cpu, "core": cpu // threads, "socket": cpu // per_zone, "zone": cpu // per_zone}
        for cpu in range(zones * per_zone)
    ]


def node_topology(name, free=None, *, cpus=None, policy="single-numa-node", scope="container", options=(), **spec):
    """Two zones of 8 CPUs unless `cpus` says otherwise. Memory is pinned if `zones` lists it."""
    cpus = cpus or cpus_of()
    pins_memory = any("memory" in zone.get("resources", {}) for zone in spec.get("zones", ()))
    reserved = spec.get("reservedCpus", "")
    kubelet = {"topologyPolicy": policy, "topologyScope": scope, "cpuPolicy": "static", "options": list(options)}
    return {
        "apiVersion": "berthd.io/v1alpha1",
        "kind": "NodeTopology",
        "metadata": {"name": name},
        "spec": {
            "kubelet": kubelet | {"memoryPolicy": "Static" if pins_memory else "None"},
            "cpus": cpus,
            "reservedCpus": reserved,
            "freeCpus": format_cpuset((1 << len(cpus)) - 1 & ~parse_cpuset(reserved)) if free is None else free,
            **spec,
        },
    }


def numatopology(name, allocatable, *, cpus=None, policy="single-numa-node", **spec):
    """As its exporter writes it: zeros are left out, and core ids start again in each socket."""
    cpus, detail = cpus or cpus_of(), {}
    for cpu in cpus:
        cores = sorted({each["core"] for each in cpus if each["socket"] == cpu["socket"]})
        fields = {"numa": cpu["zone"], "socket": cpu["socket"], "core": cores.index(cpu["core"])}
        detail[str(cpu["id"])] = {key: value for key, value in fields.items() if value}
    return {
        "apiVersion": "nodeinfo.volcano.sh/v1alpha1",
        "kind": "Numatopology",
        "metadata": {"name": name},
        "spec": {
            "policies": {"CPUManagerPolicy": "static", "TopologyManagerPolicy": policy},
            "cpuDetail": detail,
            "numares": {"cpu": {"allocatable": allocatable, "capacity": len(cpus)}},
            **spec,
        },
    }


def zone_counts(name, resources, **attributes):
    """A NodeResourceTopology. `resources` maps a name to (capacity, allocatable, available) for each zone."""
    zones = [
        {
            "name": f"node-{zone}",
            "type": "Node",
            "resources": [
                {"name": name, **dict(zip(("capacity", "allocatable", "available"), map(str, rows[zone]), strict=True))}
                for name, rows in resources.items()
            ],
        }
        for zone in range(len(next(iter(resources.values()))))
    ]
    attributes = {"topologyManagerPolicy": "single-numa-node", **attributes}
    return {
        "apiVersion": "topology.node.k8s.io/v1alpha2",
        "kind": "NodeResourceTopology",
        "metadata": {"name": name},
        "attributes": [{"name": key, "value": value} for key, value in attributes.items() if value],
        "zones": zones,
    }


def aligned(name, cpu, on=None, memory="128Mi", **more):
    """A Guaranteed pod whose uid is `uid-NAME`."""
    return pod(name, cpu, memory, on=on, guaranteed=True, meta={"uid": f"uid-{name}", **more.pop("meta", {})}, **more)


def pod_of(name, containers, guaranteed=True):
    """From containers in the form that the cases have."""
    made = aligned(name, 1, containers=[], initContainers=[])
    for each in containers:
        requests = {"cpu": str(each["cpu"]), "memory": each.get("memory", "128Mi"), **each.get("extra", {})}
        limits = {key: value for key, value in requests.items() if guaranteed or key != "cpu"}
        container = {"name": each["name"], "image": "pause", "resources": {"requests": requests, "limits": limits}}
        if each.get("sidecar"):
            container["restartPolicy"] = "Always"
        made["spec"]["initContainers" if each.get("init") else "containers"].append(container)
    return made


def load_cases(name):
    machines = json.loads((DATA / "numa/machines.json").read_text())
    cases = [json.loads(line) for line in (DATA / f"numa/{name}.jsonl").read_text().splitlines()]
    for case in cases:
        rows = machines[case["machine"]]["cpus"]
        case["cpus"] = [dict(zip(("id", "core", "socket", "zone"), row, strict=True)) for row in rows]
    return cases


def report_of(case, name="n1"):
    zones = [
        {
            "id": zone,
            "memoryGroup": next((group for group in case.get("memory_groups", ()) if zone in group), []),
            "resources": {
                resource: {"allocatable": str(rows["allocatable"][zone]), "free": str(rows["free"][zone])}
                for resource, rows in case.get("zones", {}).items()
            },
        }
        for zone in sorted({cpu["zone"] for cpu in case["cpus"]})
    ]
    settings = {key: case[key] for key in ("cpus", "policy", "scope", "options") if key in case}
    return node_topology(name, case["free"], reservedCpus=case["reserved"], zones=zones, **settings)
