"""Reading YuniKorn's queues.yaml: the tree and warnings, or an error that names the queue and the rule it breaks."""

import re
from collections import defaultdict
from typing import Any

from berthd.model.formats.documents import load_yaml
from berthd.model.formats.errors import BadInput, quoted, suggestion
from berthd.model.formats.quantity import CPU, Resources, added, format_amount, parse_amount
from berthd.model.formats.times import parse_duration
from berthd.model.queues.tree import (
    DEFAULT_DELAY_SECONDS,
    MAX_DEPTH,
    NAMESPACE_TAG,
    PARENT_QUEUE_TAG,
    QUEUE_NAME,
    ROOT,
    Names,
    Queue,
    QueueSettings,
    QueueTree,
    Rule,
    RuleFilter,
)

_CONFIG_MAP_KEY = "queues.yaml"
_QUANTITY = re.compile(r"[0-9]+(?:[kMGTPE]|[KMGTPE]i|m)?")
_PLAIN_NAME = re.compile(r"[a-zA-Z0-9_:#/@.-]+\$?")
_RULES = ("provided", "user", "fixed", "tag")
_PROPERTIES = ("preemption.policy", "preemption.delay", "priority.offset", "priority.policy")
_PLACES_NAMED = 5


def parse_queue_file(text: str, source: str) -> tuple[QueueTree, list[str]]:
    """The file may be bare, or inside the ConfigMap that YuniKorn reads."""
    documents = load_yaml(text, source)
    if embedded := [found for document in documents for found in _embedded_files(document)]:
        source = f"{source}: data.{_CONFIG_MAP_KEY}"
        documents = [document for each in embedded for document in load_yaml(each, source)]
    reader = _Reader()
    try:
        if len(documents) != 1:
            raise BadInput(f"expected one document with `partitions`, found {len(documents)}")
        tree = reader.tree(documents[0])
    except BadInput as error:
        raise BadInput(f"{source}: {error}") from None
    return tree, [f"{source}: {warning}" for warning in reader.warnings()]


def _embedded_files(document: Any) -> list[str]:
    if not isinstance(document, dict) or "kind" not in document:
        return []
    if isinstance(items := document.get("items"), list):
        return [found for item in items for found in _embedded_files(item)]
    data = document.get("data")
    return [text] if isinstance(data, dict) and isinstance(text := data.get(_CONFIG_MAP_KEY), str) else []


def _mapping(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise BadInput(f"{place}: expected a mapping, got {quoted(value)}")
    return {str(key): item for key, item in (value or {}).items() if item is not None}


def _list(value: Any, place: str) -> list[Any]:
    if not isinstance(value, list | None):
        raise BadInput(f"{place}: expected a list, got {quoted(value)}")
    return value or []


def _text(value: Any, place: str) -> str:
    if isinstance(value, bool):
        raise BadInput(f"{place}: YAML reads this as {str(value).lower()}; put it in quotes")
    if isinstance(value, dict | list):
        raise BadInput(f"{place}: expected a string, got {quoted(value)}")
    return str(value).strip()


def _flag(value: Any, place: str) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise BadInput(f"{place}: expected true or false, got {quoted(value)}")
    return str(value).lower() == "true"


def _amounts(value: Any, place: str) -> dict[str, int]:
    amounts: dict[str, int] = {}
    for name, quantity in _mapping(value, place).items():
        resource, text = CPU if name == "vcore" else name, _text(quantity, f"{place}: {name}").replace(" ", "")
        if not _QUANTITY.fullmatch(text) or (text.endswith("m") and resource != CPU):
            hint = "a whole number with an optional suffix k, M, G, T, P, E or Ki to Ei; only vcore takes m"
            raise BadInput(f"{place}: {name}: {quoted(quantity)} is not {hint}")
        if resource in amounts:
            raise BadInput(f"{place}: cpu and vcore are the same resource; give one of them")
        try:
            amounts[resource] = parse_amount(resource, text)
        except BadInput as error:
            raise BadInput(f"{place}: {error}") from None
    return amounts


def _require_within(amounts: Resources, limits: Resources, place: str, what: str, limit: str) -> None:
    for resource, amount in amounts.items():
        if amount > limits.get(resource, amount):
            more, less = (format_amount(resource, each) for each in (amount, limits[resource]))
            name = "vcore" if resource == CPU else resource
            raise BadInput(f"{place}: {what} ({name} {more}) may not exceed {limit} ({less})")


def _require_consistent(settings: QueueSettings, above: tuple[Queue, ...], place: str) -> None:
    _require_within(settings.guaranteed, settings.maximum, place, "guaranteed", "its max")
    for ancestor in above:
        _require_within(settings.maximum, ancestor.settings.maximum, place, "max", f"the max of {ancestor.path}")


def _names(value: Any, place: str) -> Names:
    """A single entry that is not a plain name is a regular expression."""
    entries = [_text(each, place) for each in _list(value, place)]
    if len(entries) != 1 or _PLAIN_NAME.fullmatch(entries[0]):
        return Names(frozenset(entries))
    try:
        return Names(pattern=re.compile(entries[0]))
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInput(f"{place}: {quoted(entries[0])} is not a regular expression: {error}") from None


class _Reader:
    def __init__(self) -> None:
        self._queues: dict[str, Queue] = {}
        self._places: defaultdict[str, list[str]] = defaultdict(list)
        """By warning, where it applies."""

    def warnings(self) -> list[str]:
        lines = []
        for warning, places in self._places.items():
            more = f" and {len(places) - _PLACES_NAMED} more" if len(places) > _PLACES_NAMED else ""
            lines.append(f"{warning} ({', '.join(places[:_PLACES_NAMED])}{more})")
        return lines

    def tree(self, document: Any) -> QueueTree:
        if isinstance(document, dict) and "kind" in document:
            raise BadInput(f"this {quoted(document['kind'])} has no data.{_CONFIG_MAP_KEY}")
        top = self._table(document, "the file", ("partitions", "checksum"))
        keys = ("name", "queues", "placementrules", "preemption")
        unenforced = ("limits", "nodesortpolicy", "statedumpfilepath", "usergroupresolver")
        partitions: dict[str, Any] = {}
        for each in _list(top.get("partitions"), "partitions"):
            name = _text(_mapping(each, "partitions").get("name", ""), "partitions: name").lower() or "default"
            if partitions.setdefault(name, each) is not each:
                raise BadInput(f"partition {quoted(name)} is there twice")
        name = next(iter(partitions)) if len(partitions) == 1 else "default"
        if name not in partitions:
            raise BadInput("`partitions` needs one partition, or one named default")
        for other in sorted(partitions.keys() - {name}):
            self._places["only the partition named default is used"].append(f"not {quoted(other)}")
        partition = self._table(partitions[name], "the partition", keys, unenforced)
        preemption = self._table(partition.get("preemption"), "preemption", ("enabled",), ("quotapreemptionenabled",))
        queues = _list(partition.get("queues"), "the partition: queues")
        if not queues:
            raise BadInput("the partition has no queues")
        has_root = len(queues) == 1 and str(_mapping(queues[0], "queues").get("name")).lower() == ROOT
        self._queue(queues[0] if has_root else {"name": ROOT, "queues": queues}, None)
        listed = enumerate(_list(partition.get("placementrules"), "placementrules"), 1)
        rules = tuple(self._rule(each, f"placement rule {number}") for number, each in listed)
        return QueueTree(self._queues, rules, _flag(preemption.get("enabled", True), "preemption: enabled"))

    def _table(self, value: Any, place: str, keys: tuple[str, ...], unenforced: tuple[str, ...] = ()) -> dict[str, Any]:
        table = _mapping(value, place)
        for key, item in table.items():
            if key in unenforced:
                if item:
                    self._places[f"{key} is not enforced"].append(place)
            elif key not in keys:
                valid = f"valid here: {', '.join(keys + unenforced)}"
                raise BadInput(f"{place}: unknown key {quoted(key)} ({valid}){suggestion(key, keys + unenforced)}")
        return table

    def _queue(self, value: Any, parent: Queue | None) -> Resources:
        """Add the queue and those below it. Returns its guarantee as its parent counts it."""
        under = f"a queue under {parent.path}" if parent else ROOT
        name = _text(_mapping(value, under).get("name", ""), f"{under}: name")
        if not QUEUE_NAME.fullmatch(name):
            raise BadInput(f"{under}: name {quoted(name)} must be 1 to 64 of the characters a-z A-Z 0-9 _ : # / @ -")
        path = f"{parent.path}.{name.lower()}" if parent else ROOT
        place = f"queue {path}"
        if path in self._queues:
            raise BadInput(f"{place} is there twice (names ignore case)")
        if path.count(".") >= MAX_DEPTH:
            raise BadInput(f"{place} is nested deeper than {MAX_DEPTH} levels")
        keys = ("name", "parent", "resources", "properties", "queues", "childtemplate")
        table = self._table(value, place, keys, ("submitacl", "adminacl", "limits", "maxapplications"))
        settings, children = self._settings(table, place), _list(table.get("queues"), f"{place}: queues")
        if parent is None and (settings.guaranteed or settings.maximum):
            raise BadInput(f"{place}: root may not set resources; its max is the sum of the nodes")
        template, template_place = None, f"{place}: childtemplate"
        if given := self._table(
            table.get("childtemplate"), template_place, ("resources", "properties"), ("maxapplications",)
        ):
            template = self._settings(given, template_place)
            _require_consistent(template, (), template_place)
        is_parent = _flag(table.get("parent", False), f"{place}: parent") or bool(children) or parent is None
        queue = self._queues[path] = Queue(path, parent, settings, not is_parent, template)
        _require_consistent(settings, queue.lineage[1:], place)
        below: Resources = {}
        for child in children:
            below = added(below, self._queue(child, queue))
        what = "the sum of its children's guarantees"
        _require_within(below, settings.guaranteed, place, what, "its own guarantee")
        for each in queue.limited:
            _require_within(below, each.settings.maximum, place, what, f"the max of {each.path}")
        return settings.guaranteed or below

    def _settings(self, table: dict[str, Any], place: str) -> QueueSettings:
        resources = self._table(table.get("resources"), f"{place}: resources", ("guaranteed", "max"))
        given = _mapping(table.get("properties"), f"{place}: properties")
        properties = {key: _text(item, f"{place}: {key}").lower() for key, item in given.items() if key in _PROPERTIES}
        for key in sorted(given.keys() - properties.keys()):
            self._places[f"property {quoted(key)} is not enforced{suggestion(key, _PROPERTIES)}"].append(place)

        def choice(key: str, *others: str) -> str:
            chosen = properties.get(key) or "default"
            if chosen not in ("default", *others):
                raise BadInput(f"{place}: {key} {quoted(chosen)} is not one of default, {', '.join(others)}")
            return chosen

        offset = properties.get("priority.offset") or "0"
        if not re.fullmatch(r"[+-]?[0-9]{1,10}", offset) or not -(2**31) <= int(offset) < 2**31:
            raise BadInput(f"{place}: priority.offset {quoted(offset)} is not a 32-bit integer")
        policy = choice("preemption.policy", "fence", "disabled")
        return QueueSettings(
            guaranteed=_amounts(resources.get("guaranteed"), f"{place}: guaranteed"),
            maximum=_amounts(resources.get("max"), f"{place}: max"),
            fenced=policy == "fence",
            disabled=policy == "disabled",
            delay_seconds=self._delay(properties.get("preemption.delay"), place),
            priority_offset=int(offset),
            priority_fenced=choice("priority.policy", "fence") == "fence",
        )

    def _delay(self, text: str | None, place: str) -> float | None:
        if text is None:
            return None
        try:
            seconds = parse_duration(text)
        except BadInput:
            seconds = 0.0
        if not seconds:
            self._places[f"preemption.delay {quoted(text)} is not a duration above 0, so 30s applies"].append(place)
        return seconds or DEFAULT_DELAY_SECONDS

    def _rule(self, value: Any, place: str) -> Rule:
        table = self._table(value, place, ("name", "value", "create", "parent", "filter"))
        name, given = (_text(table.get(key, ""), f"{place}: {key}").lower() for key in ("name", "value"))
        if name not in _RULES:
            raise BadInput(f"{place}: name {quoted(name)} is not one of {', '.join(_RULES)}")
        if name in ("fixed", "tag") and not given:
            raise BadInput(f"{place}: a {name} rule needs a value")
        if name == "fixed" and not all(map(QUEUE_NAME.fullmatch, given.split("."))):
            raise BadInput(f"{place}: value {quoted(given)} is not a queue's name or path")
        if name == "fixed" and given.startswith(f"{ROOT}.") and "parent" in table:
            raise BadInput(f"{place}: a fixed rule with a full path cannot have a parent rule")
        if name == "tag" and given not in (NAMESPACE_TAG, PARENT_QUEUE_TAG):
            self._places[f"no pod has the tag {quoted(given)}, so the rule never matches"].append(place)
        wanted = self._table(table.get("filter"), f"{place}: filter", ("type", "users", "groups"))
        kind = _text(wanted.get("type", ""), f"{place}: filter: type").lower() or "allow"
        if kind not in ("allow", "deny"):
            raise BadInput(f"{place}: filter: type {quoted(kind)} is not allow or deny")
        users, groups = (_names(wanted.get(key), f"{place}: filter: {key}") for key in ("users", "groups"))
        parent = self._rule(table["parent"], f"{place}: parent") if "parent" in table else None
        create = _flag(table.get("create", False), f"{place}: create")
        return Rule(name, given, create, parent, RuleFilter(kind == "allow", users, groups))
