"""Watch framing, on whole, cut and damaged streams. Needs no control plane."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berthd.cluster.framing import LONGEST_LINE_BYTES, EventStream, WatchError, read_list
from berthd.model.formats.errors import BadInput
from berthd.model.formats.manifests import key_in
from berthd.model.node import NODES

VALUES = st.recursive(
    st.none() | st.integers() | st.text(alphabet='{}[]"\\\n:,é\u2028a', max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "object", "metadata"]), inner),
    max_leaves=6,
)
EVENTS = st.lists(st.tuples(st.sampled_from(["ADDED", "MODIFIED", "DELETED", "BOOKMARK"]), VALUES), max_size=6)


def line(kind, version, **fields):
    body = {**fields, "metadata": {"resourceVersion": str(version)}}
    return json.dumps({"type": kind, "object": body}, ensure_ascii=False).encode() + b"\n"


def stream_of(events):
    return b"".join(line(kind, version, spec=spec) for version, (kind, spec) in enumerate(events))


@given(EVENTS, st.lists(st.integers(0, 600)))
def test_where_a_stream_is_cut_makes_no_difference(events, cuts):
    whole, stream = stream_of(events), EventStream()
    batches = [stream.feed(whole[start:end]) for start, end in pairwise([0, *sorted(cuts), None])]
    seen = [(json.loads(delta.raw)["spec"], delta.deleted) for batch in batches for delta in batch.deltas]
    assert seen == [(spec, kind == "DELETED") for kind, spec in events if kind != "BOOKMARK"]
    assert [batch.version for batch in batches if batch.version][-1:] == [str(len(events) - 1)][: len(events)]


@settings(max_examples=300)
@given(EVENTS, st.lists(st.tuples(st.integers(0, 400), st.integers(0, 9), st.binary(max_size=4)), max_size=3))
def test_a_damaged_stream_gives_objects_or_bad_input(events, damage):
    damaged = bytearray(stream_of(events))
    for start, length, replacement in damage:
        damaged[start : start + length] = replacement
    try:
        deltas = EventStream().feed(bytes(damaged)).deltas
    except BadInput:
        return
    assert all(delta.raw in damaged for delta in deltas) and len(deltas) <= len(events)


def test_an_error_ends_the_batch_and_keeps_what_came_before():
    error = b'{"type":"ERROR","object":{"kind":"Status","metadata":{},"message":"too old","code":410}}\n'
    events = EventStream().feed(line("ADDED", 7) + b"\r\n" + error + line("ADDED", 8))
    assert (len(events.deltas), events.version, events.error) == (1, "7", WatchError(410, "too old"))


@pytest.mark.parametrize(
    "piece",
    [
        b"<html>\n",
        b"[]\n",
        b'{"type":"ADDED"}\n',
        line("RENAMED", 1),
        b'{"type":"ADDED","object":' + b"[" * 10**5 + b"\n",
    ],
    ids=["html", "array", "no object", "unknown type", "never closed"],
)
def test_what_is_not_an_event_is_refused(piece):
    with pytest.raises(BadInput):
        EventStream().feed(piece)


def test_an_endless_line_is_refused():
    with pytest.raises(BadInput, match="longer than 32 MiB"):
        EventStream().feed(b"x" * (LONGEST_LINE_BYTES + 1))


def test_an_object_nested_too_deeply_for_python_does_not_stop_its_kind():
    deep = b'{"spec":' + b'{"}\\"":[' * 50_000 + b"]}" * 50_000 + b',"metadata":{"name":"a","resourceVersion":"5"}}'
    events = EventStream().feed(b'{"type":"ADDED","object":%s}\n' % deep)
    listed = read_list(b'{"metadata":{"resourceVersion":"5"},"items":[%s,{"metadata":{"name":"b"}}]}' % deep)
    assert [key_in(NODES, delta.raw) for delta in events.deltas + listed.deltas] == ["a", "a", "b"]
    assert events.version == listed.version == "5"
