"""Pods that fall under a queue object which berthd was not told to read. They wait, so that no quota is void."""

from typing import ClassVar

from berthd.decide.queues.membership import membership
from berthd.decide.refusal import Refusal
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.model.queues.objects import ObjectSource, QueueObject
from berthd.model.queues.sources import OBJECT_SOURCES
from berthd.model.queues.volcano import DEFAULT_QUEUE, VOLCANO
from berthd.state.session import Session
from berthd.state.store import Version


class QueueObjectNotRead(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.GROUPS
    source: str
    kind: str
    key: str

    @property
    def condition_reason(self) -> str:
        return "NoQueue"

    def summary(self) -> str:
        return f"berthd does not read the {self.kind} that it falls under"

    def figures(self) -> str:
        return f'{self.key}; under [queues], set objects = "{self.source}" to enforce it, or "ignore"'


class _Directory:
    """The objects of one kind, by the names and namespaces that put a pod under them."""

    def __init__(self, objects: Version[QueueObject]) -> None:
        definitions = sorted((found.definition for found in objects.values()), key=lambda definition: definition.key)
        self.by_name = {definition.name: definition for definition in definitions}
        self.by_namespace = {name: definition for definition in definitions for name in definition.namespaces}


def unread_sources(session: Session) -> list[ObjectSource]:
    """Return the systems that have queue objects in the cluster, other than the one that the policy names."""
    sources: list[ObjectSource] | None = session.scratch.get(unread_sources)
    if sources is None:
        read = session.policy.queues.objects
        others = [source for name, source in OBJECT_SOURCES.items() if read not in (name, "ignore")]
        sources = session.scratch[unread_sources] = [other for other in others if session.snapshot.objects(other.kind)]
    return sources


def unread_object_refusal(session: Session, pod: Pod) -> QueueObjectNotRead | None:
    """Refuse the pod if it falls under an unread object, unless the queues file has a queue of the same name."""
    for source in unread_sources(session):
        name = source.name_given_by(pod, membership(session).volcano_queue(pod))
        if refusal := unread_name_refusal(session, source, name, pod.namespace):
            return refusal
    return None


def unread_name_refusal(session: Session, source: ObjectSource, name: str, namespace: str) -> QueueObjectNotRead | None:
    directory = session.derived(source.kind, _Directory)
    definition = directory.by_name.get(name) if name else directory.by_namespace.get(namespace)
    if definition is None or ((file := session.policy.queue_file) and file.defines(definition.name)):
        return None
    settings = definition.settings
    # Every Volcano cluster has `default`, which every PodGroup names unless it names another.
    if source is VOLCANO and name == DEFAULT_QUEUE and not (settings.maximum or settings.closed or definition.problem):
        return None
    return QueueObjectNotRead(source.name, source.kind.name, definition.key)
