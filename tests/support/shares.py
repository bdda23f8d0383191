"""Queue objects for tests, a simulated cluster that runs until it settles, and a second way to compute shares."""

import json
from collections import Counter
from fractions import Fraction
from itertools import count
from tempfile import NamedTemporaryFile

import yaml

from berthd.model.policy.load import parse_policy
from tests.support.planning import NOW, plan_of
from tests.support.queues import tenant

KOORDINATOR = "quota.scheduling.koordinator.sh/"


def _resources(amounts):
    return {key: str(value) for key, value in (amounts if isinstance(amounts, dict) else {"cpu": amounts}).items()}


def volcano_queue(name, weight=1, *, guarantee=None, capability=None, deserved=None, state="Open", **spec):
    """A bare number is of CPUs."""
    amounts = {"capability": capability, "deserved": deserved}
    spec |= {"weight": weight, **{key: _resources(value) for key, value in amounts.items() if value is not None}}
    spec |= {"guarantee": {"resource": _resources(guarantee)}} if guarantee else {}
    made = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "Queue", "metadata": {"name": name}, "spec": spec}
    return made | {"status": {"state": state}}


def volcano_config(plugin="proportion", actions="enqueue, allocate, preempt, reclaim, backfill", **options):
    return {
        "actions": actions,
        "tiers": [{"plugins": [{"name": "priority"}]}, {"plugins": [{"name": plugin, **options}]}],
    }


def volcano_policy(*plugin, more="", **options):
    with NamedTemporaryFile("w", suffix=".conf") as file:
        yaml.safe_dump(volcano_config(*plugin, **options), file)
        file.flush()
        return parse_policy(f'[queues]\nobjects = "volcano"\nvolcano_config = "{file.name}"\n{more}')


def elastic_quota(key, minimum, maximum, group="scheduling.x-k8s.io", **metadata):
    namespace, _, name = key.rpartition("/")
    return {
        "apiVersion": f"{group}/v1alpha1",
        "kind": "ElasticQuota",
        "metadata": {"name": name, "namespace": namespace or "default", **metadata},
        "spec": {"min": _resources(minimum), "max": _resources(maximum)},
    }


def koordinator_quota(key, minimum, maximum, weight=None, namespaces=None, **labels):
    """`is_parent` stands for the label `quota.scheduling.koordinator.sh/is-parent`, and so on."""
    given = {"shared-weight": weight and _resources(weight), "namespaces": namespaces}
    annotations = {KOORDINATOR + name: json.dumps(value) for name, value in given.items() if value}
    labels = {KOORDINATOR + name.replace("_", "-"): value for name, value in labels.items()}
    return elastic_quota(key, minimum, maximum, "scheduling.sigs.k8s.io", labels=labels, annotations=annotations)


def queued(name, queue, cpu=1, *, labels=None, **more):
    """A pod that names its queue in the ways of YuniKorn, Volcano and Koordinator at once."""
    labels = {"queue": queue, f"{KOORDINATOR}name": queue, **(labels or {})}
    return tenant(name, None, cpu, labels=labels, annotations={"scheduling.volcano.sh/queue-name": queue}, **more)


class Simulation:
    """Applies `berthd plan` again and again. A victim leaves at once, and its controller makes a new pod."""

    def __init__(self, objects, policy, make_pod=queued):
        self.objects, self.policy, self.now, self.evictions = list(objects), policy, NOW, 0
        self._make_pod, self._numbers, self._pods = make_pod, count(), {}

    def submit(self, queue, pods, **more):
        for _ in range(pods):
            made = self._make_pod(f"{queue}-{next(self._numbers)}", queue, age=NOW - self.now + 60, **more)
            self._pods[f"{made['metadata']['namespace']}/{made['metadata']['name']}"] = queue, more, made

    def step(self, seconds=60):
        """Return whether anything was placed or evicted."""
        plan = plan_of([*self.objects, *(made for _, _, made in self._pods.values())], self.policy, self.now)
        for entry in plan["placements"] + plan["preemptions"]:
            made = self._pods[entry["pod"]][2]
            made["spec"]["nodeName"], made["status"] = entry["node"], {"phase": "Running"}
            for victim in entry.get("victims", ()):
                queue, more, _ = self._pods.pop(victim)
                self.submit(queue, 1, **more)
                self.evictions += 1
        self.now += seconds
        return bool(plan["placements"] or plan["preemptions"])

    def settle(self):
        """Return the number of running pods in each queue."""
        assert not all(self.step() for _ in range(12)), "it never settles"
        return self.running()

    def running(self):
        return dict(Counter(queue for queue, _, made in self._pods.values() if "nodeName" in made["spec"]))


def fair_shares(pool, siblings):
    """Weighted max-min shares by progressive filling, in exact fractions, with nothing of berthd's.

    A queue is a dictionary of `name`, `weight`, `floor`, `base` and `maximum`, with `demand` or `children`.
    """

    def wanted(queue):
        demand = sum(map(wanted, queue["children"])) if queue.get("children") else queue["demand"]
        return min(queue["maximum"], max(demand, queue["floor"] if queue.get("keeps") else 0))

    level = Fraction(0)
    got = {queue["name"]: Fraction(min(wanted(queue), max(queue["floor"], queue["base"]))) for queue in siblings}
    while (left := pool - sum(got.values())) > 0 and (hungry := [q for q in siblings if got[q["name"]] < wanted(q)]):
        rising = [queue for queue in hungry if queue["base"] + queue["weight"] * level >= queue["floor"]]
        steps = [Fraction(q["floor"] - q["base"], q["weight"]) - level for q in hungry if q not in rising]
        steps += [(wanted(queue) - got[queue["name"]]) / queue["weight"] for queue in rising]
        step = min(steps + ([left / sum(queue["weight"] for queue in rising)] if rising else []))
        level += step
        for queue in rising:
            got[queue["name"]] += queue["weight"] * step
    for queue in siblings:
        got |= fair_shares(got[queue["name"]], queue.get("children", []))
    return got
