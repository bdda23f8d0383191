"""Reads the gangs that Koordinator lets pods declare in their labels and annotations."""

from collections.abc import Mapping

from berthd.model.annotations import pod_annotation
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.wire import decode
from berthd.model.groups.pod_group import PodGroup
from berthd.model.pod import Pod

_GROUPS = pod_annotation("gang.scheduling.koordinator.sh/groups")
_MIN_AVAILABLE = pod_annotation("gang.scheduling.koordinator.sh/min-available")
_MIN_AVAILABLE_LABEL = "pod-group.scheduling.sigs.k8s.io/min-available"
_MOST_PARTNERS = 64


def parse_count(name: str, text: str) -> int:
    if not (text.strip().isascii() and text.strip().isdigit() and len(text) <= 9):
        raise BadInput(f"{name} is {quoted(text)}, which is not a count")
    return int(text)


def partners_in(annotations: Mapping[str, str], key: str) -> tuple[str, ...]:
    """Return the keys of the gang group that the gang of this key belongs to, or none."""
    text = annotations.get(_GROUPS)
    try:
        keys = {*decode(text, tuple[str, ...]), key} if text else {key}
    except BadInput as error:
        raise BadInput(f'{_GROUPS} must be a JSON list such as ["namespace/name"]: {error}') from None
    if len(keys) > _MOST_PARTNERS:
        raise BadInput(f"{_GROUPS} may name at most {_MOST_PARTNERS} gangs")
    return tuple(sorted(keys)) if len(keys) > 1 else ()


def koordinator_gang(key: str, pod: Pod) -> PodGroup | None:
    """Return the gang that the pod declares, or None if it leaves the minimum to a PodGroup or to another member."""
    text = pod.labels.get(_MIN_AVAILABLE_LABEL) or pod.annotations.get(_MIN_AVAILABLE)
    if text is None:
        return None
    return PodGroup(
        key,
        created_at=pod.created_at,
        min_member=parse_count("min-available", text),
        partners=partners_in(pod.annotations, key),
        is_declared_by_pods=True,
    )
