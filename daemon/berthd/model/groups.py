"""PodGroups and PriorityClasses."""

from typing import Any

from berthd.model.kinds import Kind

GROUP_KINDS: tuple[Kind[Any], ...] = ()
