"""Reads LimitRanges and ResourceQuotas, as far as they bear on pods that the webhook turns into batch pods."""

from msgspec import Struct, field

from berthd.model.formats.quantity import Quantity, Resources, parse_resources
from berthd.model.formats.selectors import Requirement, Selector
from berthd.model.formats.wire import ObjectMeta, Wire, decode
from berthd.model.kinds import Change, Kind


class Limit(Struct, frozen=True, gc=False):
    """One item of a LimitRange."""

    per_pod: bool
    """Otherwise it is per container."""
    least: Resources
    most: Resources
    defaulted: frozenset[str]
    has_ratio: frozenset[str]
    """The resources whose limit may be only so many times their request."""


class LimitRange(Struct, frozen=True, gc=False):
    namespace: str
    name: str
    limits: tuple[Limit, ...]


class _LimitJson(Wire):
    type: str = ""
    min: dict[str, Quantity] = {}
    max: dict[str, Quantity] = {}
    default: dict[str, Quantity] = {}
    default_request: dict[str, Quantity] = {}
    max_limit_request_ratio: dict[str, Quantity] = {}


class _RangeSpec(Wire):
    limits: tuple[_LimitJson, ...] = ()


class _RangeJson(Wire):
    metadata: ObjectMeta
    spec: _RangeSpec = field(default_factory=_RangeSpec)


def _limit(wire: _LimitJson) -> Limit:
    least, most, defaulted = parse_resources(wire.min), parse_resources(wire.max), wire.default | wire.default_request
    return Limit(wire.type == "Pod", least, most, frozenset(defaulted), frozenset(wire.max_limit_request_ratio))


def read_limit_range(raw: bytes) -> LimitRange:
    wire = decode(raw, _RangeJson)
    limits = tuple(_limit(limit) for limit in wire.spec.limits if limit.type in ("Pod", "Container"))
    return LimitRange(wire.metadata.namespace or "default", wire.metadata.name, limits)


class Quota(Struct, frozen=True, gc=False):
    """A ResourceQuota without its usage, which changes with every pod."""

    namespace: str
    name: str
    hard: Resources
    scopes: Selector
    """Each requirement's key is a scope's name."""


class _ScopeJson(Wire):
    scope_name: str = ""
    operator: str = "Exists"
    values: tuple[str, ...] = ()


class _ScopeSelector(Wire):
    match_expressions: tuple[_ScopeJson, ...] = ()


class _QuotaSpec(Wire):
    hard: dict[str, Quantity] = {}
    scopes: tuple[str, ...] = ()
    scope_selector: _ScopeSelector = field(default_factory=_ScopeSelector)


class _QuotaJson(Wire):
    metadata: ObjectMeta
    spec: _QuotaSpec = field(default_factory=_QuotaSpec)


def read_quota(raw: bytes) -> Quota:
    wire = decode(raw, _QuotaJson)
    written = (*map(_ScopeJson, wire.spec.scopes), *wire.spec.scope_selector.match_expressions)
    scopes = tuple(
        Requirement(quantities.scope_name, quantities.operator, quantities.values).checked() for quantities in written
    )
    return Quota(
        wire.metadata.namespace or "default", wire.metadata.name, parse_resources(wire.spec.hard), Selector(scopes)
    )


LIMIT_RANGES = Kind("LimitRange", "", ("v1",), "limitranges", True, read_limit_range)
QUOTAS = Kind("ResourceQuota", "", ("v1",), "resourcequotas", True, read_quota, Change.NAMESPACES)
