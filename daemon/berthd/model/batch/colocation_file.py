"""Finds Koordinator's `colocation-config` in a file: the bare JSON, or the ConfigMap that holds it."""

from typing import Any

from berthd.model.batch.colocation import json_object
from berthd.model.formats.documents import json_documents, read_text
from berthd.model.formats.errors import BadInput, quoted

CONFIG_MAP_NAME = "slo-controller-config"
CONFIG_MAP_KEY = "colocation-config"


def _config_in(documents: list[dict[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    if len(documents) == 1 and documents[0].keys().isdisjoint(("kind", "data", CONFIG_MAP_KEY)):
        return documents[0], []
    objects = [
        item
        for document in documents
        for item in (document["items"] if isinstance(document.get("items"), list) else [document])
        if isinstance(item, dict)
    ]
    # `kubectl get -o jsonpath={.data}` gives the data without the ConfigMap around it.
    tables = [table for each in objects if isinstance(table := each.get("data", each), dict)]
    values = [table[CONFIG_MAP_KEY] for table in tables if CONFIG_MAP_KEY in table]
    if len(values) > 1:
        raise BadInput(f"{len(values)} objects have the key {CONFIG_MAP_KEY}; keep one")
    names = [meta.get("name") for each in objects if isinstance(meta := each.get("metadata"), dict)]
    if not values and CONFIG_MAP_NAME not in names:
        raise BadInput(f"expected one JSON object, or a ConfigMap with the key {CONFIG_MAP_KEY}")
    text = values[0] if values else None
    if not isinstance(text, str | None):
        raise BadInput(f"{CONFIG_MAP_KEY} must be a string that holds JSON, not {quoted(text)}")
    if not text or text.isspace():
        return {}, [f"{CONFIG_MAP_KEY} is missing or empty, so batch is not enabled"]
    try:
        return json_object(text), []
    except BadInput as error:
        raise BadInput(f"{CONFIG_MAP_KEY}: {error}") from None


def read_colocation_file(path: str) -> tuple[dict[str, Any], list[str]]:
    """The decoded configuration, and warnings."""
    text = read_text(path)
    # Much broken JSON is valid YAML with another meaning, and Koordinator would refuse it.
    documents = json_documents(text, path, flow_yaml=False)
    if not documents:
        return {}, ["the file is empty, so batch is not enabled"]
    try:
        return _config_in([json_object(raw.decode()) for raw in documents])
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
