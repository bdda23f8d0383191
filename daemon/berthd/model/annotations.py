"""The pod annotations that berthd reads. A feature declares each one that it needs, at the top of its module:

    _QUEUE = pod_annotation("example.com/queue")
    ...
    queue = pod.annotations.get(_QUEUE)

A `Pod` keeps only declared annotations. The others can be large (`last-applied-configuration`) or differ between
replicas, which would then no longer share their fit checks. mypy refuses to look up a key that is not declared.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NewType, cast, overload

from berthd.model.formats.selectors import NO_LABELS, Labels, intern_labels

PodAnnotation = NewType("PodAnnotation", str)

_declared: set[str] = set()


class PodAnnotations(Labels):
    """The static type of `Pod.annotations`, whose values are plain interned `Labels`."""

    if TYPE_CHECKING:

        @overload  # type: ignore[override, no-overload-impl]
        def get(self, key: PodAnnotation, /) -> str | None: ...
        @overload
        def get(self, key: PodAnnotation, default: str, /) -> str: ...
        def __getitem__(self, key: PodAnnotation, /) -> str: ...  # type: ignore[override]
        def __contains__(self, key: PodAnnotation, /) -> bool: ...  # type: ignore[override]


def pod_annotation(key: str) -> PodAnnotation:
    """Declare that berthd reads this annotation. Call it on import, since pods that were read earlier lack it."""
    _declared.add(key)
    return PodAnnotation(key)


def declared_annotations(annotations: Mapping[str, str]) -> PodAnnotations:
    """Return those of a pod's annotations that some feature has declared."""
    kept = {key: value for key, value in annotations.items() if key in _declared}
    return cast(PodAnnotations, intern_labels(kept) if kept else NO_LABELS)


MIRROR = pod_annotation("kubernetes.io/config.mirror")
"""Marks the API server's copy of a static pod. Its value is the uid that the kubelet knows the pod by."""
