"""Reads a policy whole, or raises an error that names the file, the key and the valid choices."""

import re
import tomllib
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from berthd.model.formats.cpuset import parse_cpuset
from berthd.model.formats.documents import odd_space, read_text
from berthd.model.formats.errors import BadInput, quoted, suggestion
from berthd.model.formats.times import parse_duration
from berthd.model.policy.base import CpuList, Duration, FilePath
from berthd.model.policy.batch import load_batch_settings
from berthd.model.policy.queues import load_queues
from berthd.model.policy.root import Policy, PolicyFile

_FAULT = re.compile(r"(.*?)(?: - at (?:`key` in )?`\$\.?(.*)`)?", re.DOTALL)
_UNKNOWN_KEY = re.compile(r"Object contains unknown field `(.*)`", re.DOTALL)
_PATH_STEP = re.compile(r"\[[^\]]*\]|[^.\[]+")


def load_policy(path: str | None) -> Policy:
    """Return the policy in a file, or the defaults if there is none."""
    if path is None:
        return parse_policy("")
    return parse_policy(read_text(path), path)


def parse_policy(text: str, path: str = "") -> Policy:
    source = path or "policy"
    try:
        table = tomllib.loads(text)
        file = msgspec.convert(table, PolicyFile, dec_hook=partial(_convert, Path(path).absolute().parent))
    except msgspec.ValidationError as error:
        raise BadInput(f"{source}: {_explained(str(error))}") from None
    except ValueError as error:
        raise BadInput(f"{source}: not valid TOML: {error}{odd_space(text)}") from None
    except RecursionError:
        raise BadInput(f"{source}: nested too deeply") from None
    batch = load_batch_settings(file.batch, file.relief)
    queue_file, volcano, queue_warnings = load_queues(file.queues)
    if queue_file and queue_file.packs_nodes and "strategy" not in table.get("scheduler", {}):
        file = msgspec.structs.replace(file, scheduler=msgspec.structs.replace(file.scheduler, strategy="pack"))
    if file.admission.profiles and not batch.colocation.top.enable:
        batch.warnings.append("[[admission.profiles]] convert no pod while [batch] is off")
    return Policy(
        **msgspec.structs.asdict(file),
        path=path,
        colocation=batch.colocation,
        relief_pools=batch.relief,
        contradictions=tuple(batch.contradictions),
        queue_file=queue_file,
        volcano=volcano,
        warnings=(*batch.warnings, *queue_warnings),
    )


def _convert(folder: Path, wanted: type, value: Any) -> Any:
    if wanted is Duration:
        return Duration(parse_duration(str(value)))
    if not isinstance(value, str) or "\0" in value:
        raise BadInput(f"expected a string, got {quoted(value)}")
    if wanted is CpuList:
        return CpuList(parse_cpuset(value))
    return FilePath(folder / (Path.home() / value[2:] if value.startswith("~/") else value))


def bare_type(shape: inspect.Type) -> inspect.Type:
    """Return a key's type without its description, and without None."""
    if isinstance(shape, inspect.Metadata):
        return bare_type(shape.type)
    if isinstance(shape, inspect.UnionType):
        return bare_type(next(member for member in shape.types if not isinstance(member, inspect.NoneType)))
    return shape


def _type_at(key_path: str) -> inspect.Type:
    shape = inspect.type_info(PolicyFile)
    for step in _PATH_STEP.findall(key_path):
        if isinstance(shape, inspect.StructType):
            shape = next((field.type for field in shape.fields if field.encode_name == step), shape)
        elif isinstance(shape, inspect.CollectionType):
            shape = shape.item_type
        elif isinstance(shape, inspect.DictType):
            shape = shape.value_type
        shape = bare_type(shape)
    return shape


def _explained(fault: str) -> str:
    match = _FAULT.fullmatch(fault)
    cause, key_path = match.groups("") if match else (fault, "")
    shape = _type_at(key_path)
    if (unknown := _UNKNOWN_KEY.fullmatch(cause)) and isinstance(shape, inspect.StructType):
        keys = [field.encode_name for field in shape.fields]
        key_path = f"{key_path}.{unknown[1]}".removeprefix(".")
        cause = f"unknown key (valid here: {', '.join(keys)}){suggestion(unknown[1], keys)}"
    elif isinstance(shape, inspect.LiteralType):
        cause = f"{cause.replace('Invalid enum value', 'unknown value')} (valid: {', '.join(map(str, shape.values))})"
    elif isinstance(shape, inspect.EnumType):
        cause = f"{cause} (valid: {', '.join(str(member.value) for member in shape.cls)})"
    elif isinstance(shape, inspect.FloatType | inspect.IntType) and shape.le is not None:
        cause = f"{cause} (valid: {f'above {shape.gt}' if shape.gt is not None else shape.ge} to {shape.le})"
    return f"{key_path}: {cause}" if key_path else cause
