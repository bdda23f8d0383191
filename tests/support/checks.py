"""What must hold on a cluster whatever happened, worked out from the API server's objects and none of berthd's code."""

import re
from collections import Counter, defaultdict
from fractions import Fraction

_SCALES = {"": 1, "n": Fraction(1, 10**9), "u": Fraction(1, 10**6), "m": Fraction(1, 1000)}
_SCALES |= {suffix: 1000**power for power, suffix in enumerate("kMGTPE", 1)}
_SCALES |= {f"{suffix}i": 1024**power for power, suffix in enumerate("KMGTPE", 1)}


def amount(quantity):
    """A Kubernetes quantity as an exact number of CPUs, bytes or pieces."""
    number, suffix = re.fullmatch(r"([-+0-9.]+(?:[eE][-+]?[0-9]+)?)([A-Za-z]*)", str(quantity)).groups()
    return Fraction(number) * _SCALES[suffix]


def requests_of(pod):
    spec = pod["spec"]
    running, starting = Counter(), Counter()
    for container in spec.get("initContainers", []):
        starting |= running + _requests(container)
        if container.get("restartPolicy") == "Always":
            running += _requests(container)
    for container in spec["containers"]:
        running += _requests(container)
    return Counter({**(running | starting), **_requests(spec), "pods": 1}) + _amounts(spec.get("overhead", {}))


def takes_room(pod):
    return "nodeName" in pod["spec"] and pod["status"]["phase"] not in ("Succeeded", "Failed")


def overcommitted(cluster, ignore=()):
    """One line for each resource of a node that its pods ask more of than it has. Assert that there are none."""
    asked = defaultdict(Counter)
    for pod in filter(takes_room, cluster.list("pods")):
        asked[pod["spec"]["nodeName"]] += requests_of(pod)
    offered = {node["metadata"]["name"]: _amounts(node["status"]["allocatable"]) for node in cluster.list("nodes")}
    return [
        f"{node}: {resource} {float(total):g} of {float(has[resource]):g}"
        for node, has in offered.items()
        for resource, total in asked[node].items()
        if total > has[resource] and resource not in ignore
    ]


def _requests(owner):
    return _amounts(owner.get("resources", {}).get("requests", {}))


def _amounts(quantities):
    return Counter({resource: amount(quantity) for resource, quantity in quantities.items()})
