"""Valid objects that are large in one way each. A maker takes the size and the pod's name and options."""

from tests.support import storage
from tests.support.objects import node, pod
from tests.support.topology import node_topology

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def busy_cluster(nodes, pods_each=3):
    """Nodes in three zones, each with a taint of its own, a topology report and pods of many workloads."""
    objects = [storage.storage_class("local")]
    for n in range(nodes):
        taints = [{"key": f"own-{n}", "effect": "PreferNoSchedule"}]
        objects += [node(f"n{n}", 16, labels={ZONE: f"z{n % 3}"}, taints=taints), node_topology(f"n{n}")]
        objects += [
            pod(f"r{n}-{k}", "100m", "1Mi", on=f"n{n}", meta={"labels": {"app": f"a{n}-{k}"}}) for k in range(pods_each)
        ]
    return objects


def expression(key, operator, *values):
    return {"key": key, "operator": operator, **({"values": list(values)} if values else {})}


def term(*expressions, key=HOST):
    return {"topologyKey": key, "namespaceSelector": {}, "labelSelector": {"matchExpressions": list(expressions)}}


def with_terms(side, when, make):
    def maker(size, name, **options):
        terms = [make(n) for n in range(size)]
        terms = terms if when == REQUIRED else [{"weight": 1, "podAffinityTerm": made} for made in terms]
        return [pod(name, affinity={side: {when: terms}}, **options)]

    return maker


def with_spec(key, make):
    return lambda size, name, **options: [pod(name, **{key: make(size)}, **options)]


def node_terms(size):
    return [
        {"matchExpressions": [expression(HOST, "NotIn", f"x{n}"), expression(f"k{n}", "DoesNotExist")]}
        for n in range(size)
    ]


def spreads(when):
    def make(size):
        selector = {"matchExpressions": [expression("app", "Exists")]}
        keys = [HOST, ZONE, *(f"k{n}" for n in range(size))]
        return [
            {"topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": when, "labelSelector": selector} for key in keys
        ]

    return make


def containers(size):
    amounts = {"cpu": "1", "memory": "1Mi"}
    return [
        {"name": f"c{n}", "image": "pause", "resources": {"requests": amounts, "limits": amounts}} for n in range(size)
    ]


def host_ports(size):
    ports = [{"containerPort": 1 + n, "hostPort": 1 + n} for n in range(size)]
    return [{"name": "app", "image": "pause", "ports": ports}]


def many_claims(size, name, **options):
    names = [f"{name}-{n}" for n in range(size // 4)]
    return [*map(storage.claim, names), *map(storage.volume, names), storage.pod_with(name, *names, **options)]


def many_resources(size, name, **options):
    resources = {f"example.com/r{n}": "1" for n in range(size)}
    return [node(f"for-{name}", resources=resources), pod(name, resources=resources, **options)]


def odd_node(size, name, **options):
    taints = [{"key": f"t{n}", "effect": ("NoSchedule", "PreferNoSchedule")[n % 2]} for n in range(size)]
    return [node(f"for-{name}", labels={f"l{n}": "x" for n in range(size)}, taints=taints), pod(name, **options)]


def odd_budget(size, name, **options):
    selector = {"matchExpressions": [expression(f"k{n}", "DoesNotExist") for n in range(size)]}
    metadata = {"name": name, "namespace": "default"}
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata}
    return [budget | {"spec": {"maxUnavailable": 1, "selector": selector}}, pod(name, 16, **options)]


def many_services(size, name, **options):
    services = [
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": f"{name}-{n}", "namespace": "default"},
            "spec": {"selector": {f"l{n}": "x"}},
        }
        for n in range(size // 4)
    ]
    return [*services, pod(name, meta={"labels": {f"l{n}": "x" for n in range(size // 4)}}, **options)]


MAKERS = {
    "anti-affinity to absent labels": with_terms(
        "podAntiAffinity", REQUIRED, lambda n: term(expression(f"k{n}", "Exists"))
    ),
    "anti-affinity over absent keys": with_terms("podAntiAffinity", REQUIRED, lambda n: term(key=f"k{n}")),
    "anti-affinity to nobody, by zone": with_terms(
        "podAntiAffinity",
        REQUIRED,
        lambda n: term(expression("app", "Exists"), expression(f"k{n}", "In", "x"), key=ZONE),
    ),
    "preferences against everybody": with_terms(
        "podAntiAffinity", PREFERRED, lambda n: term(expression(f"k{n}", "DoesNotExist"))
    ),
    "preferences that tell all workloads apart": with_terms(
        "podAffinity", PREFERRED, lambda n: term(expression("app", "NotIn", f"a{n}-0"), key=ZONE)
    ),
    "affinity": with_terms("podAffinity", REQUIRED, lambda n: term(expression(f"k{n}", "DoesNotExist"), key=ZONE)),
    "one long selector": lambda size, name, **options: with_terms(
        "podAntiAffinity", REQUIRED, lambda _: term(*(expression(f"k{n}", "DoesNotExist") for n in range(size)))
    )(1, name, **options),
    "node affinity": with_spec(
        "affinity", lambda size: {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": node_terms(size)}}}
    ),
    "node preferences": with_spec(
        "affinity",
        lambda size: {"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": made} for made in node_terms(size)]}},
    ),
    "node selector": with_spec("nodeSelector", lambda size: {f"k{n}": "x" for n in range(size)}),
    "tolerations": with_spec("tolerations", lambda size: [{"key": f"k{n}", "operator": "Exists"} for n in range(size)]),
    "required spread": with_spec("topologySpreadConstraints", spreads("DoNotSchedule")),
    "preferred spread": with_spec("topologySpreadConstraints", spreads("ScheduleAnyway")),
    "host ports": with_spec("containers", host_ports),
    "aligned init containers": lambda size, name, **options: [
        pod(name, guaranteed=True, initContainers=containers(size // 4), **options)
    ],
    "labels": with_spec("meta", lambda size: {"labels": {f"l{n}": "x" for n in range(size)}}),
    "gates": with_spec("schedulingGates", lambda size: [{"name": f"g{n}"} for n in range(size)]),
    "claims": many_claims,
    "resources": many_resources,
    "a node's taints and labels": odd_node,
    "a budget's selector": odd_budget,
    "services": many_services,
}
