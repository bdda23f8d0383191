import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from berthd.model.batch.usage import check_usage, read_usage
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import NANOS, parse_nanos
from tests.support.planning import NOW
from tests.support.usage import node_metric


def read(report):
    return read_usage(json.dumps(report).encode())


@given(
    st.text("0123456789.+-numkKMGiEe ²٣_", max_size=8)
    | st.builds("{}{}".format, st.integers(0, 10**40), st.sampled_from(["", "n", "u", "m", "Ki", "Mi"]))
)
def test_the_quick_path_reads_what_the_general_parser_reads(text):
    try:
        nanos = parse_nanos(text)
    except BadInput:
        nanos = -1
    if nanos < 0:
        with pytest.raises(BadInput, match=r"podsMetric of 'default/a': cpu"):
            read(node_metric("n", {"a": (text, 0)}))
    else:
        assert read(node_metric("n", {"a": (text, 0)})).pods == {"default/a": (nanos, 0)}


@pytest.mark.parametrize(
    ("system", "total", "expected"),
    [
        pytest.param((1, 10), (9, 90), ((9, 90), (3, 30)), id="both"),
        pytest.param((1, 10), None, ((7, 70), (3, 30)), id="parts only"),
        pytest.param(None, (9, 90), ((9, 90), (5, 50)), id="total only"),
        pytest.param(None, None, (None, None), id="neither is not zero"),
    ],
)
def test_the_total_and_what_runs_outside_pods(system, total, expected):
    host = [{"name": "yarn", "usage": {"resources": {"cpu": 2, "memory": "20"}}}]
    usage = read(node_metric("n", {"a": (4, 40)}, system, total, hostApplicationMetric=host))
    assert (usage.total, usage.outside_pods) == tuple(pair and (pair[0] * NANOS, pair[1] * NANOS) for pair in expected)


def test_the_last_of_repeated_entries_counts():
    entries = [{"name": "a", "priority": "koord-batch"}, {"name": "a", "podUsage": {"resources": {"cpu": "1"}}}]
    usage = read(node_metric("n", podsMetric=entries))
    assert (usage.pods, usage.batch_pods) == ({"default/a": (NANOS, 0)}, ())


def test_an_hour_ahead_is_the_limit():
    check_usage(read(node_metric("n", at=NOW + 3600)), NOW)
    with pytest.raises(BadInput, match="1h1s in the future"):
        check_usage(read(node_metric("n", at=NOW + 3601)), NOW)
