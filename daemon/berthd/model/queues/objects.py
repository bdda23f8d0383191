"""Queue trees made of watched objects. A reader for each kind turns one object into a `QueueDefinition`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.quantity import Quantity, Resources, format_amount, parse_resources
from berthd.model.kinds import Kind
from berthd.model.pausing import shared_checkpoint
from berthd.model.pod import Pod
from berthd.model.queues.tree import MAX_DEPTH, ROOT, Queue, QueueSettings, QueueTree, Submission


class QueueDefinition(Struct, frozen=True):
    """One queue as its object defines it."""

    name: str
    settings: QueueSettings
    parent: str = ""
    """The parent's name; empty for a child of root."""
    key: str = ""
    """The object's key; empty for a queue that exists without an object."""
    created_at: float = 0.0
    namespaces: tuple[str, ...] = ()
    """Pods of these namespaces are in this queue unless they name another."""
    is_parent: bool = False
    problem: str = ""
    """Why the object is invalid."""


class QueueObject(Struct, frozen=True):
    """A watched Queue or ElasticQuota. Only a change of its definition makes a new tree."""

    definition: QueueDefinition
    uid: str
    reported_use: Resources
    """What its status says that its pods use."""
    reported_share: Resources = {}


class Arrangement(Struct, frozen=True):
    """The queues that a source makes of its objects, and what holds for all of them."""

    definitions: list[QueueDefinition]
    default: str
    """The name of the queue for pods that name none."""
    preempts: bool = True
    reclaims: bool = True
    sorts_by_priority: bool = True
    """Whether the priorities of their pods order the children of root."""
    root_key: str = ""
    """The key of an object that stands for root. It sets nothing, and only gets a status."""


@dataclass(frozen=True, eq=False)
class ObjectSource:
    """One system whose queue objects berthd reads."""

    name: str
    """As `[queues] objects` names it."""
    kind: Kind[QueueObject]
    name_given_by: Callable[[Pod | None, str], str]
    """Given a pod and its Volcano queue, the name of the object that it asks for."""
    status_patch: Callable[[dict[str, str | None], dict[str, str]], dict[str, Any]]
    """Given quantities in use and those of the share, the merge patch that reports them."""
    status_subresource: str
    reports_share: bool = False


class ObjectTree(QueueTree):
    """The queues of watched objects. An invalid object closes its own queue, with those below it, and no other."""

    def __init__(self, source: ObjectSource, arrangement: Arrangement) -> None:
        self.source = source
        self.problems: dict[str, str] = {}
        """By object key, why the object is invalid."""
        self.by_key: dict[str, Queue] = {}
        self._by_name: dict[str, Queue] = {}
        self._by_namespace: dict[str, str] = {}
        self._default = arrangement.default
        # These systems have no preemption delay.
        root = QueueSettings(delay_seconds=0.0, sorts_by_priority=arrangement.sorts_by_priority)
        queues = {ROOT: Queue(ROOT, None, root, is_leaf=False)}
        definitions = self._with_valid_parents(self._one_for_each_name(arrangement.definitions))
        parents = {definition.parent for definition in definitions}
        for definition in definitions:
            shared_checkpoint()
            parent = self._by_name.get(definition.parent, queues[ROOT])
            path = f"{parent.path}.{definition.name.replace('.', '_dot_')}"
            is_leaf = not definition.is_parent and definition.name not in parents
            queue = queues[path] = self._by_name[definition.name] = Queue(path, parent, _usable(definition), is_leaf)
            if definition.key:
                self.by_key[definition.key] = queue
            if definition.problem:
                self.problems[definition.key] = definition.problem
        for definition in arrangement.definitions:
            for namespace in definition.namespaces if definition.key in self.by_key else ():
                self._by_namespace.setdefault(namespace, definition.name)
        if arrangement.root_key:
            self.by_key[arrangement.root_key] = queues[ROOT]
        super().__init__(queues, arrangement.preempts, arrangement.reclaims)

    def name_given_by(self, pod: Pod | None, volcano_queue: str) -> str:
        return self.source.name_given_by(pod, volcano_queue)

    def defines(self, name: str) -> bool:
        return name in self._by_name

    def place(self, submission: Submission) -> Queue | None:
        queue = self._found(submission)
        return queue if queue and queue.is_leaf else None

    def why_unplaced(self, submission: Submission) -> str:
        if queue := self._found(submission):
            return f"queue {queue.path} is a parent, and pods run only in leaves"
        return f"the {self.source.kind.name} that it names does not exist"

    def _found(self, submission: Submission) -> Queue | None:
        return self._by_name.get(submission.queue or self._by_namespace.get(submission.namespace, self._default))

    def _one_for_each_name(self, definitions: Iterable[QueueDefinition]) -> dict[str, QueueDefinition]:
        """The oldest object keeps a name, so that a later one cannot take over a queue."""
        by_name: dict[str, QueueDefinition] = {}
        for definition in sorted(definitions, key=lambda given: (not given.key, given.created_at, given.key)):
            first = by_name.setdefault(definition.name, definition)
            if first is not definition and definition.key:
                self.problems[definition.key] = f"it is ignored, because {first.key} already defines that queue"
        return by_name

    @staticmethod
    def _with_valid_parents(by_name: Mapping[str, QueueDefinition]) -> list[QueueDefinition]:
        """Sort parents first. A queue that does not descend from root becomes an invalid child of root."""
        children: dict[str, list[QueueDefinition]] = {}
        for name in sorted(by_name):
            children.setdefault(by_name[name].parent, []).append(by_name[name])
        ordered, level = [], children.pop("", [])
        for _ in range(MAX_DEPTH - 1):
            ordered += level
            level = [child for parent in level for child in children.pop(parent.name, ())]
        for orphan in (*level, *(child for siblings in children.values() for child in siblings)):
            fault = f"does not lead to the root within {MAX_DEPTH} levels" if orphan.parent in by_name else ""
            problem = f"its parent {quoted(orphan.parent)} {fault or 'does not exist'}"
            ordered.append(replace(orphan, parent="", problem=orphan.problem or problem))
        return ordered


def _usable(definition: QueueDefinition) -> QueueSettings:
    """An invalid queue's figures cannot be trusted, so it takes no pods, claims no share and loses no pods."""
    if definition.problem:
        return QueueSettings(closed=f"is invalid: {definition.problem}", reclaimable=False, outside_shares=True)
    return definition.settings


def amounts_in(field_name: str, quantities: Mapping[str, Quantity]) -> Resources:
    try:
        return parse_resources(quantities)
    except BadInput as error:
        raise BadInput(f"{field_name}: {error}") from None


def reported_amounts(quantities: Mapping[str, Quantity]) -> Resources:
    """Read figures that berthd itself reports. It overwrites those that it cannot read."""
    try:
        return parse_resources(quantities)
    except BadInput:
        return dict.fromkeys(quantities, -1)


def excess_of(amounts: Resources, limits: Resources, field_name: str, limit_name: str) -> str:
    """Describe the first amount that exceeds its limit, or return nothing."""
    for resource, amount in amounts.items():
        if amount > limits.get(resource, amount):
            more, less = format_amount(resource, amount), format_amount(resource, limits[resource])
            return f"{field_name} ({resource} {more}) exceeds {limit_name} ({less})"
    return ""
