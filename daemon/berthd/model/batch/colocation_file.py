"""Finds the sections of Koordinator's configuration in a file: the ConfigMap, or the bare `colocation-config`."""

from typing import Any

from berthd.model.batch.config_layers import json_object
from berthd.model.formats.documents import json_documents, read_text
from berthd.model.formats.errors import BadInput, printable, quoted

CONFIG_MAP_NAME = "slo-controller-config"
COLOCATION, THRESHOLDS, CPU_BURST = READ_SECTIONS = "colocation-config", "resource-threshold-config", "cpu-burst-config"

ConfigSection = dict[str, Any]


def _section(name: str, text: object) -> ConfigSection:
    if not isinstance(text, str | None):
        raise BadInput(f"{printable(name)} must be a string that holds JSON, not {quoted(text)}")
    try:
        return json_object(text) if text and not text.isspace() else {}
    except BadInput as error:
        raise BadInput(f"{printable(name)}: {error}") from None


def _sections_in(documents: list[dict[str, Any]]) -> dict[str, ConfigSection]:
    if len(documents) == 1 and documents[0].keys().isdisjoint(("kind", "data", *READ_SECTIONS)):
        return {COLOCATION: documents[0]}
    objects = [
        item
        for document in documents
        for item in (document["items"] if isinstance(document.get("items"), list) else [document])
        if isinstance(item, dict)
    ]
    found = []
    for item in objects:
        # `kubectl get -o jsonpath={.data}` gives the data without the ConfigMap around it.
        data, metadata = (item.get("data") or {}) if "kind" in item else item.get("data", item), item.get("metadata")
        is_named = isinstance(metadata, dict) and metadata.get("name") == CONFIG_MAP_NAME
        if isinstance(data, dict) and (not data.keys().isdisjoint(READ_SECTIONS) or is_named):
            found.append(data)
    found = [data for data in found if data] or found[:1]
    if len(found) > 1:
        raise BadInput(f"{len(found)} objects hold Koordinator's configuration; keep one")
    if not found:
        raise BadInput(f"expected one JSON object, or a ConfigMap with the key {COLOCATION}")
    return {name: _section(name, text) if name in READ_SECTIONS else _unread(text) for name, text in found[0].items()}


def _unread(text: object) -> ConfigSection:
    """Decode a section that berthd only names, whatever is wrong with it."""
    try:
        return _section("", text)
    except BadInput:
        return {"text that is not a JSON object": None}


def read_colocation_file(path: str) -> dict[str, ConfigSection]:
    """Return the decoded sections, by their keys in the ConfigMap. An empty file has none."""
    # Much broken JSON is valid YAML with another meaning, and Koordinator would refuse it.
    documents = json_documents(read_text(path), path, flow_yaml=False)
    try:
        return _sections_in([json_object(raw.decode()) for raw in documents]) if documents else {}
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
