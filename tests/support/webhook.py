"""The webhook's decision about one pod, with its patch applied."""

import copy
import json

import msgspec

from berthd.decide.webhook import PodReview, admit
from tests.support.planning import session_of


def profile(name="p", meta=None, **spec):
    kind = {"apiVersion": "config.koordinator.sh/v1alpha1", "kind": "ClusterColocationProfile"}
    return kind | {"metadata": {"name": name, **(meta or {})}, "spec": spec}


def patched(subject, patch):
    result = copy.deepcopy(subject)
    for operation in patch:
        *steps, last = operation["path"].split("/")[1:]
        target = result
        for step in steps:
            target = target[int(step)] if isinstance(target, list) else target[step]
        target[last] = operation["value"]
    return result


def mutation_of(subject, *objects, policy, uid="u-1", may_read=True):
    return admit(session_of(objects, policy), PodReview(subject, "default", uid, may_read))


def admitted(subject, *objects, **options):
    """The pod afterwards, and the warnings."""
    before, mutation = copy.deepcopy(subject), mutation_of(subject, *objects, **options)
    assert subject == before
    return patched(subject, json.loads(msgspec.json.encode(mutation.patch))), mutation.warnings


def resources_of(subject):
    return subject["spec"]["containers"][0]["resources"]
