"""Locates and reads a node's files. Every failure is a `BadInput` that names the file."""

import errno
import os
from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct

from berthd.model.formats.errors import BadInput, quoted

T = TypeVar("T")

MAX_FILE_BYTES = 8 << 20
_CHUNK_BYTES = 32 << 10
_MAX_DIGITS = 20


class Missing(BadInput):
    """The file is not there, which for a cgroup means that its pod has ended."""


class Roots(Struct, frozen=True):
    host: str
    """Put before the paths that the kubelet's command line names."""
    proc: str
    sys: str
    cgroup: str
    pod_logs: str | None = None
    kubelet: str | None = None
    kubelet_config: str | None = None
    """These three are taken from the running kubelet unless they are given."""

    def on_host(self, path: str) -> str:
        return os.path.join(self.host, path.lstrip("/"))


def failure(path: str, error: OSError | ValueError) -> BadInput:
    if isinstance(error, ValueError):
        return BadInput(f"{quoted(path)} is not a path")
    # A cgroup that is removed while open answers ENODEV, and a process that has ended ESRCH.
    gone = isinstance(error, FileNotFoundError | ProcessLookupError) or error.errno == errno.ENODEV
    return (Missing if gone else BadInput)(f"{path}: {error.strerror}")


def read_bytes(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe in a file's place must not hang the agent
        try:
            chunks: list[bytes] = []
            size = 0
            while size <= MAX_FILE_BYTES and (chunk := os.read(descriptor, _CHUNK_BYTES)):
                chunks.append(chunk)
                size += len(chunk)
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        raise failure(path, error) from None
    if size > MAX_FILE_BYTES:
        raise BadInput(f"{path}: larger than {MAX_FILE_BYTES >> 20} MiB")
    return b"".join(chunks)


def read(path: str, parse: Callable[[bytes], T]) -> T:
    content = read_bytes(path)
    try:
        return parse(content)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def list_directory(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except (OSError, ValueError) as error:
        raise failure(path, error) from None


def parse_count(content: bytes) -> int:
    digits = content.strip()
    if not digits.isdigit() or len(digits) > _MAX_DIGITS:
        raise BadInput(f"{quoted(content.decode(errors='replace'))} is not a count")
    return int(digits)


def whole_line(content: bytes) -> bytes:
    """Return the line of a one-line kernel file. The kernel ends every line, so one without an end was cut short."""
    if not content.endswith(b"\n"):
        raise BadInput("empty or cut short")
    return content[:-1]


def parse_counter(content: bytes) -> int:
    return parse_count(whole_line(content))


def field(content: bytes, key: bytes) -> bytes:
    """Return what follows `key` on its line, in a file such as `memory.stat` or `meminfo`."""
    _, found, rest = (b"\n" + content).partition(b"\n" + key)
    value, ended, _ = rest.partition(b"\n")
    if not (found and ended):
        raise BadInput(f"no complete line for {key.decode().rstrip(': ')}")
    return value
