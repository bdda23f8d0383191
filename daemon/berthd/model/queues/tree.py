"""The queue tree, and the placement rules that say which queue a pod is in."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from msgspec import Struct

from berthd.model.annotations import pod_annotation
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import Resources
from berthd.model.formats.wire import decode
from berthd.model.pod import Pod

ROOT = "root"
QUEUE_NAME = re.compile(r"[a-zA-Z0-9_:#/@-]{1,64}")
MAX_DEPTH = 32
DEFAULT_DELAY_SECONDS = 30.0
NAMESPACE_TAG, PARENT_QUEUE_TAG = "namespace", "namespace.parentqueue"

_QUEUE = pod_annotation("yunikorn.apache.org/queue")
_USER_INFO = pod_annotation("yunikorn.apache.org/user.info")
_APPLICATION = pod_annotation("yunikorn.apache.org/app-id")
_ANONYMOUS = "nobody"
_REMEMBERED_PLACEMENTS = 16384


class QueueSettings(Struct, frozen=True):
    """What a queue, or a parent's `childtemplate`, sets."""

    guaranteed: Resources = {}
    maximum: Resources = {}
    fenced: bool = False
    disabled: bool = False
    delay_seconds: float | None = None
    priority_offset: int = 0
    priority_fenced: bool = False


@dataclass(frozen=True)
class Queue:
    """Compared and hashed by its path."""

    path: str
    parent: "Queue | None" = field(compare=False, repr=False)
    settings: QueueSettings = field(compare=False)
    is_leaf: bool = field(compare=False)
    template: QueueSettings | None = field(default=None, compare=False)
    is_dynamic: bool = field(default=False, compare=False)

    @cached_property
    def lineage(self) -> tuple["Queue", ...]:
        """Itself first, root last."""
        return (self, *self.parent.lineage) if self.parent else (self,)

    @property
    def entitlement(self) -> Resources:
        """What the queue may preempt for, and be preempted down to."""
        return self.settings.guaranteed

    @cached_property
    def limited(self) -> tuple["Queue", ...]:
        """Those of the lineage that have a maximum."""
        return tuple(each for each in self.lineage if each.settings.maximum)

    @cached_property
    def guarantor(self) -> "Queue | None":
        """The nearest of the lineage that has a guarantee."""
        return next((each for each in self.lineage if each.settings.guaranteed), None)

    @cached_property
    def is_shielded(self) -> bool:
        return any(each.settings.disabled for each in self.lineage)

    @cached_property
    def delay_seconds(self) -> float:
        delays = (each.settings.delay_seconds for each in self.lineage)
        return next((delay for delay in delays if delay is not None), DEFAULT_DELAY_SECONDS)

    def priority_from_above(self, priority: int) -> int:
        return self.settings.priority_offset + (0 if self.settings.priority_fenced else priority)


class Submission(NamedTuple):
    """All that placement rules can see of a pod."""

    queue: str
    namespace: str
    parent_queue: str = ""
    """From an annotation of the namespace."""
    user_info: str = ""
    user_name: str = ""


class _User(Struct, frozen=True):
    user: str = ""
    groups: tuple[str, ...] = ()


def _user_of(submission: Submission) -> _User:
    try:
        user = decode(submission.user_info, _User) if submission.user_info else _User()
    except BadInput:
        user = _User()
    return user if user.user else _User(submission.user_name or _ANONYMOUS)


class Names(Struct, frozen=True):
    listed: frozenset[str] = frozenset()
    pattern: re.Pattern[str] | None = None

    def include(self, names: Iterable[str]) -> bool:
        return any(name in self.listed or (self.pattern and self.pattern.search(name)) for name in names)


class RuleFilter(Struct, frozen=True):
    allows: bool = True
    users: Names = Names()
    groups: Names = Names()

    def passes(self, user: _User) -> bool:
        if self.users == self.groups == Names():
            return self.allows
        return self.allows == (self.users.include([user.user]) or self.groups.include(user.groups))


class Rule(Struct, frozen=True):
    name: str
    value: str = ""
    create: bool = False
    parent: "Rule | None" = None
    filter: RuleFilter = RuleFilter()

    def reads(self, tag: str) -> bool:
        return (self.name, self.value) == ("tag", tag) or bool(self.parent and self.parent.reads(tag))


class QueueTree:
    """The queues of a queues.yaml. Those that rules create follow from the pods alone, so nothing records them."""

    def __init__(self, queues: Mapping[str, Queue], rules: tuple[Rule, ...], preempts: bool) -> None:
        self.queues, self.rules, self.preempts = queues, rules or (Rule("provided"),), preempts
        self.recovery = Queue(f"{ROOT}.@recovery@", queues[ROOT], QueueSettings(), is_leaf=True, is_dynamic=True)
        """For running pods that no rule places any more."""
        self.reads_parent_queues = any(rule.reads(PARENT_QUEUE_TAG) for rule in self.rules)
        self.place = lru_cache(maxsize=_REMEMBERED_PLACEMENTS)(self._place)
        leaves: dict[str, list[str]] = {}
        for path in (path for path, queue in queues.items() if queue.is_leaf):
            leaves.setdefault(path.rpartition(".")[2], []).append(path)
        self._unique_leaves = {name: paths[0] for name, paths in leaves.items() if len(paths) == 1}

    def path_of_flat_name(self, name: str) -> str:
        """Volcano's queue names have no path, so one stands for the only leaf of that name, wherever it is."""
        return self._unique_leaves.get(name.lower(), name)

    def _place(self, submission: Submission) -> Queue | None:
        user = _user_of(submission)
        for rule in self.rules:
            path = self._path_by(rule, submission, user)
            if path and (queue := self._queue_at(path, is_leaf=True)) and queue.is_leaf:
                return queue
        default = self.queues.get(f"{ROOT}.default")
        return default if default and default.is_leaf else None

    def _path_by(self, rule: Rule, submission: Submission, user: _User) -> str | None:
        tags = {NAMESPACE_TAG: submission.namespace, PARENT_QUEUE_TAG: submission.parent_queue}
        names = {"provided": submission.queue, "user": user.user, "fixed": rule.value, "tag": tags.get(rule.value, "")}
        path = names[rule.name].lower()
        if not path or not rule.filter.passes(user):
            return None
        is_qualified = path.startswith(f"{ROOT}.") or (path == ROOT and rule.name == "fixed")
        if rule.name == "user" or not is_qualified:
            parent = self._path_by(rule.parent, submission, user) if rule.parent else ROOT
            if parent is None:
                return None
            path = f"{parent}.{path if rule.name == 'fixed' else path.replace('.', '_dot_')}"
        return path if rule.create or path in self.queues else None

    def _queue_at(self, path: str, is_leaf: bool) -> Queue | None:
        if path in self.queues:
            return self.queues[path]
        parent_path, _, name = path.rpartition(".")
        if path.count(".") >= MAX_DEPTH or not QUEUE_NAME.fullmatch(name):
            return None
        parent = self._queue_at(parent_path, is_leaf=False)
        if parent is None or parent.is_leaf:
            return None
        template = next((each.template for each in parent.lineage if each.template), None)
        queue = Queue(path, parent, QueueSettings(), is_leaf, is_dynamic=True)
        return replace(queue, settings=template) if template and is_leaf else queue


def queue_named_by(pod: Pod) -> str:
    return pod.labels.get(_QUEUE) or pod.annotations.get(_QUEUE) or pod.labels.get("queue", "")


def submission_of(pod: Pod, queue: str, parent_queue: str) -> Submission:
    user_info = pod.annotations.get(_USER_INFO, "")
    return Submission(queue, pod.namespace, parent_queue, user_info, pod.labels.get("yunikorn.apache.org/username", ""))


def application_named_by(pod: Pod) -> str:
    labels = pod.labels
    named = labels.get(_APPLICATION) or pod.annotations.get(_APPLICATION)
    return named or labels.get("applicationId") or labels.get("spark-app-selector", "")


def application_of(pod: Pod) -> str:
    return application_named_by(pod) or f"yunikorn-{pod.namespace}-autogen"
