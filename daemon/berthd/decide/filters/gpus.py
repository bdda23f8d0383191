"""Scores nodes so that GPUs stay usable: small pods leave whole nodes free, and pods without GPUs keep off them."""

import numpy as np

from berthd.decide.devices.fragmentation import typical_pods
from berthd.decide.devices.gpus import (
    GpuKind,
    GpuPodSize,
    gpu_kinds,
    gpu_sizes,
    gpus_of,
    nodes_with_gpus,
    requests_of,
    size_on,
)
from berthd.decide.filters.base import Scorer, Scores, stretched
from berthd.decide.filters.numa import numa_score
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.table import Mask

_POINTS = 700.0
"""Its main part outweighs fullness, the default spread and measured load together."""
_YIELDING_POINTS = 190.0
"""Less than a preference that somebody has stated, and its main part still outweighs fullness."""
_MAIN_PART, _MINOR_PART = 0.6, 0.2
_GROWTH_PER_FREE_GPU = 0.01
"""In thousandths. It only breaks ties, in favour of the node with the fewest free GPUs."""
_GROWTH_THAT_HALVES = 100.0


def _has_stated_preferences(session: Session, pod: Pod) -> bool:
    shape = pod.shape
    return bool(
        shape.preferred_nodes
        or any(term.weight for term in shape.pod_terms)
        or any(not spread.required for spread in shape.spreads)
        or any(taint.effect == "PreferNoSchedule" for taint in session.table.tainted())
        or numa_score(session, pod)
    )


def _tight_packing(session: Session, sizes: dict[GpuKind, GpuPodSize], candidates: Mask) -> Scores:
    """Return 0 to 1: most for breaking into no idle node, then for opening no idle GPU, and for leaving few free."""
    kinds = gpus_of(session).kinds
    keeps_nodes_whole, shares_a_gpu = np.ones(len(candidates), np.bool_), np.zeros(len(candidates), np.bool_)
    free = np.zeros(len(candidates))
    for kind, size in sizes.items():
        gpus = kinds[kind]
        keeps_nodes_whole &= (gpus.idle < gpus.total) | (gpus.total <= size.gpus)
        shares_a_gpu |= gpus.has_part_for(size.thousandths)
        free += gpus.free
    parts: Scores = np.where(keeps_nodes_whole, _MAIN_PART, 0.0) + np.where(shares_a_gpu, _MINOR_PART, 0.0)
    return parts + stretched(-free, candidates, _MINOR_PART)


def _least_fragmentation(session: Session, sizes: dict[GpuKind, GpuPodSize], candidates: Mask) -> Scores:
    """Return 0 to 1. The nodes where fragmentation grows least lead by the main part, since small gaps add up."""
    if not any(size.gpus for size in sizes.values()) and (candidates & ~nodes_with_gpus(session)).any():
        return np.where(nodes_with_gpus(session), 0.0, 1.0)
    growth = np.zeros(len(candidates))
    for kind, size in sizes.items():
        thousandths = typical_pods(session, kind).growth(session, size, candidates).thousandths
        growth += thousandths + gpus_of(session).kinds[kind].free * _GROWTH_PER_FREE_GPU
    excess = np.where(candidates, growth - growth[candidates].min(), np.inf)
    return np.where(excess < 1e-6, 1.0, (1 - _MAIN_PART) / (1 + excess / _GROWTH_THAT_HALVES))


def gpu_score(session: Session, pod: Pod) -> Scorer | None:
    if not gpu_kinds(session):
        return None
    points = _YIELDING_POINTS if _has_stated_preferences(session, pod) else _POINTS
    if session.policy.scheduler.strategy == "least-fragmentation":
        on_all_kinds = {kind: size_on(kind, requests_of(pod)) for kind in gpu_kinds(session)}
        return lambda candidates: _least_fragmentation(session, on_all_kinds, candidates) * points
    if sizes := gpu_sizes(session, pod):
        return lambda candidates: _tight_packing(session, sizes, candidates) * points
    elsewhere = np.where(nodes_with_gpus(session), 0.0, points * _MAIN_PART)
    return lambda candidates: elsewhere
