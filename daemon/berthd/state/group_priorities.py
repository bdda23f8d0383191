"""Gives a PodGroup's priority to its pods as they enter the cache, so that every rule reads one priority."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from berthd.model.formats.selectors import REMEMBERED_WORKLOADS
from berthd.model.groups import POD_GROUP_KINDS, PRIORITY_CLASSES, GroupName, PodGroup, group_named_by
from berthd.model.kinds import Kind, Resource
from berthd.model.pod import Pod
from berthd.model.shape import Shape
from berthd.state.store import Store

_HIGHEST_USER_PRIORITY = 1_000_000_000
"""A ResourceQuota can keep a tenant's pods from the system classes above this, but not its PodGroups."""


@lru_cache(maxsize=REMEMBERED_WORKLOADS)
def _with_priority(shape: Shape, priority: int, may_preempt: bool) -> Shape:
    return replace(shape, priority=priority, may_preempt=may_preempt)


class GroupPriorities:
    def __init__(self, objects: Mapping[str, Store[Any]]) -> None:
        self._objects = objects
        self._members: dict[GroupName, dict[str, Pod]] = {}
        """By key: each group's pods as they were read."""

    def record(self, key: str, old: Pod | None, new: Pod | None) -> Pod | None:
        """Note the pod's new version, or its deletion, and return what the cache should store."""
        if self._members and old and (name := group_named_by(old)) in self._members:
            del self._members[name][key]
            if not self._members[name]:
                del self._members[name]
        if new is None or (name := group_named_by(new)) is None or name[0] not in POD_GROUP_KINDS:
            return new
        self._members.setdefault(name, {})[key] = new
        return self._with_group_priority(name, new)

    def affected_by(self, kind: Kind[Any], key: str, old: Any, new: Any) -> Iterator[tuple[str, Pod]]:
        """Yield the pods, as they were read, whose priority this change to a PodGroup or PriorityClass may alter."""
        names: list[GroupName] = []
        if kind is PRIORITY_CLASSES:
            names = [name for name in self._members if (group := self._get(*name)) and group.priority_class == key]
        elif kind in POD_GROUP_KINDS and _priority_fields(old) != _priority_fields(new):
            names = [(kind, key)]
        for name in names:
            yield from list(self._members.get(name, {}).items())

    def _get(self, kind: Resource, key: str) -> Any:
        store = self._objects.get(kind.id)
        return store.get(key) if store else None

    def _with_group_priority(self, name: GroupName, pod: Pod) -> Pod:
        """Return the pod with its group's priority, unless it has a higher one of its own."""
        group: PodGroup | None = self._get(*name)
        if group is None:
            return pod
        shape, found = pod.shape, self._get(PRIORITY_CLASSES, group.priority_class) if group.priority_class else None
        priority = found.value if found else group.priority
        if priority is None or priority > _HIGHEST_USER_PRIORITY:
            return pod
        if priority == shape.priority or ((shape.priority or shape.priority_class) and shape.priority > priority):
            return pod
        may_preempt = shape.may_preempt and (found is None or found.preemption_policy != "Never")
        return replace(pod, shape=_with_priority(shape, priority, may_preempt))


def _priority_fields(group: PodGroup | None) -> tuple[str, int | None]:
    return (group.priority_class, group.priority) if group else ("", None)
