"""Reads Volcano's HyperNodes, which describe the network as a tree whose leaves are nodes."""

import re

from msgspec import Struct, field

from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.selectors import LabelSelector, Selector, read_selector
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.kinds import Change, Kind


class HyperNodeMember(Struct, frozen=True, gc=False):
    """Selects nodes or HyperNodes in one of three ways."""

    is_node: bool
    name: str
    pattern: re.Pattern[str] | None
    selector: Selector | None


class HyperNode(Struct, frozen=True, gc=False):
    name: str
    tier: int
    """Lower is closer."""
    tier_name: str
    members: tuple[HyperNodeMember, ...]


class _MatchJson(Wire):
    name: str = ""
    pattern: str = ""


class _MemberSelectorJson(Wire):
    exact_match: _MatchJson = field(default_factory=_MatchJson)
    regex_match: _MatchJson = field(default_factory=_MatchJson)
    label_match: LabelSelector | None = None


class _MemberJson(Wire):
    type: str = "Node"
    selector: _MemberSelectorJson = field(default_factory=_MemberSelectorJson)


class _HyperNodeSpec(Wire):
    tier: int = 0
    tier_name: str = ""
    members: tuple[_MemberJson, ...] = ()


class _HyperNodeJson(Wire):
    metadata: ObjectMeta
    spec: _HyperNodeSpec = field(default_factory=_HyperNodeSpec)


def _member(wire: _MemberJson) -> HyperNodeMember:
    text, labels = wire.selector.regex_match.pattern, wire.selector.label_match
    try:
        pattern = re.compile(text) if text else None
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInput(f"regexMatch {quoted(text)}: {error}") from None
    selector = None if labels is None else read_selector(labels)
    return HyperNodeMember(wire.type == "Node", wire.selector.exact_match.name, pattern, selector)


def read_hypernode(raw: bytes) -> HyperNode:
    wire = decode(raw, _HyperNodeJson)
    return HyperNode(wire.metadata.name, wire.spec.tier, wire.spec.tier_name, tuple(map(_member, wire.spec.members)))


HYPERNODES = Kind(
    "HyperNode", "topology.volcano.sh", ("v1alpha1",), "hypernodes", False, read_hypernode, Change.GROUPS, custom=True
)
