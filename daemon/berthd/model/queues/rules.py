"""YuniKorn's placement rules, which say which queue of a queues.yaml a pod is in."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from berthd.model.annotations import pod_annotation
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import CPU, MEMORY, Quantity, Resources, parse_resources
from berthd.model.formats.wire import decode
from berthd.model.pod import Pod
from berthd.model.queues.tree import ANY_RESOURCE, MAX_DEPTH, ROOT, Queue, QueueSettings, QueueTree, Submission
from berthd.model.queues.users import Submitter, claimed_user

QUEUE_NAME = re.compile(r"[a-zA-Z0-9_:#/@-]{1,64}")
NAMESPACE_TAG, PARENT_QUEUE_TAG = "namespace", "namespace.parentqueue"
YUNIKORN = "yunikorn.apache.org/"
PARENT_QUEUE = f"{YUNIKORN}parentqueue"
NAMESPACE_QUOTA_KEYS = tuple(
    f"{YUNIKORN}namespace.{key}" for key in ("quota", "guaranteed", "maxApps", "max.cpu", "max.memory")
)
DEFAULT_WEIGHTS = {ANY_RESOURCE: 1.0}

_QUEUE = pod_annotation(f"{YUNIKORN}queue")
_REMEMBERED_PLACEMENTS = 16384


class Names(Struct, frozen=True):
    listed: frozenset[str] = frozenset()
    pattern: re.Pattern[str] | None = None

    def include(self, names: Iterable[str]) -> bool:
        return any(name in self.listed or (self.pattern and self.pattern.search(name)) for name in names)


class RuleFilter(Struct, frozen=True):
    allows: bool = True
    users: Names = Names()
    groups: Names = Names()

    def passes(self, user: Submitter) -> bool:
        if self.users == self.groups == Names():
            return self.allows
        return self.allows == (self.users.include([user.user]) or self.groups.include(user.groups))


class Rule(Struct, frozen=True):
    name: str
    value: str = ""
    create: bool = False
    parent: "Rule | None" = None
    filter: RuleFilter = RuleFilter()

    def reads_namespaces(self) -> bool:
        reads_parent_queue = (self.name, self.value) == ("tag", PARENT_QUEUE_TAG)
        return self.create or reads_parent_queue or bool(self.parent and self.parent.reads_namespaces())


class RuleTree(QueueTree):
    """The queues of a queues.yaml. The first rule that gives a leaf which the pod may use decides."""

    def __init__(
        self,
        queues: Mapping[str, Queue],
        rules: tuple[Rule, ...],
        preempts: bool,
        trusts_user_info: bool,
        packs_nodes: bool,
    ) -> None:
        super().__init__(queues, preempts)
        self.packs_nodes = packs_nodes
        self._trusts_user_info = trusts_user_info
        self._rules = rules or (Rule("provided"),)
        self.reads_namespaces = any(rule.reads_namespaces() for rule in self._rules)
        # YuniKorn admits nobody to a file that has no ACL at all. Here such a file is open.
        self._has_access_lists = any(queue.settings.access for queue in queues.values())
        self._remembered = lru_cache(maxsize=_REMEMBERED_PLACEMENTS)(self._place)
        leaves: dict[str, list[str]] = {}
        for path in (path for path, queue in queues.items() if queue.is_leaf):
            leaves.setdefault(path.rpartition(".")[2], []).append(path)
        self._unique_leaves = {name: paths[0] for name, paths in leaves.items() if len(paths) == 1}

    def name_given_by(self, pod: Pod | None, volcano_queue: str) -> str:
        """Volcano's queue names have no path, so one stands for the only leaf of that name, wherever it is."""
        own = (pod.labels.get(_QUEUE) or pod.annotations.get(_QUEUE) or pod.labels.get("queue", "")) if pod else ""
        if not volcano_queue or (own and volcano_queue == "default"):  # Volcano's CRD fills in `default`
            return own
        return self._unique_leaves.get(volcano_queue.lower(), volcano_queue)

    def defines(self, name: str) -> bool:
        name = name.lower()
        return name in self._unique_leaves or (name in self.queues and self.queues[name].is_leaf)

    def place(self, submission: Submission) -> Queue | None:
        return self._remembered(submission)

    def why_unplaced(self, submission: Submission) -> str:
        if refusing := next(self._leaves_for(submission), None):
            return f"the ACLs of queue {refusing.path} do not admit it"
        if submission.needs_named_queue:
            return "no placement rule gives it the leaf queue that it names"
        return "no placement rule gives it a leaf queue, and there is no root.default"

    def _place(self, submission: Submission) -> Queue | None:
        # A pod writes its own annotations, so they open no ACL unless an admission controller vouches for them.
        user = claimed_user(submission.namespace, submission.user_info if self._trusts_user_info else "", "")
        return next((leaf for leaf in self._leaves_for(submission) if self._admits(leaf, user)), None)

    def _admits(self, leaf: Queue, user: Submitter) -> bool:
        access_lists = (queue.settings.access for queue in leaf.lineage)
        return not self._has_access_lists or any(access and access.admits(user) for access in access_lists)

    def _leaves_for(self, submission: Submission) -> Iterator[Queue]:
        """Yield the leaf that each rule gives, and last the default queue."""
        user = claimed_user(submission.namespace, submission.user_info, submission.user_name)
        annotations = dict(submission.namespace_annotations)
        tags = {NAMESPACE_TAG: submission.namespace, PARENT_QUEUE_TAG: annotations.get(PARENT_QUEUE, "")}
        for rule in self._rules:
            path = self._path_by(rule, submission.queue, user, tags)
            if path and (queue := self._queue_at(path, annotations)) and queue.is_leaf:
                yield queue
        default = self.queues.get(f"{ROOT}.default")
        if default and default.is_leaf and not submission.needs_named_queue:
            yield default

    def _path_by(self, rule: Rule, provided: str, user: Submitter, tags: Mapping[str, str]) -> str | None:
        names = {"provided": provided, "user": user.user, "fixed": rule.value, "tag": tags.get(rule.value, "")}
        path = names[rule.name].lower()
        if not path or not rule.filter.passes(user):
            return None
        is_qualified = path.startswith(f"{ROOT}.") or (path == ROOT and rule.name == "fixed")
        if rule.name == "user" or not is_qualified:
            parent = self._path_by(rule.parent, provided, user, tags) if rule.parent else ROOT
            if parent is None:
                return None
            path = f"{parent}.{path if rule.name == 'fixed' else path.replace('.', '_dot_')}"
        return path if rule.create or path in self.queues else None

    def _queue_at(self, path: str, namespace_annotations: Mapping[str, str] | None) -> Queue | None:
        """Find or create the queue: a leaf for a namespace with these annotations, or without them a parent."""
        if path in self.queues:
            return self.queues[path]
        parent_path, _, name = path.rpartition(".")
        if path.count(".") >= MAX_DEPTH or not QUEUE_NAME.fullmatch(name):
            return None
        parent = self._queue_at(parent_path, None)
        if parent is None or parent.is_leaf:
            return None
        inherited = QueueSettings(
            weights=DEFAULT_WEIGHTS if self.has_dynamic_shares else {},
            preempts_within=parent.settings.preempts_within,
            reclaims_any_priority=parent.settings.reclaims_any_priority,
        )
        if namespace_annotations is None:
            return Queue(path, parent, inherited, is_leaf=False, is_dynamic=True)
        template = next((queue.template for queue in parent.lineage if queue.template), inherited)
        return Queue(path, parent, _with_namespace_quota(template, namespace_annotations), True, is_dynamic=True)


def _with_namespace_quota(settings: QueueSettings, annotations: Mapping[str, str]) -> QueueSettings:
    """Apply a Namespace's quota annotations to a created leaf. One that cannot be read closes that leaf."""
    quota, guaranteed, max_applications, max_cpu, max_memory = NAMESPACE_QUOTA_KEYS
    try:
        for key in (key for key in NAMESPACE_QUOTA_KEYS if annotations.get(key)):
            text = annotations[key].strip()
            if key == quota:
                settings = replace(settings, maximum=_resources_in(text))
            elif key == guaranteed:
                amounts = _resources_in(text)
                settings = replace(settings, guaranteed=amounts, base=amounts)
            elif key == max_applications:
                if not (text.isascii() and text.isdigit() and len(text) < 19):
                    raise BadInput("expected a whole number")
                settings = replace(settings, max_applications=int(text))
            elif not annotations.get(quota):  # the older annotations, which `namespace.quota` replaces
                resource = {max_cpu: CPU, max_memory: MEMORY}[key]
                settings = replace(settings, maximum={**settings.maximum, **parse_resources({resource: text})})
    except BadInput as error:
        return replace(settings, closed=f"is invalid: its Namespace's annotation {key}: {error}")
    return settings


def _resources_in(text: str) -> Resources:
    quantities = decode(text, dict[str, Quantity])
    return parse_resources({CPU if name == "vcore" else name: quantity for name, quantity in quantities.items()})
