"""Makes the JSON Schema of the chart's values. The part for `policy` comes from the policy's own types."""

import json
from typing import Any

from msgspec import inspect as types

from berthd.model.policy.base import Duration
from berthd.model.policy.root import PolicyFile

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_SWITCH: Schema = {"type": "boolean"}
_TEXTS: Schema = {"type": "array", "items": _TEXT}
_LABELS: Schema = {"type": "object", "additionalProperties": _TEXT}
_OPTIONAL_NAME: Schema = {"type": "string", "pattern": "^([a-z0-9]([-.a-z0-9]*[a-z0-9])?)?$"}
_AMOUNTS: Schema = {"type": "object", "additionalProperties": {"type": ["string", "number"]}}


def _table(**properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _pod_settings(**more: Schema) -> Schema:
    return _table(
        resources=_table(requests=_AMOUNTS, limits=_AMOUNTS),
        nodeSelector=_LABELS,
        tolerations={"type": "array", "items": {"type": "object"}},
        priorityClassName=_OPTIONAL_NAME,
        **more,
    )


def _values() -> Schema:
    host_path = _table(path={"type": "string", "pattern": "^/"}, type=_TEXT) | {"required": ["path"]}
    values = _table(
        dryRun=_SWITCH,
        image=_table(
            repository={"type": "string", "pattern": r"^\S+$"},
            tag={"type": "string", "pattern": r"^\S*$"},
            pullSecrets=_TEXTS,
        ),
        policy={"$ref": "#/definitions/PolicyFile"},
        policyToml=_TEXT,
        files=_LABELS | {"propertyNames": {"pattern": "^[-._a-zA-Z0-9]+$", "not": {"const": "berthd.toml"}}},
        existingPolicy=_OPTIONAL_NAME,
        daemon=_pod_settings(
            replicas={"type": "integer", "minimum": 0}, startupSeconds={"type": "integer", "minimum": 5}
        ),
        agent=_pod_settings(
            enabled=_SWITCH,
            enforce=_SWITCH,
            extraArgs=_TEXTS,
            kubeletSettings={"type": "object", "additionalProperties": host_path | {"type": ["object", "null"]}},
        ),
        webhook=_table(
            enabled=_SWITCH,
            timeoutSeconds={"type": "integer", "minimum": 1, "maximum": 30},
            url={"type": "string", "pattern": r"^(https://\S+)?$"},
        ),
        tls=_table(existingSecret=_OPTIONAL_NAME, ca=_TEXT),
        monitoring=_table(
            serviceMonitor=_SWITCH,
            alerts=_SWITCH,
            dashboard=_SWITCH,
            labels=_LABELS,
            existingTokenSecret=_OPTIONAL_NAME,
        ),
    )
    values["properties"]["global"] = {"type": "object"}  # Helm adds it to a chart that another one includes.
    # Helm deletes a key that is set to null, and an absent dryRun must not read as false.
    return values | {"required": ["dryRun"]}


def _schema_of(shape: types.Type, tables: dict[str, Schema]) -> Schema:
    """Return the schema of one key of the policy, and add the tables that it refers to."""
    match shape:
        case types.Metadata():
            return _schema_of(shape.type, tables)
        case types.UnionType():
            members = [_schema_of(member, tables) for member in shape.types if not isinstance(member, types.NoneType)]
            return members[0] if len(members) == 1 else {"anyOf": members}
        case types.StructType():
            table = _table(**{field.encode_name: _schema_of(field.type, tables) for field in shape.fields})
            required = [field.encode_name for field in shape.fields if field.required]
            tables[shape.cls.__name__] = table | ({"required": required} if required else {})
            return {"$ref": f"#/definitions/{shape.cls.__name__}"}
        case types.CollectionType():
            return {"type": "array", "items": _schema_of(shape.item_type, tables)}
        case types.DictType():
            return {"type": "object", "additionalProperties": _schema_of(shape.value_type, tables)}
        case types.LiteralType():
            return {"enum": list(shape.values)}
        case types.EnumType():
            return {"enum": [member.value for member in shape.cls]}
        case types.IntType() | types.FloatType():
            bounds = {
                "minimum": shape.ge,
                "exclusiveMinimum": shape.gt,
                "maximum": shape.le,
                "exclusiveMaximum": shape.lt,
            }
            kind = "integer" if isinstance(shape, types.IntType) else "number"
            return {"type": kind} | {keyword: bound for keyword, bound in bounds.items() if bound is not None}
        case types.BoolType():
            return _SWITCH
        case types.CustomType() if shape.cls is Duration:
            return {"type": ["string", "number"]}
        case types.StrType() | types.CustomType():
            return _TEXT
        case _:
            raise TypeError(f"no schema for {shape}")


def schema_text() -> str:
    """Return values.schema.json, with a line for each value and for each table of the policy."""
    tables: dict[str, Schema] = {}
    _schema_of(types.type_info(PolicyFile), tables)
    definitions = dict(sorted(tables.items()))
    comment = "Made by `python -m scripts.render_chart`. Change scripts/chart_schema.py."
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "$comment": comment, **_values()}
    lines = []
    for keyword, value in (schema | {"definitions": definitions}).items():
        if isinstance(value, dict):
            entries = ",\n".join(f"    {json.dumps(name)}: {json.dumps(inner)}" for name, inner in value.items())
            lines.append(f'  "{keyword}": {{\n{entries}\n  }}')
        else:
            lines.append(f'  "{keyword}": {json.dumps(value)}')
    return "{\n" + ",\n".join(lines) + "\n}\n"
