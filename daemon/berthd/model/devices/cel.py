"""Evaluates the CEL expressions that select devices, with Kubernetes' functions for quantities and versions.

The library takes no custom types, so a quantity or a version is passed as canonical bytes with a tag. `==` then
compares by value. This module is imported only when a selector is met.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_bindings, ext_lists, ext_optional, ext_strings

from berthd.model.devices.slices import Attribute, Device
from berthd.model.formats.errors import BadInput, printable
from berthd.model.formats.quantity import NANOS, parse_nanos
from berthd.model.pausing import checkpoint

_QUANTITY, _VERSION = "quantity ", "version "
_NUMBER = "0|[1-9][0-9]*"
_SEMVER = re.compile(rf"({_NUMBER})\.({_NUMBER})\.({_NUMBER})(?:-([0-9A-Za-z.-]+))?(?:\+[0-9A-Za-z.-]+)?")
_LOOSE_VERSION = re.compile(r"v?([0-9]+)(?:\.([0-9]+))?(?:\.([0-9]+))?([-+].*)?")
_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_DOMAIN_LOOKUP = re.compile(rf"{_STRING}|\b(device\.(?:attributes|capacity))\s*\[\s*({_STRING})\s*\]")
_LONGEST_ERROR = 200


def _quantity(nanos: int) -> bytes:
    return f"{_QUANTITY}{nanos}".encode()


def _untagged(value: bytes, tag: str) -> str:
    text = value.decode()
    if not text.startswith(tag):
        raise BadInput(f"this function needs a {tag.strip()}")
    return text.removeprefix(tag)


def _nanos(value: bytes | int) -> int:
    return value * NANOS if isinstance(value, int) else int(_untagged(value, _QUANTITY))


def _as_integer(value: bytes) -> int:
    if not _is_integer(value):
        raise BadInput("the quantity is not an integer of 64 bits")
    return _nanos(value) // NANOS


def _is_integer(value: bytes) -> bool:
    return _nanos(value) % NANOS == 0 and abs(_nanos(value)) < 2**63 * NANOS


def _version(text: str, normalize: bool = False) -> bytes:
    if normalize and (loose := _LOOSE_VERSION.fullmatch(text)):
        text = ".".join(str(int(part or 0)) for part in loose.groups()[:3]) + (loose[4] or "")
    if not _SEMVER.fullmatch(text):
        raise BadInput(f"{text!r} is not a semantic version")
    return (_VERSION + text.partition("+")[0]).encode()


def _precedence(value: bytes) -> tuple[Any, ...]:
    """Return a sort key for a version: its three numbers, and then a pre-release before the release."""
    match = _SEMVER.fullmatch(_untagged(value, _VERSION))
    assert match
    parts = match[4].split(".") if match[4] else []
    pre_release = [(0, int(part), "") if part.isdigit() else (1, 0, part) for part in parts]
    return int(match[1]), int(match[2]), int(match[3]), not parts, pre_release


def _sign(left: Any, right: Any) -> int:
    if left == right:
        return 0
    return 1 if left > right else -1


def _compare(left: bytes, right: bytes) -> int:
    key: Callable[[bytes], Any] = _nanos if left.startswith(_QUANTITY.encode()) else _precedence
    return _sign(key(left), key(right))


def _succeeds(parse: Callable[..., object]) -> Callable[..., bool]:
    def test(*arguments: object) -> bool:
        try:
            parse(*arguments)
        except BadInput:
            return False
        return True

    return test


@cache
def _environment() -> cel.Env:
    value, text, integer, boolean = cel.Type.BYTES, cel.Type.STRING, cel.Type.INT, cel.Type.BOOL
    Signatures = dict[str, tuple[cel.Type, list[list[cel.Type]], Callable[..., Any]]]
    functions: Signatures = {
        "quantity": (value, [[text]], lambda quantity: _quantity(parse_nanos(quantity))),
        "isQuantity": (boolean, [[text]], _succeeds(parse_nanos)),
        "sign": (integer, [[value]], lambda quantity: _sign(_nanos(quantity), 0)),
        "semver": (value, [[text], [text, boolean]], _version),
        "isSemver": (boolean, [[text], [text, boolean]], _succeeds(_version)),
    }
    members: Signatures = {
        "compareTo": (integer, [[value, value]], _compare),
        "isGreaterThan": (boolean, [[value, value]], lambda left, right: _compare(left, right) > 0),
        "isLessThan": (boolean, [[value, value]], lambda left, right: _compare(left, right) < 0),
        "add": (value, [[value, value], [value, integer]], lambda left, right: _quantity(_nanos(left) + _nanos(right))),
        "sub": (value, [[value, value], [value, integer]], lambda left, right: _quantity(_nanos(left) - _nanos(right))),
        "isInteger": (boolean, [[value]], _is_integer),
        "asInteger": (integer, [[value]], _as_integer),
        "asApproximateFloat": (cel.Type.DOUBLE, [[value]], lambda quantity: _nanos(quantity) / NANOS),
        "major": (integer, [[value]], lambda version: _precedence(version)[0]),
        "minor": (integer, [[value]], lambda version: _precedence(version)[1]),
        "patch": (integer, [[value]], lambda version: _precedence(version)[2]),
    }
    declarations = [
        cel.FunctionDecl(
            name,
            [
                cel.Overload(f"{name}_{number}", result, parameters, is_member=table is members, impl=function)
                for number, parameters in enumerate(overloads)
            ],
        )
        for table in (functions, members)
        for name, (result, overloads, function) in table.items()
    ]
    extensions = [
        ext_bindings.ExtBindings(),
        ext_lists.ExtLists(),
        ext_optional.ExtOptional(),
        ext_strings.ExtStrings(),
    ]
    return cel.NewEnv(
        variables={"device": cel.Type.Map(text, cel.Type.DYN)}, extensions=extensions, functions=declarations
    )


def _first_line(error: object) -> str:
    return printable(re.sub(r"^([A-Z_]+: )+", "", str(error)).partition("\n")[0][:_LONGEST_ERROR])


@lru_cache(maxsize=1024)
def _compiled(expression: str) -> cel.Expression | str:
    # In Kubernetes an unknown domain is an empty map, and the library has no maps with a default.
    rewritten = _DOMAIN_LOOKUP.sub(lambda m: f"{m[1]}[?{m[2]}].orValue(dyn({{}}))" if m[1] else m[0], expression)
    try:
        return _environment().compile(rewritten)
    except RuntimeError as error:
        return f"it does not compile in berthd: {_first_line(error)}"


def _attribute_value(attribute: Attribute) -> object:
    if attribute.version is not None:
        return (_VERSION + attribute.version.partition("+")[0]).encode()
    return next((value for value in (attribute.string, attribute.integer) if value is not None), attribute.boolean)


def _variables(device: Device) -> dict[str, Any]:
    attributes: dict[str, dict[str, object]] = {}
    capacity: dict[str, dict[str, object]] = {}
    for full_name, attribute in device.attributes.items():
        domain, _, name = full_name.partition("/")
        attributes.setdefault(domain, {})[name] = _attribute_value(attribute)
    for full_name, amount in device.capacity.items():
        domain, _, name = full_name.partition("/")
        capacity.setdefault(domain, {})[name] = _quantity(amount.total)
    fields = {"driver": device.id[0], "attributes": attributes, "capacity": capacity}
    return {"device": fields | {"allowMultipleAllocations": device.is_shareable}}


def evaluate(expression: str, devices: Sequence[Device]) -> tuple[bool | str, ...]:
    """Return for each device whether the expression selects it, or the error."""
    program = _compiled(expression)
    if isinstance(program, str):
        return (program,) * len(devices)
    verdicts: list[bool | str] = []
    for device in devices:
        checkpoint()
        result = program.eval(data=_variables(device))
        if isinstance(value := result.value(), bool):
            verdicts.append(value)
        else:
            verdicts.append(_first_line(value) if result.type() == cel.Type.ERROR else "its result is not a boolean")
    return tuple(verdicts)
