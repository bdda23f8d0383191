"""Reads YuniKorn's queues.yaml into a tree and warnings. An error names the queue and the rule that it breaks."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from berthd.model.formats.errors import BadInput, quoted, suggestion
from berthd.model.formats.quantity import CPU, Resources, added, format_amount, parse_amount
from berthd.model.formats.times import parse_duration
from berthd.model.queues.config_map import only_document
from berthd.model.queues.rules import (
    DEFAULT_WEIGHTS,
    NAMESPACE_TAG,
    PARENT_QUEUE_TAG,
    QUEUE_NAME,
    Names,
    Rule,
    RuleFilter,
    RuleTree,
)
from berthd.model.queues.tree import ANY_RESOURCE, DEFAULT_DELAY_SECONDS, MAX_DEPTH, ROOT, Queue, QueueSettings
from berthd.model.queues.users import EVERYONE, AccessList, UserLimit, is_namespace_group

_QUANTITY = re.compile(r"[0-9]+(?:[kMGTPE]|[KMGTPE]i|m)?")
_PLAIN_NAME = re.compile(r"[a-zA-Z0-9_:#/@.-]+\$?")
_RULES = ("provided", "user", "fixed", "tag")
_WEIGHT, _WITHIN, _RECLAIM, _MIN_RUNTIME = _OWN_PROPERTIES = (
    "share.weight",
    "preemption.within-queue",
    "preemption.reclaim",
    "preemption.min-runtime",
)
"""berthd's additions. YuniKorn ignores a property that it does not know, so the file still works there."""
_PROPERTIES = (
    "preemption.policy",
    "preemption.delay",
    "priority.offset",
    "priority.policy",
    "application.sort.policy",
    "application.sort.priority",
    *_OWN_PROPERTIES,
)
_TEMPLATE_KEYS = ("resources", "properties", "maxapplications")
_MAX_WEIGHT = 1_000_000
_PLACES_NAMED = 5
_UNTRUSTED = "without [queues] trust_user_info"


def parse_queue_file(text: str, source: str, trusts_user_info: bool = False) -> tuple[RuleTree, list[str]]:
    """Read the file, bare or inside the ConfigMap that YuniKorn reads, and return the tree with warnings."""
    # Every value is read as it was typed: a queue named 0042 is not the octal number 34.
    document, source = only_document(text, source, "queues.yaml", literal=True)
    try:
        reader = _QueueFileReader(trusts_user_info, default_weights={})
        tree = reader.tree(document)
        if reader.has_weights:
            reader = _QueueFileReader(trusts_user_info, DEFAULT_WEIGHTS)
            tree = reader.tree(document)
    except BadInput as error:
        raise BadInput(f"{source}: {error}") from None
    return tree, [f"{source}: {warning}" for warning in reader.warnings()]


def _mapping(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise BadInput(f"{place}: expected a mapping, got {quoted(value)}")
    return {str(key): item for key, item in (value or {}).items() if item is not None}


def _list(value: Any, place: str) -> list[Any]:
    if not isinstance(value, list | None):
        raise BadInput(f"{place}: expected a list, got {quoted(value)}")
    return value or []


def _text(value: Any, place: str) -> str:
    if isinstance(value, dict | list):
        raise BadInput(f"{place}: expected a string, got {quoted(value)}")
    return str(value).strip()


def _flag(value: Any, place: str) -> bool:
    if str(value).lower() not in ("true", "yes", "on", "false", "no", "off"):
        raise BadInput(f"{place}: expected true or false, got {quoted(value)}")
    return str(value).lower() in ("true", "yes", "on")


def _count(value: Any, place: str) -> int:
    text = _text(value, place)
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise BadInput(f"{place}: expected a whole number, got {quoted(value)}")
    return int(text)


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
            more, less = (format_amount(resource, figure) for figure in (amount, limits[resource]))
            name = "vcore" if resource == CPU else resource
            raise BadInput(f"{place}: {what} ({name} {more}) may not exceed {limit} ({less})")


def _require_consistent(settings: QueueSettings, above: tuple[Queue, ...], place: str) -> None:
    _require_within(settings.guaranteed, settings.maximum, place, "guaranteed", "its max")
    for ancestor in above:
        _require_within(settings.maximum, ancestor.settings.maximum, place, "max", f"the max of {ancestor.path}")


def _names(value: Any, place: str) -> Names:
    """Read a filter's users or groups. A single entry that is not a plain name is a regular expression."""
    entries = [_text(entry, place) for entry in _list(value, place)]
    if len(entries) != 1 or _PLAIN_NAME.fullmatch(entries[0]):
        return Names(frozenset(entries))
    try:
        return Names(pattern=re.compile(entries[0]))
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInput(f"{place}: {quoted(entries[0])} is not a regular expression: {error}") from None


def _duration(text: str | None, place: str) -> float | None:
    try:
        return None if text is None else parse_duration(text)
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


def _names_people(users: set[str], groups: set[str]) -> bool:
    """Return whether any of the names could only be matched through a pod's `user.info`."""
    return bool(users - {EVERYONE} or [group for group in groups - {EVERYONE} if not is_namespace_group(group)])


class _QueueFileReader:
    def __init__(self, trusts_user_info: bool, default_weights: Mapping[str, float]) -> None:
        self.has_weights = False
        self._trusts_user_info, self._default_weights = trusts_user_info, default_weights
        self._queues: dict[str, Queue] = {}
        self._places: defaultdict[str, list[str]] = defaultdict(list)
        """For each warning, the places where it applies."""

    def warnings(self) -> list[str]:
        lines = []
        for warning, repeated in self._places.items():
            places = list(dict.fromkeys(repeated))
            more = f" and {len(places) - _PLACES_NAMED} more" if len(places) > _PLACES_NAMED else ""
            lines.append(f"{warning} ({', '.join(places[:_PLACES_NAMED])}{more})")
        return lines

    def tree(self, document: Any) -> RuleTree:
        top = self._table(document, "the file", ("partitions", "checksum"))
        keys = ("name", "queues", "placementrules", "preemption", "limits", "nodesortpolicy")
        unenforced = ("statedumpfilepath", "usergroupresolver")
        partitions: dict[str, Any] = {}
        for given_partition in _list(top.get("partitions"), "partitions"):
            name = (
                _text(_mapping(given_partition, "partitions").get("name", ""), "partitions: name").lower() or "default"
            )
            if partitions.setdefault(name, given_partition) is not given_partition:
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
        root = _mapping(queues[0], ROOT) if has_root else {"name": ROOT, "queues": queues}
        root["limits"] = _list(root.get("limits"), "queue root: limits") + _list(partition.get("limits"), "limits")
        self._queue(root, None)
        listed = enumerate(_list(partition.get("placementrules"), "placementrules"), 1)
        rules = tuple(self._rule(rule, f"placement rule {number}") for number, rule in listed)
        preempts = _flag(preemption.get("enabled", True), "preemption: enabled")
        return RuleTree(self._queues, rules, preempts, self._trusts_user_info, self._packs_nodes(partition))

    def _packs_nodes(self, partition: dict[str, Any]) -> bool:
        policy = self._table(partition.get("nodesortpolicy"), "nodesortpolicy", ("type",), ("resourceweights",))
        name = _text(policy.get("type", ""), "nodesortpolicy: type").lower() or "fair"
        if name not in ("fair", "binpacking"):
            raise BadInput(f"nodesortpolicy: type {quoted(name)} is not fair or binpacking")
        return name == "binpacking"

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
        if "weight" in _mapping(value, place):
            raise BadInput(f"{place}: a weight goes under properties, as {_WEIGHT}")
        keys = ("name", "parent", "queues", "childtemplate", "submitacl", "adminacl", "limits", *_TEMPLATE_KEYS)
        table = self._table(value, place, keys)
        settings, children = (
            self._settings(table, parent.settings if parent else None, place),
            _list(table.get("queues"), f"{place}: queues"),
        )
        if parent is None and (settings.guaranteed or settings.maximum):
            raise BadInput(f"{place}: root may not set resources; its max is the sum of the nodes")
        template, template_place = None, f"{place}: childtemplate"
        if given := self._table(table.get("childtemplate"), template_place, _TEMPLATE_KEYS):
            template = self._settings(given, settings, template_place)
            _require_consistent(template, (), template_place)
        is_parent = _flag(table.get("parent", False), f"{place}: parent") or bool(children) or parent is None
        queue = self._queues[path] = Queue(path, parent, settings, not is_parent, template)
        _require_consistent(settings, queue.lineage[1:], place)
        below: Resources = {}
        for child in children:
            below = added(below, self._queue(child, queue))
        what = "the sum of its children's guarantees"
        _require_within(below, settings.guaranteed, place, what, "its own guarantee")
        for ancestor in queue.limited:
            _require_within(below, ancestor.settings.maximum, place, what, f"the max of {ancestor.path}")
        return settings.guaranteed or below

    def _settings(self, table: dict[str, Any], above: QueueSettings | None, place: str) -> QueueSettings:
        """Read what a queue or a child template sets. `above` is None for root."""
        resources = self._table(table.get("resources"), f"{place}: resources", ("guaranteed", "max"))
        given = _mapping(table.get("properties"), f"{place}: properties")
        properties = {key: _text(item, f"{place}: {key}").lower() for key, item in given.items() if key in _PROPERTIES}
        for key in sorted(given.keys() - properties.keys()):
            known = suggestion(_WEIGHT if key == "weight" else key, _PROPERTIES)
            self._places[f"property {quoted(key)} is not enforced{known}"].append(place)

        def choice(key: str, *valid: str) -> str | None:
            """As in YuniKorn, an unknown value is only a warning, and counts as the first valid one."""
            chosen = properties.get(key) or None
            if chosen is None or chosen in valid:
                return chosen
            self._places[f"{key} {quoted(chosen)} is not one of {', '.join(valid)}, so {valid[0]} applies"].append(
                place
            )
            return valid[0]

        guaranteed = _amounts(resources.get("guaranteed"), f"{place}: guaranteed")
        policy = choice("preemption.policy", "default", "fence", "disabled")
        reclaim = choice(_RECLAIM, "by-priority", "any-priority")
        sort_policy = choice("application.sort.policy", "fifo", "fair")
        sort_priority = choice("application.sort.priority", "enabled", "disabled")
        inherited = above or QueueSettings()
        return QueueSettings(
            guaranteed=guaranteed,
            base=guaranteed,
            weights=self._weights(properties.get(_WEIGHT), guaranteed, place) if above else {},
            maximum=_amounts(resources.get("max"), f"{place}: max"),
            reclaims_any_priority=reclaim == "any-priority" if reclaim else inherited.reclaims_any_priority,
            preempts_within=_flag(properties.get(_WITHIN, inherited.preempts_within), f"{place}: {_WITHIN}"),
            min_runtime_seconds=_duration(properties.get(_MIN_RUNTIME), f"{place}: {_MIN_RUNTIME}"),
            fenced=policy == "fence",
            disabled=policy == "disabled",
            delay_seconds=self._delay(properties.get("preemption.delay"), place),
            priority_offset=self._offset(properties.get("priority.offset") or "0", place),
            priority_fenced=choice("priority.policy", "default", "fence") == "fence",
            access=self._access(table, place),
            user_limits=tuple(self._limit(entry, place) for entry in _list(table.get("limits"), f"{place}: limits")),
            max_applications=_count(table.get("maxapplications", 0), f"{place}: maxapplications"),
            sorts_by_priority=sort_priority == "enabled" if sort_priority else None,
            sorts_fairly=sort_policy == "fair" if sort_policy else None,
        )

    def _weights(self, text: str | None, guaranteed: Resources, place: str) -> Mapping[str, float]:
        if text is None:
            return self._default_weights
        if not re.fullmatch(r"[0-9]{1,7}(\.[0-9]{1,3})?", text) or float(text) > _MAX_WEIGHT:
            raise BadInput(
                f"{place}: {_WEIGHT} {quoted(text)} is not a number from 0 to {_MAX_WEIGHT}, such as 2 or 0.5"
            )
        self.has_weights = True
        # At weight 0 the guarantee is the whole share, so the resources that it omits are not judged.
        return {} if guaranteed and not float(text) else {ANY_RESOURCE: float(text)}

    def _offset(self, text: str, place: str) -> int:
        if re.fullmatch(r"[+-]?[0-9]{1,10}", text) and -(2**31) <= int(text) < 2**31:
            return int(text)
        self._places[f"priority.offset {quoted(text)} is not a 32-bit integer, so 0 applies"].append(place)
        return 0

    def _access(self, table: dict[str, Any], place: str) -> AccessList | None:
        """Join `submitacl` and `adminacl`. Each reads `user,user group,group`, so a leading space means no users."""
        given = [key for key in ("submitacl", "adminacl") if key in table]
        users, groups = set[str](), set[str]()
        for key in given:
            is_everyone = _text(table[key], f"{place}: {key}") == EVERYONE
            named_users, _, named_groups = (
                EVERYONE.partition(" ") if is_everyone else str(table[key]).rstrip().partition(" ")
            )
            if " " in named_groups or named_users.endswith(","):
                hint = "write `user,user group,group`, with one space between the users and the groups"
                raise BadInput(f"{place}: {key} {quoted(table[key])} has a space in a list; {hint}")
            users.update(filter(None, named_users.split(",")))
            groups.update(filter(None, named_groups.split(",")))
        if not self._trusts_user_info and _names_people(users, groups):
            self._places[f"{_UNTRUSTED}, no pod matches the users and groups in an ACL"].append(place)
        return AccessList(frozenset(users), frozenset(groups)) if given else None

    def _limit(self, value: Any, queue_place: str) -> UserLimit:
        place = f"{queue_place}: limits"
        table = self._table(value, place, ("limit", "users", "groups", "maxresources", "maxapplications"))
        users, groups = (
            tuple(_text(name, f"{place}: {key}") for name in _list(table.get(key), f"{place}: {key}"))
            for key in ("users", "groups")
        )
        if not users and not groups:
            raise BadInput(f"{place}: an entry needs users or groups")
        if not self._trusts_user_info and (users or _names_people(set(), set(groups))):
            self._places[f"{_UNTRUSTED}, limits follow the user that a pod claims, unchecked"].append(queue_place)
        maximum = _amounts(table.get("maxresources"), f"{place}: maxresources")
        return UserLimit(users, groups, maximum, _count(table.get("maxapplications", 0), f"{place}: maxapplications"))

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
