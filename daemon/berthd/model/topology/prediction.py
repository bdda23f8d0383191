"""Records what berthd expects the kubelet to give a pod, in an annotation that outlives berthd.

This is a stored format. A reader ignores fields that it does not know, and a whole annotation of another version:
the pod is then charged like one of another scheduler.

`cpusets` has each container's CPUs. `zones` has memory, devices and, for reports of counts, CPUs. `memoryGroups` has
the zones that memory is pinned across, and `basis` identifies the figures used. `uncertain` says that the pod may get
other CPUs, and is added afterwards if another pod came or went while this one was in flight.
"""

from typing import Annotated

import msgspec
from cachetools import FIFOCache
from msgspec import Meta

from berthd.model.annotations import pod_annotation
from berthd.model.assignments import Assignment
from berthd.model.formats.cpuset import bits_of, ids_of, parse_cpuset
from berthd.model.formats.errors import BadInput
from berthd.model.formats.quantity import MAX_AMOUNT
from berthd.model.formats.wire import Wire, decode
from berthd.model.pod import Pod
from berthd.model.topology.report import MAX_ZONES, PodResources

PREDICTION = pod_annotation("berthd.io/numa-prediction")
_VERSION = 1
_REMEMBERED = 4096

_Zone = Annotated[int, Meta(ge=0, lt=MAX_ZONES)]


class _PredictionJson(Wire):
    version: int
    node: str
    placed_at: float
    basis: str
    cpusets: dict[str, str] = {}
    zones: dict[_Zone, dict[str, Annotated[int, Meta(gt=0, le=MAX_AMOUNT)]]] = {}
    memory_groups: tuple[list[_Zone], ...] = ()
    uncertain: bool = False


class Prediction(Assignment, frozen=True):
    """The CPUs, memory and device plugins' devices that a pod is expected to get."""

    node: str
    placed_at: float
    basis: str
    """Digests of the reports that it was made from."""
    cpusets: dict[str, str]
    """By container; empty on a node that reports only counts."""
    holding: PodResources
    uncertain: bool
    """The pod will be admitted, but may get other CPUs or zones."""

    def annotations(self) -> dict[str, str]:
        return {PREDICTION: annotation_of(self)}


_encode = msgspec.json.Encoder().encode
_read: FIFOCache[str, Prediction | None] = FIFOCache(_REMEMBERED)
"""A cache, which writing fills too: a prediction is read back as soon as it is made."""


def _remember(text: str, prediction: Prediction | None) -> Prediction | None:
    _read[text] = prediction
    return prediction


def annotation_of(prediction: Prediction) -> str:
    zones: dict[int, dict[str, int]] = {}
    for resource, zone, amount in prediction.holding.amounts:
        zones.setdefault(zone, {})[resource] = amount
    groups = prediction.holding.memory_groups
    wire = _PredictionJson(
        _VERSION,
        prediction.node,
        prediction.placed_at,
        prediction.basis,
        prediction.cpusets,
        zones,
        tuple(map(ids_of, groups)) if groups else (),
        prediction.uncertain,
    )
    text = _encode(wire).decode()
    _remember(text, prediction)
    return text


def _parsed(text: str) -> Prediction | None:
    try:
        wire = decode(text, _PredictionJson)
        cpus = 0
        for cpuset in wire.cpusets.values():
            cpus |= parse_cpuset(cpuset)
    except BadInput:
        return None
    if wire.version != _VERSION:
        return None
    amounts = sorted((name, zone, amount) for zone, held in wire.zones.items() for name, amount in held.items())
    holding = PodResources(cpus, tuple(amounts), tuple(map(bits_of, wire.memory_groups)))
    return Prediction(wire.node, wire.placed_at, wire.basis, wire.cpusets, holding, wire.uncertain)


def prediction_of(pod: Pod) -> Prediction | None:
    """Return the pod's prediction. An annotation that was copied from a pod on another node counts as none."""
    if pod.assignments and (assigned := pod.assignment(Prediction)):
        return assigned
    text = pod.annotations.get(PREDICTION)
    prediction = (_read.get(text) or _remember(text, _parsed(text))) if text else None
    return prediction if prediction and prediction.node == pod.node else None
