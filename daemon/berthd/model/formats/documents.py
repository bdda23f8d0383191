"""Reads files and request bodies: any Unicode encoding, gzipped or not, JSON or YAML, one document or many."""

import gzip
import io
import json
import math
import os
import re
import sys
import zlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from berthd.model.formats.errors import BadInput, quoted

MAX_SETTINGS_BYTES = 16 << 20
"""The limit for a policy, the files that it names, and credentials."""
MAX_NESTING = 200
MAX_ALIASED_VALUES = 1_000_000
"""How many values YAML aliases may add to one document."""
_CHARACTERS_PER_VALUE = 32
"""A long string counts as several values, since each alias of it becomes a copy in JSON."""
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 20
_BETWEEN_DOCUMENTS = re.compile(r"[\s\ufeff]*")


def decode_text(data: bytes | bytearray, source: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{source}: line {line} is not valid {error.encoding.upper()}; save it as UTF-8") from None


def read_text(path: str | Path, max_bytes: int = MAX_SETTINGS_BYTES) -> str:
    """Return the text of a file, which may be gzipped. `-` is standard input.

    A file that is too large is refused before it is held in memory. Only a pipe must be read to learn its size.
    """

    def check_size(size_bytes: int) -> None:
        if size_bytes > max_bytes:
            raise BadInput(f"{path}: larger than the limit of {max_bytes >> 20:,} MiB")

    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            check_size(os.fstat(file.fileno()).st_size)
            data = bytearray()
            while chunk := file.read(_CHUNK_BYTES):
                data += chunk
                check_size(len(data))
        if not data.startswith(_GZIP_MAGIC):
            return decode_text(data, str(path))
        check_size(gzip.GzipFile(fileobj=io.BytesIO(data)).seek(max_bytes + 1))  # seeking keeps nothing
        return decode_text(gzip.decompress(data), str(path))
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    except MemoryError:
        raise BadInput(f"{path}: too large for the memory that berthd may use") from None


class _Loader(yaml.CSafeLoader):
    """Loads YAML as the types of JSON. A repeated key is refused, since it would lose a value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"key {quoted(key.value)} is repeated (is a --- missing between documents?)"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _finite_or_text(loader: _Loader, node: yaml.ScalarNode) -> float | str:
    """Read a float, but keep `.nan` and `.inf` as text. JSON would make them null, which reads as absent."""
    number = loader.construct_yaml_float(node)
    return number if math.isfinite(number) else str(node.value)


def _as_written(loader: _Loader, node: yaml.ScalarNode) -> object:
    return loader.construct_scalar(node)


def _refused(loader: _Loader, node: yaml.Node) -> object:
    return loader.construct_undefined(node)


_Loader.add_constructor("tag:yaml.org,2002:float", _finite_or_text)
for _tag in ("timestamp", "value", "binary"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _as_written)
for _tag in ("set", "omap", "pairs"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _refused)


class _LiteralLoader(_Loader):
    """Also keeps numbers and booleans as they were typed, as Go does when it reads YAML into a string."""


for _tag in ("int", "float", "bool"):
    _LiteralLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _as_written)


class _LenientLoader(_Loader):
    """Lets the last of repeated keys win, as the kubelet does."""

    construct_mapping = yaml.CSafeLoader.construct_mapping


def _check_yaml_limits(text: str) -> None:
    """Refuse deep nesting and alias bombs before loading. PyYAML bounds neither, and its loader recurses in C."""
    sizes: dict[str, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    values = aliased = 0
    for event in yaml.parse(text, _Loader):
        values += 1
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            if anchor:
                sizes[anchor] = values - start
        elif isinstance(event, yaml.ScalarEvent):
            size = len(event.value) // _CHARACTERS_PER_VALUE
            values += size
            if event.anchor:
                sizes[event.anchor] = 1 + size
        elif isinstance(event, yaml.AliasEvent):
            endless = any(anchor == event.anchor for anchor, _ in unclosed)
            size = MAX_ALIASED_VALUES + 1 if endless else sizes.get(event.anchor or "", 1)
            values, aliased = values + size, aliased + size
        if len(unclosed) > MAX_NESTING or aliased > MAX_ALIASED_VALUES:
            too_deep = f"nested deeper than {MAX_NESTING} levels"
            problem = too_deep if len(unclosed) > MAX_NESTING else f"aliases add over {MAX_ALIASED_VALUES:,} values"
            raise ValueError(f"line {event.start_mark.line + 1 if event.start_mark else 1}: {problem}")


def odd_space(text: str) -> str:
    """Return a clause for a syntax error that names the first space which is not a plain one, as editors hide it."""
    if found := re.search(r"[^\S \t\r\n]", text):
        return f"; line {text.count(chr(10), 0, found.start()) + 1} has {found[0]!r}, which is not a plain space"
    return ""


def _place(mark: yaml.Mark | None, text: str) -> str:
    """Name a fault's position, and the one character there. The rest of the line may be a secret."""
    if mark is None:
        return "not valid YAML"
    character = "".join(text.splitlines()[mark.line : mark.line + 1])[mark.column : mark.column + 1]
    return f"line {mark.line + 1}, column {mark.column + 1}" + (f", at {character!r}" if character else "")


def load_yaml(text: str, source: str, literal: bool = False, lenient: bool = False) -> list[Any]:
    """Return the YAML documents that are not empty.

    With `literal`, `0042` and `no` stay text. With `lenient`, a key may be repeated.
    """
    try:
        _check_yaml_limits(text)
        documents = yaml.load_all(text, _LiteralLoader if literal else _LenientLoader if lenient else _Loader)
        return [document for document in documents if document is not None]
    except yaml.MarkedYAMLError as error:
        raise BadInput(f"{source}: {_place(error.problem_mark, text)}: {error.problem}{odd_space(text)}") from None
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise BadInput(f"{source}: not valid YAML: {' '.join(str(error).split())}") from None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number that JSON allows")


def _split_json(text: str) -> list[bytes]:
    try:
        return [bytes(msgspec.json.decode(text, type=msgspec.Raw))]
    except msgspec.DecodeError:
        pass  # several documents, or a fault that the standard parser can place by line
    documents, position, parser = [], 0, json.JSONDecoder(parse_constant=_refuse_constant)
    while (gap := _BETWEEN_DOCUMENTS.match(text, position)) and gap.end() < len(text):
        _, position = parser.raw_decode(text, gap.end())
        documents.append(text[gap.end() : position].encode())
    return documents


def json_documents(text: str, source: str, flow_yaml: bool = True) -> list[bytes]:
    """Return each JSON or YAML document in the text, as JSON. With `flow_yaml`, `{a: b}` may be one too."""
    json_fault = None
    if text.lstrip()[:1] in ("{", "["):
        try:
            return _split_json(text)
        except json.JSONDecodeError as error:
            json_fault = BadInput(f"{source}: line {error.lineno}, column {error.colno}: invalid JSON: {error.msg}")
            if not flow_yaml:
                raise json_fault from None
        except RecursionError:
            raise BadInput(f"{source}: JSON is nested too deeply") from None
        except ValueError as error:
            raise BadInput(f"{source}: invalid JSON: {error}") from None
    try:
        return [msgspec.json.encode(document) for document in load_yaml(text, source)]
    except BadInput as error:
        raise json_fault or error from None
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise BadInput(f"{source}: holds a value that JSON cannot: {error}") from None
