"""Misspelt and misplaced fields are named, and no field that Kubernetes really has is taken for one."""

import json
import re

import pytest
import yaml
from kubernetes_asyncio import client

from berthd.model.catalog import KINDS
from berthd.model.formats.misspellings import misspelt_fields
from tests.support.commands import berthd
from tests.support.objects import SHARED, node, pod


def filled(type_name, depth=0):
    """A value with every field that the Kubernetes client's model of that name has."""
    if item := re.fullmatch(r"[lL]ist\[(.*)\]", type_name):
        return [filled(item[1], depth)]
    model = getattr(client, type_name, None)
    if model is None or depth > 9:
        return None
    return {model.attribute_map[name]: filled(kind, depth + 1) for name, kind in model.openapi_types.items()}


def filled_from(schema):
    if "items" in schema:
        return [filled_from(schema["items"])]
    return {name: filled_from(field) for name, field in schema.get("properties", {}).items()} or None


@pytest.mark.parametrize("kind", [kind for kind in KINDS if hasattr(client, f"V1{kind.name}")], ids=lambda k: k.id)
def test_no_real_field_is_reported(kind):
    assert misspelt_fields(json.dumps(filled(f"V1{kind.name}")).encode(), kind.read) == []


def test_no_field_of_a_real_crd_is_reported():
    if not (paths := sorted((SHARED / "crds").rglob("*.yaml"))):
        pytest.skip("the CRDs belong to others and are not here")
    kinds, reported = {kind.id: kind for kind in KINDS}, []
    for crd in (document for path in paths for document in yaml.load_all(path.read_text(), yaml.CSafeLoader)):
        if kind := crd and kinds.get(crd["metadata"]["name"]):
            for version in crd["spec"]["versions"]:
                whole = json.dumps(filled_from(version["schema"]["openAPIV3Schema"])).encode()
                reported += [f"{kind.id}: {mistake}" for mistake in misspelt_fields(whole, kind.read)]
    assert reported == []


CONTAINER = {"name": "web", "image": "pause"}


@pytest.mark.parametrize(
    ("spec", "warning"),
    [
        (
            {"containers": [CONTAINER | {"resources": {"request": {"cpu": "64"}}}]},
            "'spec.containers[0].resources.request' is ignored; did you mean requests?",
        ),
        ({"containers": [CONTAINER | {"requests": {}}]}, "'spec.containers[0].requests' is ignored; it belongs under"),
        (
            {"containers": [CONTAINER | {"nodeSelector": {}}]},
            "nodeSelector' is ignored; it belongs under the pod's spec",
        ),
        ({"nodeselector": {"a": "b"}}, "did you mean nodeSelector?"),
        ({"node_selector": {"a": "b"}}, "did you mean nodeSelector?"),
        ({"affinity": {"podAntiAfinity": {}}}, "did you mean podAntiAffinity?"),
        ({"tolerations": [{"operator": "exists"}]}, "may not be 'exists' (valid: Equal, Exists, Gt, Lt)"),
    ],
)
def test_plan_names_the_mistake_once(tmp_path, spec, warning):
    (path := tmp_path / "objects.json").write_text(json.dumps([node("n1"), pod("a", **spec), pod("b", **spec)]))
    ran = berthd("plan", path)
    assert (ran.code, ran.err.count("\n")) == (0, 1)
    assert "item 2: Pod default/a and 1 more: " in ran.err and warning in ran.err


@pytest.mark.parametrize("odd", ["1e999", "9" * 5000, "[" * 800 + "]" * 800], ids=["float", "integer", "nesting"])
def test_a_skipped_field_may_hold_anything(tmp_path, odd):
    (path := tmp_path / "objects.json").write_text(json.dumps([node("n1"), pod("a", x="ODD")]).replace('"ODD"', odd))
    assert [entry["node"] for entry in berthd("plan", path, "-o", "json").json["placements"]] == ["n1"]
