"""What users stored with berthd 0.1.0 still opens whole, and means what it meant."""

import json
import tomllib

import msgspec
import pytest
from msgspec import inspect

from berthd.model.assignments import CHOICES, VolumeAssignment
from berthd.model.formats.cpuset import parse_cpuset
from berthd.model.formats.manifests import read_manifests
from berthd.model.formats.times import parse_duration
from berthd.model.policy.base import CpuList, Duration, FilePath
from berthd.model.policy.load import bare_type, parse_policy
from berthd.model.policy.root import PolicyFile
from tests.support.commands import berthd
from tests.support.objects import DATA

RELEASE = DATA / "release-0.1.0"
ANSWERS = json.loads((RELEASE / "answers.json").read_text())
POLICIES = {
    **{path.name: path.read_text() for path in sorted((RELEASE / "policies").glob("*.toml"))},
    **json.loads((RELEASE / "manual-policies.json").read_text()),
}


def shaped_like(old, new):
    """`new` without the keys that later releases have added, and without differences in rounding."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: shaped_like(old[key], new[key]) for key in old if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(shaped_like, old, new))
    return old if isinstance(old, float) and new == pytest.approx(old) else new


def assert_holds(written, read, place):
    if isinstance(read, msgspec.Struct):
        names = dict(zip(read.__struct_encode_fields__, read.__struct_fields__, strict=True))
        for key, value in written.items():
            assert_holds(value, getattr(read, names[key]), f"{place}.{key}")
    elif isinstance(written, list):
        for pair in zip(written, read, strict=True):
            assert_holds(*pair, place)
    else:
        parse = {
            Duration: parse_duration,
            CpuList: parse_cpuset,
            FilePath: lambda path: str(RELEASE / "policies" / path),
        }
        assert getattr(read, "value", read) == parse.get(type(read), lambda same: same)(written), place


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_loads_with_every_value_that_it_gives(name):
    assert_holds(
        tomllib.loads(POLICIES[name]), parse_policy(POLICIES[name], str(RELEASE / "policies" / "p.toml")), name
    )


def keys_of(shape, path=""):
    shape = bare_type(shape)
    if isinstance(shape, inspect.StructType):
        return {key for field in shape.fields for key in keys_of(field.type, f"{path}.{field.encode_name}".lstrip("."))}
    if isinstance(shape, inspect.CollectionType):
        return keys_of(shape.item_type, path)
    values = (
        [member.value for member in shape.cls] if isinstance(shape, inspect.EnumType) else getattr(shape, "values", ())
    )
    return {path, *(f"{path}={value}" for value in values)}


def test_every_policy_key_and_value_is_still_known():
    assert set((RELEASE / "policy-keys.txt").read_text().split()) - keys_of(inspect.type_info(PolicyFile)) == set()


def test_the_shipped_queue_file_keeps_its_queues():
    tree = parse_policy('[queues]\nfile = "queues.yaml"', str(RELEASE / "policies" / "p.toml")).queue_file
    assert {path: queue.settings.guaranteed.get("cpu") for path, queue in tree.queues.items()} == {
        "root": None,
        "root.services": 40_000,
        "root.research": 24_000,
        "root.research.training": 16_000,
        "root.research.notebooks": 8000,
        "root.namespaces": None,
    }


@pytest.mark.parametrize("words", ANSWERS["commands"])
def test_movements_topologies_and_annotations_give_the_same_answers(words):
    source = ("-f", RELEASE / "cluster.json", "--config", RELEASE / "berthd.toml", "--now", ANSWERS["now"])
    ran, expected = berthd(*words.split(), *source, "-o", "json"), ANSWERS["commands"][words]
    assert (shaped_like(expected, ran.json), ran.err) == (expected, "")


def test_the_volumes_chosen_for_a_pod_are_read_from_its_annotation():
    pods = {manifest.key: manifest.read() for manifest in read_manifests(str(RELEASE / "cluster.json"))}
    assert pods["default/store"].annotations[CHOICES] == VolumeAssignment({"data": "disk-1"}).annotations()[CHOICES]


@pytest.mark.parametrize("name", ANSWERS["replays"])
def test_a_recording_replays_alike(name):
    ran, expected = (
        berthd("replay", RELEASE / name, "--node-size=10,32Gi", "--thresholds=90", "-ojson"),
        ANSWERS["replays"][name],
    )
    assert shaped_like(expected, ran.json) == expected
