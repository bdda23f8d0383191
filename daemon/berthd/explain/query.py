"""The namespace and label selector that filter a list."""

import re
from collections.abc import Mapping

from msgspec import Struct

from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.selectors import EVERYTHING, Requirement, Selector

_MAX_SELECTOR_CHARACTERS = 4096
_KEY, _VALUE = r"[\w./-]+", r"[\w.-]*"
_REQUIREMENT = re.compile(
    rf"\s*(?:!\s*(?P<absent>{_KEY})"
    rf"|(?P<key>{_KEY})(?:\s*(?P<sign>==|!=|=|>|<)\s*(?P<value>{_VALUE})|\s+(?P<word>in|notin)\s*\((?P<set>[\w.,\s-]*)\))?"
    r")\s*(?:,(?=.)|\Z)",
    re.ASCII,
)
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn", ">": "Gt", "<": "Lt"}


class Query(Struct, frozen=True):
    namespace: str = ""
    """Empty for all."""
    selector: Selector = EVERYTHING

    def wants(self, key: str, labels: Mapping[str, str]) -> bool:
        return self.wants_key(key) and self.selector.matches(labels)

    def wants_key(self, key: str) -> bool:
        return not self.namespace or key.startswith(f"{self.namespace}/")


def parse_selector(text: str) -> Selector:
    """Parse a selector as kubectl's `-l` takes it."""
    if len(text) > _MAX_SELECTOR_CHARACTERS:
        raise BadInput(f"the label selector is longer than {_MAX_SELECTOR_CHARACTERS} characters")
    requirements, position, text = [], 0, text.strip()
    while position < len(text):
        match = _REQUIREMENT.match(text, position)
        if match is None:
            raise BadInput(
                f"cannot read the label selector at {quoted(text[position:])}"
                " (valid: key=value, key!=value, key, !key, key in (a,b), key notin (a,b), joined by commas)"
            )
        requirements.append(_requirement(match))
        position = match.end()
    return Selector(tuple(requirements))


def _requirement(match: re.Match[str]) -> Requirement:
    if match["absent"]:
        return Requirement(match["absent"], "DoesNotExist")
    if match["sign"]:
        return Requirement(match["key"], _OPERATORS[match["sign"]], (match["value"],))
    if match["word"]:
        return Requirement(match["key"], _OPERATORS[match["word"]], tuple(map(str.strip, match["set"].split(","))))
    return Requirement(match["key"], "Exists")
