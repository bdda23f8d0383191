"""Declares the parts of Volcano's requests that berthd reads. Go may send null for any list, map or pointer."""

from functools import lru_cache

from msgspec import Raw, Struct, field

from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import CPU, MEMORY, POD_COUNT
from berthd.model.formats.wire import ObjectMeta
from berthd.model.node import Node, read_node
from berthd.model.pod import Pod, pod_from, read_pod, salvage_pod
from berthd.model.pod_json import PodJson

PENDING, RELEASING, SUCCEEDED, FAILED = 1, 64, 128, 256
TENTATIVE = (2, 4, 8, 16)
"""Allocated, pipelined, binding and bound: placed by Volcano, and perhaps not yet on the API server."""

_ABSENT = Raw()


def _is_given(raw: Raw) -> bool:
    return len(raw) > len(b"null")


class _Capitalised(Struct, rename="pascal"):
    pass


class VolcanoResources(_Capitalised):
    milli_cpu: float = field(default=0, name="MilliCPU")
    memory: float = 0
    scalar_resources: dict[str, float] | None = None

    def covers(self, pod: Pod) -> bool:
        scalars = {name: amount / 1000 for name, amount in (self.scalar_resources or {}).items()}
        have = scalars | {CPU: self.milli_cpu, MEMORY: self.memory, POD_COUNT: 1}
        return all(amount <= have.get(name, 0) for name, amount in pod.shape.requests.items())


class Task(_Capitalised):
    uid: str = field(default="", name="UID")
    name: str = ""
    namespace: str = ""
    node_name: str = ""
    status: int = 0
    best_effort: bool = False
    preemptable: bool = True
    task_role: Raw = _ABSENT
    """Present exactly in the versions, 1.10 and later, that want a refusal's status as a string."""
    pod: Raw = _ABSENT

    @property
    def has_pod(self) -> bool:
        return _is_given(self.pod)

    def read_pod(self) -> Pod:
        if self.has_pod:
            return _pod_in(bytes(self.pod))
        return pod_from(PodJson(ObjectMeta(self.name, self.namespace, self.uid)))

    def pod_uid(self) -> str:
        return self.uid or self.read_pod().uid


@lru_cache(maxsize=64)
def _pod_in(raw: bytes) -> Pod:
    """Decode a task's pod. It is cached, since the same task arrives once for every node."""
    try:
        return read_pod(raw)
    except BadInput as error:
        return salvage_pod(raw, str(error))


class NodeInfo(_Capitalised):
    name: str = ""
    node: Raw = _ABSENT
    tasks: dict[str, Task | None] | None = None
    idle: VolcanoResources | None = None
    capability: Raw = _ABSENT
    """Present only up to 1.7."""

    def read_node(self) -> Node | None:
        return read_node(bytes(self.node)) if _is_given(self.node) else None

    def present_tasks(self) -> list[Task]:
        return [task for task in (self.tasks or {}).values() if task and task.status not in (SUCCEEDED, FAILED)]


class VolcanoJob(_Capitalised):
    tasks: dict[str, Task | None] | None = None


class SessionOpening(_Capitalised):
    nodes: dict[str, NodeInfo | None] | None = None
    jobs: dict[str, VolcanoJob | None] | None = None


class Call(Struct):
    """The body of any other verb."""

    task: Task | None = None
    node: NodeInfo | None = None
    nodes: list[NodeInfo | None] | None = None
    job: VolcanoJob | None = None
    queue: _Capitalised | None = None
    evictor: Task | None = None
    evictees: list[Raw] | None = None
    """Kept whole: Volcano works on the objects that come back."""
