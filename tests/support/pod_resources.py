"""Reads the answers of the kubelet's pod-resources API, which are protocol buffers in one gRPC frame."""

from collections import Counter, defaultdict
from io import BytesIO


def _varint(stream):
    number = shift = 0
    while (byte := stream.read(1)[0]) & 0x80:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
    return number | byte << shift


def _fields(message):
    """Returns each field's values by its number. These messages have only varints and length-prefixed fields."""
    stream, fields = BytesIO(message), defaultdict(list)
    while stream.tell() < len(message):
        number, wire_type = divmod(_varint(stream), 8)
        fields[number].append(_varint(stream) if wire_type == 0 else stream.read(_varint(stream)))
    return fields


def _cpus(packed_fields):
    stream, cpus = BytesIO(packed := b"".join(packed_fields)), set()
    while stream.tell() < len(packed):
        cpus.add(_varint(stream))
    return cpus


def _memory_by_zone(blocks):
    """Returns the bytes of ordinary memory by zone, for blocks that each lie in one zone."""
    amounts = Counter()
    for block in map(_fields, blocks):
        if block[1] == [b"memory"]:
            (zone,) = _fields(block[3][0])[1]
            amounts[sum(_fields(zone)[1])] += block[2][0]
    return amounts


def allocatable(frame):
    """From `GetAllocatableResources`: the CPUs, and the memory by zone."""
    fields = _fields(frame[5:])
    return _cpus(fields[2]), _memory_by_zone(fields[3])


def assigned(frame):
    """From `List`: each pod's exclusive CPUs, and its memory by zone. Init containers that have ended are left out."""
    pods = {}
    for pod in map(_fields, _fields(frame[5:])[1]):
        containers = [_fields(container) for container in pod[3]]
        cpus = _cpus([packed for container in containers for packed in container[3]])
        pods[pod[1][0].decode()] = cpus, _memory_by_zone(block for container in containers for block in container[4])
    return pods
