"""What a pod that was written for another scheduler asks for, and berthd does not enforce."""

from collections.abc import Iterator
from functools import lru_cache

from berthd.decide.queues.membership import membership
from berthd.model.annotations import PodAnnotations, pod_annotation
from berthd.model.formats.selectors import REMEMBERED_WORKLOADS, Labels
from berthd.model.node import NAMESPACES
from berthd.model.pod import Pod
from berthd.model.queues.elastic_quotas import KOORDINATOR, QUOTA_LABEL
from berthd.model.queues.rules import NAMESPACE_QUOTA_KEYS
from berthd.model.queues.volcano import DEFAULT_QUEUE, VOLCANO
from berthd.model.shape import Shape
from berthd.state.session import Session

NOT_ENFORCED = pod_annotation("berthd.io/not-enforced")
"""The annotation that names them on the pod."""

_KEYS_BY_FEATURE = {
    "Volcano job disruption budgets": ("volcano.sh/jdb-min-available", "volcano.sh/jdb-max-unavailable"),
    "Volcano revocable zones": ("volcano.sh/revocable-zone",),
    "Koordinator reservation affinity": ("scheduling.koordinator.sh/reservation-affinity",),
    "Koordinator CPU and NUMA binding": (
        "scheduling.koordinator.sh/resource-spec",
        "scheduling.koordinator.sh/numa-topology-spec",
    ),
    "Koordinator device hints": (
        "scheduling.koordinator.sh/device-allocate-hint",
        "scheduling.koordinator.sh/device-joint-allocate",
    ),
}
"""Each with the labels or annotations that ask for it."""
_FEATURE_OF = {pod_annotation(key): feature for feature, keys in _KEYS_BY_FEATURE.items() for key in keys}
_DEVICE_SHARING = {
    "Volcano GPU sharing": ("volcano.sh/gpu-memory", "volcano.sh/gpu-number", "volcano.sh/vgpu-number"),
    "Koordinator GPU sharing": ("koordinator.sh/gpu", "koordinator.sh/gpu-core", "koordinator.sh/gpu-memory-ratio"),
}
"""Each with its resources. berthd counts them, but does not choose the device."""


@lru_cache(maxsize=REMEMBERED_WORKLOADS)
def _asked_by(labels: Labels, annotations: PodAnnotations) -> tuple[str, ...]:
    asked = (feature for key, feature in _FEATURE_OF.items() if annotations.get(key, labels.get(key, "")))
    return tuple(dict.fromkeys(asked))


@lru_cache(maxsize=REMEMBERED_WORKLOADS)
def _sharing_of(shape: Shape) -> tuple[str, ...]:
    return tuple(feature for feature, resources in _DEVICE_SHARING.items() if shape.requests.keys() & resources)


def features_not_enforced(pod: Pod) -> tuple[str, ...]:
    """Return what the pod asks for that no policy would make berthd enforce."""
    return _asked_by(pod.labels, pod.annotations) + _sharing_of(pod.shape)


def not_enforced(session: Session, pod: Pod) -> tuple[str, ...]:
    return features_not_enforced(pod) + tuple(_unenforced_quotas(session, pod))


def _unenforced_quotas(session: Session, pod: Pod) -> Iterator[str]:
    members, source = membership(session), session.policy.queues.objects
    if source != KOORDINATOR.name and pod.labels.get(QUOTA_LABEL):
        yield "Koordinator elastic quotas"
    namespace = session.snapshot.objects(NAMESPACES).get(pod.namespace)
    if namespace and not namespace.annotations.keys().isdisjoint(NAMESPACE_QUOTA_KEYS):
        queue = members.of(pod)
        if queue is None or not queue.is_dynamic:  # as in YuniKorn, they apply only to a queue that a rule creates
            yield "YuniKorn namespace quotas"
    # Volcano puts every pod that names no queue in `default`.
    if source != VOLCANO.name and (name := members.volcano_queue(pod)) not in ("", DEFAULT_QUEUE):
        yield f"the Volcano Queue object {name}"
