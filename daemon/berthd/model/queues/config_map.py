"""Another system's configuration file, which may be bare or inside the ConfigMap that it is deployed in."""

from typing import Any

from berthd.model.formats.documents import load_yaml
from berthd.model.formats.errors import BadInput, quoted


def only_document(text: str, source: str, key: str, literal: bool) -> tuple[Any, str]:
    """Return the file's one YAML document, and its place for messages. `key` is its name in a ConfigMap."""
    documents = load_yaml(text, source, literal)
    if embedded := [found for document in documents for found in _embedded_files(document, key)]:
        source = f"{source}: data.{key}"
        documents = [document for file in embedded for document in load_yaml(file, source, literal)]
    if len(documents) != 1:
        raise BadInput(f"{source}: expected one document, found {len(documents)}")
    if isinstance(documents[0], dict) and "kind" in documents[0]:
        raise BadInput(f"{source}: this {quoted(documents[0]['kind'])} has no data.{key}")
    return documents[0], source


def _embedded_files(document: Any, key: str) -> list[str]:
    if not isinstance(document, dict) or "kind" not in document:
        return []
    if isinstance(items := document.get("items"), list):
        return [found for item in items for found in _embedded_files(item, key)]
    data = document.get("data")
    return [text] if isinstance(data, dict) and isinstance(text := data.get(key), str) else []
