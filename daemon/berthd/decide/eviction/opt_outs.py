"""Reads the labels and annotations by which a pod's owner asks that it is not evicted."""

from berthd.model.annotations import pod_annotation
from berthd.model.pod import Pod

_VOLCANO_PREEMPTABLE = pod_annotation("volcano.sh/preemptable")
_GO_TRUE = ("1", "t", "T", "true", "True", "TRUE")
"""Volcano spares a pod for every other value, a misspelt one included."""

_KOORDINATOR_LABELS = {
    "quota.scheduling.koordinator.sh/preemptible": "false",
    "scheduling.koordinator.sh/disable-preemptible": "true",
}

_PREFER_NO_EVICTION = pod_annotation("descheduler.alpha.kubernetes.io/prefer-no-eviction")
"""Opts out whatever its value."""

_DO_NOT_MOVE: dict[str, str | None] = {
    pod_annotation("berthd.io/do-not-move"): None,
    pod_annotation("godel.bytedance.com/exclude-from-rescheduling"): "true",
    pod_annotation("karpenter.sh/do-not-disrupt"): None,
    pod_annotation("karpenter.sh/do-not-evict"): None,
    pod_annotation("cluster-autoscaler.kubernetes.io/safe-to-evict"): "false",
    pod_annotation("scheduling.koordinator.sh/eviction-cost"): str(2**31 - 1),
}
"""The value that opts out; None for every value but "false", which covers durations and empty values."""


def is_not_preemptible(pod: Pod) -> bool:
    """Return whether Volcano or Koordinator would never preempt the pod."""
    preemptable = pod.annotations.get(_VOLCANO_PREEMPTABLE, pod.labels.get(_VOLCANO_PREEMPTABLE, "true"))
    if preemptable not in _GO_TRUE:
        return True
    return any(pod.labels.get(key, "").lower() == value for key, value in _KOORDINATOR_LABELS.items())


def do_not_move_annotation(pod: Pod) -> str:
    """Return the annotation that keeps the pod from being rescheduled, or "" if it has none."""
    return next((key for key, value in pod.annotations.items() if _forbids_moves(key, value.lower())), "")


def _forbids_moves(key: str, value: str) -> bool:
    if key not in _DO_NOT_MOVE:
        return key == _PREFER_NO_EVICTION
    return value == _DO_NOT_MOVE[key] if _DO_NOT_MOVE[key] else value != "false"
