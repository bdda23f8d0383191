"""Reads the shape that the sections of Koordinator's ConfigMap share: keys for the cluster, then entries for pools."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from berthd.model.formats.errors import BadInput, quoted, suggestion
from berthd.model.formats.selectors import LabelSelector, Selector, read_selector
from berthd.model.formats.wire import decode

INT64_MAX = 2**63 - 1
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "a string", dict: "an object"}


class ConfigKey(Struct, frozen=True):
    """One key of a section, and the field of berthd's that it sets."""

    name: str
    type: type
    field: str = ""
    """Empty for a key that berthd ignores."""
    least: int | None = None
    most: int | None = None
    choices: tuple[object, ...] = ()
    """Any other value acts as the first. For an ignored key, these are the values that say what berthd does anyway."""
    why_ignored: str = ""


ConfigKeys = Mapping[str, ConfigKey]


def config_keys(*keys: ConfigKey) -> ConfigKeys:
    """Index the keys by their names in lower case, since Go matches JSON keys in any case."""
    return {key.name.lower(): key for key in keys}


class ConfigLayer(Struct):
    """What one JSON object changes in the layer below it."""

    changes: dict[str, Any] = {}
    out_of_range: list[str] = []
    warnings: list[str] = []


class PoolEntry(Struct, frozen=True):
    """One entry of `nodeConfigs` or `nodeStrategies`."""

    name: str
    selector: Selector
    changes: Mapping[str, Any]


def json_object(text: str) -> dict[str, Any]:
    """Decode a JSON object. `null` is an empty one, as it is to Go."""
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadInput(str(error)) from None
    except RecursionError:
        raise BadInput("JSON is nested too deeply") from None
    if value is not None and not isinstance(value, dict):
        raise BadInput(f"expected a JSON object, not {quoted(value)}")
    return value or {}


def pop_key(given: dict[str, Any], name: str) -> Any:
    """Remove a key, in whatever case it is written, and return its last value."""
    values = [given.pop(key) for key in list(given) if key.lower() == name.lower()]
    return values[-1] if values else None


def read_layer(given: Mapping[str, Any], keys: ConfigKeys) -> ConfigLayer:
    """Read one object's keys. A value of the wrong type raises, as it makes Koordinator drop the whole document."""
    layer = ConfigLayer()
    for name, value in given.items():
        key = keys.get(name.lower())
        if key is None:
            near = suggestion(name, [known.name for known in keys.values()])
            layer.warnings.append(f"unknown key {quoted(name)} is ignored{near}")
            continue
        if value is None:
            continue
        fits_type = type(value) is key.type or (key.type is float and type(value) is int)
        if not fits_type or (type(value) is int and abs(value) > INT64_MAX):
            raise BadInput(f"{key.name} must be {_TYPE_NAMES[key.type]}, not {quoted(value)}")
        if key.least is not None and value < key.least:
            layer.out_of_range.append(f"{key.name} must be at least {key.least}, not {value}")
        elif key.most is not None and value > key.most:
            layer.out_of_range.append(f"{key.name} must be at most {key.most}, not {value}")
        elif key.type is float and value <= 0:
            layer.out_of_range.append(f"{key.name} must be above 0, not {value}")
        if not key.field:
            if value != {} and value not in key.choices:
                layer.warnings.append(f"{key.name} is ignored: {key.why_ignored}")
            continue
        if key.choices and value not in key.choices:
            choices = ", ".join(map(str, key.choices))
            layer.warnings.append(f"{key.name} {quoted(value)} acts as {key.choices[0]}; the choices are {choices}")
            value = key.choices[0]
        layer.changes[key.field] = value
    return layer


def _read_pool_entry(entry: Any, place: str, keys: ConfigKeys) -> tuple[PoolEntry | None, list[str]]:
    if entry is not None and not isinstance(entry, dict):
        raise BadInput(f"expected an object, not {quoted(entry)}")
    given = dict(entry or {})
    name, selector_json = pop_key(given, "name"), pop_key(given, "nodeSelector")
    if not isinstance(name, str | None):
        raise BadInput(f"name must be a string, not {quoted(name)}")
    layer = read_layer(given, keys)
    if selector_json is None:
        return None, ["it has no nodeSelector, so it matches no node"]
    try:
        wire = decode(msgspec.json.encode(selector_json), LabelSelector)
    except BadInput as error:
        raise BadInput(f"nodeSelector: {error}") from None
    warnings = layer.warnings + [
        f"unknown key {quoted(key)} in nodeSelector is ignored, which widens it; labels go under matchLabels"
        for key in selector_json
        if key not in ("matchLabels", "matchExpressions")
    ]
    try:
        selector = read_selector(wire)
    except BadInput as error:
        return None, [f"it matches no node: {error}"]
    if layer.out_of_range:
        warnings.append(f"its nodes get the top level's strategy, because {layer.out_of_range[0]}")
    return PoolEntry(name or place, selector, {} if layer.out_of_range else layer.changes), warnings


def read_pool_entries(given: dict[str, Any], list_name: str, keys: ConfigKeys) -> tuple[list[PoolEntry], list[str]]:
    """Remove the list of pools from a section. Returns the entries that can match a node, and warnings."""
    entries = pop_key(given, list_name)
    if not isinstance(entries, list | None):
        raise BadInput(f"{list_name} must be a list, not {quoted(entries)}")
    pools, warnings = [], []
    for position, entry in enumerate(entries or ()):
        place = f"{list_name}[{position}]"
        try:
            pool, remarks = _read_pool_entry(entry, place, keys)
        except BadInput as error:
            raise BadInput(f"{place}: {error}") from None
        warnings += [f"{place}: {remark}" for remark in remarks]
        if pool:
            pools.append(pool)
    return pools, warnings


def read_node_strategies(section: Mapping[str, Any], keys: ConfigKeys) -> tuple[list[PoolEntry], list[str]]:
    """Read a section of `clusterStrategy` and `nodeStrategies`, and return its entries and warnings.

    Each entry includes the cluster's keys. The last is the cluster's own, and matches every node.
    """
    given = dict(section)
    pools, warnings = read_pool_entries(given, "nodeStrategies", keys)
    cluster_json = pop_key(given, "clusterStrategy")
    if not isinstance(cluster_json, dict | None):
        raise BadInput(f"clusterStrategy must be an object, not {quoted(cluster_json)}")
    cluster = read_layer(cluster_json or {}, keys)
    if cluster.out_of_range:
        raise BadInput(cluster.out_of_range[0])
    warnings += [f"unknown key {quoted(key)} is ignored; settings go under clusterStrategy" for key in given]
    entries = [PoolEntry(pool.name, pool.selector, {**cluster.changes, **pool.changes}) for pool in pools]
    return [*entries, PoolEntry("clusterStrategy", Selector(), cluster.changes)], cluster.warnings + warnings
