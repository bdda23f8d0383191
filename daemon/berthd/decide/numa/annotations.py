"""Works out the patches that keep berthd's NUMA annotations on a node and its pods true."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from berthd.kubelet.demand import POD_LEVEL_MANAGERS
from berthd.kubelet.machine import machine_of
from berthd.model.pod import Pod
from berthd.model.policy.numa import NumaSection
from berthd.model.topology.known import ALIGNS_ANNOTATION, aligns_annotation
from berthd.model.topology.prediction import PREDICTION, annotation_of, prediction_of
from berthd.state.node_state import NodeState

Patch = dict[str, Any]


def aligns_patch(state: NodeState, section: NumaSection, has_stored_report: bool) -> Patch | None:
    """Return the patch that records on the Node what it aligns, or None if the Node is right or nothing is known.

    A report that is an object in the cluster outlives a restart by itself, so its node needs no annotation.
    """
    ledger = state.ledger
    if ledger is None or ledger.merged is None or ledger.merged.problem:
        return None
    wanted = None
    if not has_stored_report:
        machine, _ = machine_of(ledger.merged.figures, section.pool_of(state.node.labels))
        wanted = aligns_annotation(machine.aligned | {POD_LEVEL_MANAGERS}.intersection(machine.options))
    if state.node.annotations.get(ALIGNS_ANNOTATION) == wanted:
        return None
    return {"metadata": {"uid": state.node.uid, "annotations": {ALIGNS_ANNOTATION: wanted}}}


def uncertainty_patches(state: NodeState) -> Iterator[tuple[Pod, Patch]]:
    """Yield a patch for each pod whose prediction was certain until another pod came or went while it was in flight."""
    for uid, tracked in state.ledger.tracked_pods.items() if state.ledger else ():
        pod = state.pods.get(uid) if tracked.contested else None
        if pod and (prediction := prediction_of(pod)) and not prediction.uncertain:
            annotation = annotation_of(replace(prediction, uncertain=True))
            yield pod, {"metadata": {"uid": uid, "annotations": {PREDICTION: annotation}}}
