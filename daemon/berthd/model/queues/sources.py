"""Where the queue tree comes from: the policy's file, or the watched objects of one other system."""

from collections.abc import Iterable

from berthd.model.queues.elastic_quotas import (
    KOORDINATOR,
    SCHEDULER_PLUGINS,
    arrange_koordinator_quotas,
    arrange_scheduler_plugins_quotas,
)
from berthd.model.queues.history import QUEUE_HISTORIES
from berthd.model.queues.objects import ObjectSource, ObjectTree, QueueObject
from berthd.model.queues.volcano import VOLCANO, VolcanoConfig, arrange_volcano_queues

OBJECT_SOURCES = {source.name: source for source in (VOLCANO, KOORDINATOR, SCHEDULER_PLUGINS)}
QUEUE_KINDS = (*(source.kind for source in OBJECT_SOURCES.values()), QUEUE_HISTORIES)


def tree_of(source: ObjectSource, objects: Iterable[QueueObject], volcano: VolcanoConfig) -> ObjectTree:
    definitions = [found.definition for found in objects]
    if source is VOLCANO:
        return ObjectTree(source, arrange_volcano_queues(definitions, volcano))
    arrange = arrange_koordinator_quotas if source is KOORDINATOR else arrange_scheduler_plugins_quotas
    return ObjectTree(source, arrange(definitions))
