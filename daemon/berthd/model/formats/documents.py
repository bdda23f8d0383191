"""Files and bodies as people save them: any Unicode encoding, JSON or YAML, one document or many."""

import codecs
import json
import math
import re
import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from berthd.model.formats.errors import BadInput, quoted

MAX_FILE_BYTES = 2 << 30
MAX_NESTING = 200
MAX_ALIASED_VALUES = 1_000_000
"""How many values YAML aliases may add to one document."""
_CHARACTERS_PER_VALUE = 32
"""A long string counts as several values, since each alias of it becomes a copy in JSON."""

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BETWEEN_DOCUMENTS = re.compile(r"[\s\ufeff]*")
_UNSEEN = re.compile("[\u00a0\u2000-\u200b\u202f\u3000]")


def paste_hint(text: str) -> str:
    """For a syntax error: a clause on what pasting from a web page leaves behind, and an editor does not show."""
    if text.lstrip().startswith("```"):
        return "; remove the Markdown fence (```)"
    if unseen := _UNSEEN.search(text):
        line = text.count("\n", 0, unseen.start()) + 1
        return f"; line {line} has U+{ord(unseen[0]):04X}, which is not a plain space"
    return ""


def decode_text(data: bytes, source: str) -> str:
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8-sig")
    if encoding == "utf-8-sig" and data[:2].count(0) == 1 and len(data) > 1:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{source}: line {line} is not valid {error.encoding.upper()}; save it as UTF-8") from None


def read_text(path: str | Path) -> str:
    """A file's text; `-` is standard input."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            chunks = []
            for chunk in iter(lambda: file.read(1 << 24), b""):
                chunks.append(chunk)
                if len(chunks) << 24 > MAX_FILE_BYTES:
                    raise BadInput(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from None
    return decode_text(b"".join(chunks), str(path))


class _Loader(yaml.CSafeLoader):
    """Keeps times as text, as JSON has them, and refuses a repeated key instead of losing a value."""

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
    """JSON would turn `.nan` into null, which reads as absent; as text it is refused where it stands."""
    number = loader.construct_yaml_float(node)
    return number if math.isfinite(number) else str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:float", _finite_or_text)
for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _check_yaml_limits(text: str) -> None:
    """Walk the events first: libyaml's loader recurses in C, and aliases can expand without bound."""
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


def load_yaml(text: str, source: str) -> list[Any]:
    """The documents that are not empty."""
    try:
        _check_yaml_limits(text)
        return [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        has_tab = mark is not None and re.match(r" *\t", "".join(text.split("\n")[mark.line : mark.line + 1]))
        hint = "; YAML allows no tabs as indentation" if has_tab else paste_hint(text)
        raise BadInput(f"{source}: {place}{error.problem}{hint}") from None
    except (yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise BadInput(f"{source}: not valid YAML: {' '.join(str(error).split())}") from None


def _split_json(text: str) -> list[bytes]:
    try:
        return [bytes(msgspec.json.decode(text, type=msgspec.Raw))]
    except msgspec.DecodeError:
        pass  # several documents, or a fault that the standard parser can place by line
    documents, position, parser = [], 0, json.JSONDecoder()
    while (gap := _BETWEEN_DOCUMENTS.match(text, position)) and gap.end() < len(text):
        _, position = parser.raw_decode(text, gap.end())
        documents.append(text[gap.end() : position].encode())
    return documents


def json_documents(text: str, source: str) -> list[bytes]:
    """Each JSON or YAML document in the text, as JSON."""
    json_fault = None
    if text.lstrip()[:1] in ("{", "["):
        try:
            return _split_json(text)
        except json.JSONDecodeError as error:
            json_fault = BadInput(f"{source}: line {error.lineno}, column {error.colno}: invalid JSON: {error.msg}")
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
