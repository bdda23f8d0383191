"""Queue files, PodGroups and their pods for tests, as plain dictionaries."""

from tempfile import NamedTemporaryFile

import yaml

from berthd.model.formats.times import format_time
from berthd.model.policy.load import parse_policy
from tests.support.embedded import embedded_daemon
from tests.support.objects import pod
from tests.support.planning import NOW

_API_VERSIONS = {
    "volcano": "scheduling.volcano.sh/v1beta1",
    "godel": "scheduling.godel.kubewharf.io/v1alpha1",
    "coscheduling": "scheduling.x-k8s.io/v1alpha1",
}


def queue(name, guaranteed=None, maximum=None, children=(), **properties):
    """A bare number is of CPUs. `preemption_policy` stands for the property `preemption.policy`, and so on."""
    given = {"guaranteed": guaranteed, "max": maximum}
    resources = {key: each if isinstance(each, dict) else {"vcore": each} for key, each in given.items() if each}
    properties = {key.replace("_", "."): str(value) for key, value in properties.items()}
    return {"name": name, "resources": resources, "properties": properties, "queues": list(children)}


def queues_yaml(*queues, delay=None, **partition):
    root = queue("root", children=queues, **({"preemption_delay": delay} if delay else {}))
    return yaml.safe_dump({"partitions": [{"name": "default", "queues": [root], **partition}]})


def policy_with(*queues, more="", **partition):
    """A loaded policy. `more` is TOML that follows the file's name in `[queues]`."""
    with NamedTemporaryFile("w", suffix=".yaml") as file:
        file.write(queues_yaml(*queues, **partition))
        file.flush()
        return parse_policy(f'[queues]\nfile = "{file.name}"\n{more}')


def queued_daemon(directory, *queues, delay=None, **hub_options):
    (directory / "queues.yaml").write_text(queues_yaml(*queues, delay=delay))
    return embedded_daemon('[queues]\nfile = "queues.yaml"', directory / "policy.toml", **hub_options)


def tenant(name, queue=None, cpu=1, *, age=600, labels=None, annotations=None, memory=None, **more):
    """A pod that was created `age` seconds before `NOW`, in the queue `root.QUEUE` and an application of that name."""
    labels = {**({"queue": f"root.{queue}", "applicationId": queue} if queue else {}), **(labels or {})}
    meta = {"labels": labels, "annotations": annotations or {}, "creationTimestamp": format_time(NOW - age)}
    return pod(name, cpu, memory, meta=meta | {"uid": f"uid-{name}"}, **more)


def pod_group(name, min_member, flavour="volcano", **spec):
    metadata, spec = {"name": name, "namespace": "default"}, {"minMember": min_member, **spec}
    return {"apiVersion": _API_VERSIONS[flavour], "kind": "PodGroup", "metadata": metadata, "spec": spec}


def member(name, group, cpu=1, *, flavour="volcano", task=None, queue=None, **more):
    if flavour == "coscheduling":
        return tenant(name, queue, cpu, labels={"scheduling.x-k8s.io/pod-group": group}, **more)
    key = "scheduling.k8s.io/group-name" if flavour == "volcano" else "godel.bytedance.com/pod-group-name"
    annotations = {key: group, **({"volcano.sh/task-spec": task} if task else {})}
    return tenant(name, queue, cpu, annotations=annotations, **more)


def budget(name, allowed, **labels):
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"selector": {"matchLabels": labels}},
        "status": {"disruptionsAllowed": allowed},
    }


def _short(key):
    return key.removeprefix("default/")


def preempted(plan):
    """From each preemptor's name to its node and its victims' names."""
    return {_short(each["pod"]): (each["node"], [*map(_short, each["victims"])]) for each in plan["preemptions"]}


def why_pending(plan):
    return {_short(each["pod"]): each["why"] for each in plan["pending"]}
