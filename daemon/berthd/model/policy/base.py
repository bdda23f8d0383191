"""Defines the types that every section of the policy file is made of."""

from typing import Any

from msgspec import Meta, Struct

from berthd.model.formats.times import format_duration


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A table of the policy file. To refuse a combination of keys, raise `BadInput` in `__post_init__`."""


def doc(description: str, **limits: Any) -> Meta:
    """Describe a key for the policy reference, and give its limits, such as `ge=0`."""
    return Meta(description=description, **limits)


class Duration(float):
    """Seconds; written in the file as `30s` or `1h30m`."""

    def __str__(self) -> str:
        return format_duration(self)


class FilePath(str):
    """A path; in the file it is relative to the file, and here it is absolute."""


class CpuList(int):
    """A cpuset as bits; written in the file as `0-1,32-33`."""
