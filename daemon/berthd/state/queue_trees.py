"""Keeps the tree of the watched queue objects, so that only a changed definition makes a new version of it."""

from berthd.model.queues.objects import ObjectSource, ObjectTree, QueueObject
from berthd.model.queues.sources import tree_of
from berthd.model.queues.volcano import VolcanoConfig
from berthd.state.store import EMPTY, Version


class WatchedTree:
    """A new tree makes every index by queue start again, and berthd's own status writes must not cause that."""

    def __init__(self, source: ObjectSource, volcano: VolcanoConfig) -> None:
        self._source, self._volcano = source, volcano
        self._objects: Version[QueueObject] = EMPTY
        self._tree: ObjectTree | None = None

    def tree_of(self, objects: Version[QueueObject]) -> ObjectTree:
        before = self._objects
        for key in objects.changed_since(before) if objects is not before else ():
            old, new = before.get(key), objects.get(key)
            if old is None or new is None or old.definition != new.definition:
                self._tree = None
                break
        self._tree = self._tree or tree_of(self._source, objects.values(), self._volcano)
        self._objects = objects
        return self._tree
