"""Lists every kind of object that berthd watches."""

from typing import Any

from berthd.model.batch.profiles import COLOCATION_PROFILES
from berthd.model.batch.reservations import RESERVATIONS
from berthd.model.batch.usage import NODE_METRICS
from berthd.model.devices.claims import CLAIM_TEMPLATES, RESOURCE_CLAIMS
from berthd.model.devices.classes import DEVICE_CLASSES
from berthd.model.devices.slices import RESOURCE_SLICES, TAINT_RULES
from berthd.model.groups import GROUP_KINDS
from berthd.model.kinds import Kind
from berthd.model.movement import MOVE_KINDS
from berthd.model.node import NAMESPACES, NODES
from berthd.model.pod import PODS
from berthd.model.queues.sources import QUEUE_KINDS
from berthd.model.storage import STORAGE_KINDS
from berthd.model.topology import REPORT_KINDS
from berthd.model.workloads import BUDGETS, CONTROLLERS, SERVICES

KINDS: tuple[Kind[Any], ...] = (
    NODES,
    PODS,
    NAMESPACES,
    SERVICES,
    *CONTROLLERS.values(),
    BUDGETS,
    NODE_METRICS,
    RESERVATIONS,
    *REPORT_KINDS,
    *GROUP_KINDS,
    *QUEUE_KINDS,
    *STORAGE_KINDS,
    *MOVE_KINDS,
    COLOCATION_PROFILES,
    DEVICE_CLASSES,
    RESOURCE_SLICES,
    TAINT_RULES,
    RESOURCE_CLAIMS,
    CLAIM_TEMPLATES,
)
KINDS_BY_ID = {kind.id: kind for kind in KINDS}
_BY_GROUP_AND_NAME = {(kind.group, kind.name): kind for kind in KINDS}
_BY_NAME = {kind.name: kind for kind in reversed(KINDS)}


def find_kind(api_version: str, name: str) -> Kind[Any] | None:
    """Find a kind by group and name, whatever the version; by name alone if the object gives no `apiVersion`."""
    return _BY_GROUP_AND_NAME.get((api_version.rpartition("/")[0], name)) if api_version else _BY_NAME.get(name)
