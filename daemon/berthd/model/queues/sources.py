"""Where the queue tree comes from: the policy's file, or the watched objects of one other system."""

from collections.abc import Iterable

from berthd.model.queues.elastic_quotas import (
    KOORDINATOR,
    SCHEDULER_PLUGINS,
    arrange_koordinator_quotas,
    arrange_scheduler_plugins_quotas,
)
from berthd.model.queues.history import QUEUE_HISTORIES
from berthd.model.queues.objects import ObjectSource, ObjectTree, QueueDefinition, QueueObject
from berthd.model.queues.volcano import VOLCANO, VolcanoConfig, arrange_volcano_queues

OBJECT_SOURCES = {source.name: source for source in (VOLCANO, KOORDINATOR, SCHEDULER_PLUGINS)}
QUEUE_KINDS = (*(source.kind for source in OBJECT_SOURCES.values()), QUEUE_HISTORIES)


_latest: list[tuple[ObjectSource, VolcanoConfig, list[QueueDefinition], ObjectTree]] = []


def tree_of(source: ObjectSource, objects: Iterable[QueueObject], volcano: VolcanoConfig) -> ObjectTree:
    """Return the tree of these objects. Every actor asks after a change, so the last answer is kept for the others."""
    definitions = [found.definition for found in objects]
    if _latest and _latest[0][:3] == (source, volcano, definitions):
        return _latest[0][3]
    if source is VOLCANO:
        tree = ObjectTree(source, arrange_volcano_queues(definitions, volcano))
    else:
        arrange = arrange_koordinator_quotas if source is KOORDINATOR else arrange_scheduler_plugins_quotas
        tree = ObjectTree(source, arrange(definitions))
    _latest[:] = [(source, volcano, definitions, tree)]
    return tree
