"""The annotation that says which resources a node's kubelet aligns.

Pushed reports are kept only in memory. With this annotation a daemon that has just started knows which pods must wait
for the node's next report.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

import msgspec

from berthd.model.formats.errors import BadInput
from berthd.model.formats.wire import Wire, decode
from berthd.model.node import Node

ALIGNS_ANNOTATION = "berthd.io/numa-aligns"


class _AlignsJson(Wire):
    version: Literal[1]
    resources: tuple[str, ...]


def aligns_annotation(resources: Iterable[str]) -> str | None:
    names = tuple(sorted(resources))
    return msgspec.json.encode(_AlignsJson(1, names)).decode() if names else None


def known_to_align(node: Node) -> frozenset[str]:
    """Return the resources that the node aligned when it last pushed a report."""
    return _parsed(node.annotations.get(ALIGNS_ANNOTATION, ""))


@lru_cache(maxsize=64)
def _parsed(text: str) -> frozenset[str]:
    try:
        return frozenset(decode(text, _AlignsJson).resources if text else ())
    except BadInput:
        return frozenset()
