"""The parsers of quantities, cpusets, times and selectors."""

from contextlib import suppress
from fractions import Fraction
from math import ceil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berthd.model.formats.cpuset import bits_of, format_cpuset, ids_of, parse_cpuset
from berthd.model.formats.errors import BadInput, printable
from berthd.model.formats.quantity import MAX_AMOUNT, format_amount, parse_amount, parse_nanos
from berthd.model.formats.selectors import NODE_OPERATORS, LabelSelector, Requirement, read_selector
from berthd.model.formats.times import format_duration, parse_duration, parse_time

SUFFIXES = {"": 1, "n": Fraction(1, 10**9), "m": Fraction(1, 1000), "k": 1000, "G": 10**9, "Mi": 2**20, "e2": 100}


@pytest.mark.parametrize(
    ("resource", "quantity", "amount"),
    [
        ("cpu", "100n", 1),
        ("cpu", "+1", 1000),
        ("cpu", "5.", 5000),
        ("cpu", ".5", 500),
        ("cpu", 0.1, 100),
        ("cpu", 1e-07, 1),
        ("memory", "1E", 10**18),
        ("memory", "1E3", 1000),
        ("memory", "129e6", 129_000_000),
        ("memory", "102400m", 103),
        ("memory", "1.1Gi", 1181116007),
        ("memory", "Gi", 0),
        ("memory", "1e30", MAX_AMOUNT),
        ("memory", "1e999999999", MAX_AMOUNT),
    ],
)
def test_amounts(resource, quantity, amount):
    assert parse_amount(resource, quantity) == amount


@pytest.mark.parametrize(
    "quantity", ["1K", "1ki", "1KB", "1 Gi", "1e", "1_000", "0x10", "", "-1", "\u0661", "1\n", float("nan")]
)
def test_what_is_no_amount(quantity):
    with pytest.raises(BadInput, match="memory"):
        parse_amount("memory", quantity)


@given(st.integers(0, 10**9), st.text("0123456789", max_size=12), st.sampled_from(sorted(SUFFIXES)))
def test_quantities_are_exact(whole, fraction, suffix):
    assert parse_nanos(f"{whole}.{fraction}{suffix}") == ceil(
        Fraction(f"{whole}.{fraction}0") * SUFFIXES[suffix] * 10**9
    )


def test_amounts_for_people():
    shown = [
        format_amount(*each) for each in (("cpu", 1500), ("cpu", 4000), ("memory", 3 << 29), ("nvidia.com/gpu", 2048))
    ]
    assert shown == ["1500m", "4", "1.5Gi", "2048"]


@given(st.sets(st.integers(0, 300)))
def test_cpusets_round_trip(ids):
    assert ids_of(parse_cpuset(format_cpuset(bits_of(ids)))) == sorted(ids)


@pytest.mark.parametrize("text", ["3-1", "1,,2", "a", "-1", "0-999999999"])
def test_what_is_no_cpuset(text):
    with pytest.raises(BadInput):
        parse_cpuset(text)


@given(st.integers(0, 10**7))
def test_durations_round_trip(seconds):
    assert parse_duration(format_duration(seconds)) == seconds


def test_a_time_needs_its_zone():
    assert parse_time("1970-01-01T01:00:01.5+01:00") == 1.5
    with pytest.raises(BadInput, match="RFC 3339"):
        parse_time("2026-01-15T12:00:00")


@pytest.mark.parametrize("parse", [parse_nanos, parse_cpuset, parse_duration, parse_time])
@given(text=st.text() | st.text("0123456789.,-+:eEiKMGmsnhTZ ", max_size=40))
def test_any_text_is_a_number_or_bad_input(parse, text):
    with suppress(BadInput):
        assert isinstance(parse(text), int | float)


@given(
    st.builds(
        Requirement, st.text(max_size=2), st.sampled_from(NODE_OPERATORS) | st.text(), st.lists(st.text()).map(tuple)
    ),
    st.dictionaries(st.text(max_size=2), st.text()),
)
def test_any_selector_gives_a_verdict_or_bad_input(requirement, labels):
    assert requirement.accepts(labels.get(requirement.key)) in (True, False)
    with suppress(BadInput):
        assert read_selector(LabelSelector({}, (requirement,))).matches(labels) == requirement.accepts(
            labels.get(requirement.key)
        )


def test_control_characters_are_written_out():
    assert printable("a\x1b[31m\nb\u202e é") == "a\\x1b[31m\\nb\\u202e é"
