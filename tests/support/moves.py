"""Policies, budgets and Movements for tests of rescheduling, as text and plain dictionaries."""

from berthd.model.formats.times import format_time
from tests.support.objects import pod
from tests.support.planning import NOW


def policy(more="", strategy="bin-packing", name="pack", section=""):
    return f"[rescheduling]\n{section}\n{another(more, strategy, name)}"


def another(more="", strategy="bin-packing", name="pack"):
    """Most tests have workloads of one replica, so they accept the outage unless they say otherwise."""
    more += "" if "min_replicas" in more else "\nmin_replicas = 1"
    return f'\n[[rescheduling.policies]]\nname = "{name}"\nstrategy = "{strategy}"\n{more}\n'


def replica(name, on, cpu=1, memory=None, app=None, annotations=None, labels=None, **spec):
    """Of the ReplicaSet `app`, or of one of its own. Unless given, its share of a node's memory is that of its CPUs."""
    app = app or name
    meta = {"uid": f"uid-pod-{name}", "labels": {"app": app, **(labels or {})}, "annotations": annotations or {}}
    return pod(name, cpu, memory or f"{int(cpu * 4096)}Mi", on=on, owner=app, meta=meta, **spec)


def replica_set(app, replicas=1):
    metadata = {"name": app, "namespace": "default", "uid": f"uid-{app}"}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": app}}}
    return {"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": metadata, "spec": spec}


def budget(app, allowed=None, name=None, **spec):
    made = {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name or app, "namespace": "default"},
        "spec": {"selector": {"matchLabels": {"app": app}}, **spec},
    }
    return made if allowed is None else made | {"status": {"disruptionsAllowed": allowed}}


def movement(name, app, phase="Succeeded", ago=60, now=NOW, source="gone", to="elsewhere", **spec):
    at = format_time(now - ago)
    status = {"phase": phase, "startedAt": at, "deadline": format_time(now - ago + 600)}
    return {
        "apiVersion": "berthd.io/v1alpha1",
        "kind": "Movement",
        "metadata": {"name": name, "creationTimestamp": at},
        "spec": {
            "policy": "pack",
            "plan": name,
            "pod": {"namespace": "default", "name": name, "uid": f"uid-pod-{name}"},
            "podLabels": {"app": app},
            "owner": {"kind": "ReplicaSet", "name": app, "uid": f"uid-{app}"},
            "from": source,
            "to": to,
            **spec,
        },
        "status": status if phase in ("Evicting", "Evicted") else status | {"finishedAt": at},
    }


def moved(plan):
    """From each pod's name to its target."""
    return {each["pod"].removeprefix("default/"): each["to"] for each in plan["moves"]}


def why_stays(plan, node, pod=None):
    (stay,) = (each for each in plan["rescheduling"][0]["stays"] if each["node"] == node)
    return stay["pods"][f"default/{pod}"] if pod else stay["why"]
