"""Label selectors as people type them after `-l`."""

from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from berthd.explain.query import parse_selector
from berthd.model.formats.errors import BadInput
from berthd.model.formats.selectors import Requirement

KEYS, VALUES = st.sampled_from(["a", "in", "x.io/b-c"]), st.sampled_from(["1", "in", "v_1.2"])
FORMS = {"In": "{} in ({})", "NotIn": "{} notin ({})", "Exists": "{}", "DoesNotExist": "!{}"}
PIECES = [*"a1 ,()!=<>/\n\u0663", " in ", " notin ", "9" * 30, " " * 900]


@given(
    st.lists(st.tuples(KEYS, st.sampled_from(sorted(FORMS)), st.lists(VALUES, min_size=1))),
    st.dictionaries(KEYS, VALUES),
)
def test_a_selector_means_what_was_written(terms, labels):
    text = " , ".join(FORMS[operator].format(key, ", ".join(values)) for key, operator, values in terms)
    wanted = all(Requirement(key, operator, tuple(values)).accepts(labels.get(key)) for key, operator, values in terms)
    assert parse_selector(text).matches(labels) == wanted


@settings(max_examples=300)
@given(st.text() | st.lists(st.sampled_from(PIECES)).map("".join), st.text())
def test_any_text_is_a_selector_or_bad_input(text, value):
    with suppress(BadInput):
        assert parse_selector(text).matches({"a": value}) in (True, False)
