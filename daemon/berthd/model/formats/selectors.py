"""Matches label selectors and node selector terms, and interns the label sets that they are matched against."""

import re
from collections.abc import Hashable, Mapping
from functools import lru_cache

from msgspec import Struct

from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.wire import Wire

SIGNATURE_BITS = 2048
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_LABEL_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")
NODE_OPERATORS = (*_LABEL_OPERATORS, "Gt", "Lt")
REMEMBERED_WORKLOADS = 2048
"""Bounds each cache of what replicas share. Replicas arrive together, and a larger one would mostly keep the dead."""


def signature_of(item: Hashable) -> int:
    """Return the item's bits in a Bloom filter. A node's filter says which label pairs its pods cannot have."""
    rest, first = divmod(hash(item), SIGNATURE_BITS)
    return 1 << first | 1 << rest % SIGNATURE_BITS


def namespace_signature(namespace: str) -> int:
    """Return the bits of the pods in a namespace, which tell them from pods with the same labels in another."""
    return signature_of((None, namespace))


class Labels(dict[str, str]):
    """Labels or annotations, shared between the objects that have the same ones. Never change one."""

    __slots__ = ("_hash",)
    _hash: int

    def __hash__(self) -> int:  # type: ignore[override]
        return self._hash


@lru_cache(maxsize=REMEMBERED_WORKLOADS)
def _interned(items: tuple[tuple[str, str], ...]) -> Labels:
    labels = Labels(items)
    labels._hash = hash(frozenset(items))
    return labels


def intern_labels(labels: Mapping[str, str]) -> Labels:
    return _interned(tuple(labels.items()))


NO_LABELS = intern_labels({})


class Requirement(Struct, frozen=True, gc=False):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def accepts(self, value: str | None) -> bool:
        """Return whether a label with this value, or None for an absent one, meets the requirement."""
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        if value is None or len(self.values) != 1 or not all(map(_INTEGER.fullmatch, (value, self.values[0]))):
            return False
        return int(value) > int(self.values[0]) if self.operator == "Gt" else int(value) < int(self.values[0])

    def checked(self, operators: tuple[str, ...] = _LABEL_OPERATORS) -> "Requirement":
        if self.operator not in operators:
            raise BadInput(f"selector operator {quoted(self.operator)} is not one of {', '.join(operators)}")
        if bool(self.values) == (self.operator in ("Exists", "DoesNotExist")):
            needs = "takes no values" if self.values else "needs values"
            raise BadInput(f"selector operator {self.operator} on {quoted(self.key)} {needs}")
        return self

    def __str__(self) -> str:
        match self.operator, self.values:
            case "In", (value,):
                return f"{self.key}={value}"
            case "Exists", _:
                return self.key
            case "DoesNotExist", _:
                return f"!{self.key}"
        return f"{self.key} {self.operator.lower()} ({','.join(self.values)})"


class Selector(Struct, frozen=True, gc=False, cache_hash=True):
    """Requirements that must all hold. With none, it matches everything."""

    requirements: tuple[Requirement, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        for requirement in self.requirements:  # noqa: SIM110 - a generator doubles the cost of this hot call
            if not requirement.accepts(labels.get(requirement.key)):
                return False
        return True

    def __and__(self, other: "Selector") -> "Selector":
        return Selector(tuple(dict.fromkeys(self.requirements + other.requirements)))

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """Labels that every matching label set has, under which an index can file the selector."""
        exact = (rule for rule in self.requirements if rule.operator == "In" and len(rule.values) == 1)
        return [(rule.key, rule.values[0]) for rule in exact]

    @property
    def signature(self) -> int:
        """Bloom bits that every matching label set has."""
        bits = 0
        for pair in self.pairs:
            bits |= signature_of(pair)
        return bits

    def __str__(self) -> str:
        return ",".join(map(str, self.requirements))


EVERYTHING = Selector()
NOTHING = Selector((Requirement("", "In"),))


def selector_for(labels: Mapping[str, str]) -> Selector:
    return Selector(tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items())))


class LabelSelector(Wire):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()


def read_selector(wire: LabelSelector | None) -> Selector:
    """Convert a LabelSelector. As in Kubernetes, an absent one matches nothing and an empty one everything."""
    if wire is None:
        return NOTHING
    return selector_for(wire.match_labels) & Selector(
        tuple(expression.checked() for expression in wire.match_expressions)
    )


class NodeTerm(Struct, frozen=True, gc=False, rename="camel"):
    """One alternative of a node affinity. An empty term matches nothing."""

    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()

    def matches(self, node_name: str, labels: Mapping[str, str]) -> bool:
        return (
            bool(self.match_expressions or self.match_fields)
            and all(rule.accepts(labels.get(rule.key)) for rule in self.match_expressions)
            and all(rule.key == "metadata.name" and rule.accepts(node_name) for rule in self.match_fields)
        )

    def checked(self) -> "NodeTerm":
        for requirement in self.match_expressions + self.match_fields:
            requirement.checked(NODE_OPERATORS)
        return self


class NodeSelector(Wire):
    node_selector_terms: tuple[NodeTerm, ...] = ()

    def terms(self) -> tuple[NodeTerm, ...]:
        return tuple(term.checked() for term in self.node_selector_terms)
