"""Measures how much free GPU a placement would put out of the reach of typical pods.

The *typical pods* are the commonest sizes among the GPU pods that run or wait. One of them can *use* the free part of
each GPU on which its share fits, provided that the node has the GPUs, CPU and memory for it. A node's *fragmentation*
is its free GPU less what a typical pod can use, on average. That measure is from Weng et al., "Beware of
Fragmentation" (USENIX ATC 2023), and sees one pod ahead. Two more terms see further:

- A part of what a pod can use counts only as far as the node's CPU and memory would last for more pods like it.
- Each GPU is charged its *remainder*: what is expected to stay free after it has been offered many typical pods.

For example, typical pods ask for 500 or 300 thousandths, and one GPU has 500 free and another 600. A pod of 300 would
leave 200 of the first, which nobody can use, or 300 of the second, which half of them can. It gets the second, where
best fit would take the first.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from berthd.decide.devices.gpus import (
    WHOLE_GPU,
    FreeGpus,
    GpuKind,
    GpuPodSize,
    free_thousandths,
    gpu_sizes,
    gpus_of,
    requests_of,
    size_on,
)
from berthd.decide.devices.search import Candidate, Preference, best_fit
from berthd.model.formats.quantity import CPU, MEMORY
from berthd.model.pausing import checkpoint, shared_checkpoint
from berthd.model.pod import PODS, Pod
from berthd.state.session import Session
from berthd.state.store import EMPTY, Version
from berthd.state.table import Mask

_Floats = NDArray[np.float64]
_Mix = tuple[tuple[GpuPodSize, int], ...]

_TYPICAL_SIZES = 64
_COUNT_BITS = 3
"""Counts are rounded down to so many leading bits, so that few arrivals change the mix and void the columns."""
_REMEMBERED_SIZES = 256
_ROWS_AT_ONCE = 128

# These were tuned on the openb trace, with other seeds than those of `scripts/bench packing`.
_LASTING_PART, _LASTING_SLACK = 0.1, 1.25
_REMAINDER_WEIGHT, _REMAINDER_OFFERS = 16.0, 30
_SIZE_EXPONENT = -0.75
"""Small pods weigh more than their number, since they are the ones that fill the last gaps."""


class Growth:
    """For pods of one size: by how many thousandths each node's fragmentation would grow."""

    def __init__(self, rows: int) -> None:
        self.stamps = np.zeros(rows, np.int64)
        """Those of the states for which the rows were computed."""
        self.thousandths = np.zeros(rows)
        self.best_gpu = np.zeros(rows, np.int16)
        """How much is free on the GPU where it grows least."""


class TypicalPods:
    """One mix of sizes on one kind of GPU. Its arrays have a column for each size."""

    def __init__(self, kind: GpuKind, mix: _Mix) -> None:
        self.kind, self.mix = kind, mix
        table = np.array([(*size, count) for size, count in mix], np.float64).reshape(-1, 5)
        cpu, memory, gpus, shares, counts = table.T
        self._cpu, self._memory, self._wanted = cpu.clip(1e-9), memory.clip(1e-9), gpus * shares
        weights = counts * self._wanted**_SIZE_EXPONENT
        self._weights = weights / (weights.sum() or 1)
        free = np.arange(WHOLE_GPU + 1)[:, None]
        self._fitting = np.where(free >= shares, free, 0.0)
        """By what is free on a GPU: that amount where the share fits, or else 0."""
        distinct, places = np.unique(shares.astype(np.intp), return_inverse=True)
        chances = np.bincount(places, counts) / (counts.sum() or 1)
        left = np.where(free >= distinct, free - distinct, free)
        self._remainder: _Floats = np.arange(WHOLE_GPU + 1.0)
        for _ in range(_REMAINDER_OFFERS):
            self._remainder = (self._remainder[left] * chances).sum(axis=1)
        self._growth: dict[GpuPodSize, Growth] = {}

    def growth(self, session: Session, size: GpuPodSize, among: Mask) -> Growth:
        """Return the growth for such a pod, which is up to date for these nodes. Only changed ones cost anything."""
        growth = self._growth.get(size)
        if growth is None or len(growth.stamps) != len(among):
            if len(self._growth) >= _REMEMBERED_SIZES:
                self._growth.clear()
            growth = self._growth[size] = Growth(len(among))
        stale = (among & (growth.stamps != gpus_of(session).stamps)).nonzero()[0]
        for start in range(0, len(stale), _ROWS_AT_ONCE):
            checkpoint()
            view, rows = gpus_of(session), stale[start : start + _ROWS_AT_ONCE]
            states = [session.states[row] for row in rows.tolist()]
            room = np.array([(state.free(CPU), state.free(MEMORY)) for state in states], np.float64)
            growth.thousandths[rows], growth.best_gpu[rows] = self._least(view.kinds[self.kind], rows, room, size)
            growth.stamps[rows] = view.stamps[rows]
        return growth

    def _least(
        self, gpus: FreeGpus, rows: NDArray[np.intp], room: _Floats, size: GpuPodSize
    ) -> tuple[_Floats, NDArray[np.intp]]:
        """Try the pod on each partly used GPU and on an idle one. A pod of several is taken to get several alike."""
        partly_free, idle = gpus.partly_free[rows], gpus.idle[rows]
        fitting = self._fitting[partly_free].sum(axis=1) + idle[:, None] * self._fitting[WHOLE_GPU]
        usable, room_after = self._usable(room, fitting), room - (size.cpu_milli, size.memory_bytes)
        if not size.gpus:
            return usable - self._usable(room_after, fitting), np.zeros(len(rows), np.intp)
        free = np.column_stack((partly_free, np.where(idle > 0, WHOLE_GPU, 0)))
        # A node that seems to have no such GPU may pass the filters all the same, and is scored as if it had one.
        free[free.max(axis=1) < size.thousandths, -1] = WHOLE_GPU
        nodes, places = (free >= size.thousandths).nonzero()
        before = free[nodes, places]
        after = before - size.thousandths
        fitting_after = fitting[nodes] + size.gpus * (self._fitting[after] - self._fitting[before])
        lost = usable[nodes] - self._usable(room_after[nodes], fitting_after)
        remainder = (self._remainder[after] - self._remainder[before]) * _REMAINDER_WEIGHT
        grown = np.full(free.shape, np.inf)
        grown[nodes, places] = lost + size.gpus * (remainder - size.thousandths)
        return np.where(gpus.total[rows] > 0, grown.min(axis=1), 0), free[np.arange(len(rows)), grown.argmin(axis=1)]

    def _usable(self, room: _Floats, fitting: _Floats) -> _Floats:
        """Return what a typical pod can use of nodes with this CPU and memory free, and this much where it fits."""
        room = room.clip(0) + 1e-3  # so that a pod which asks for no CPU fits where none is free
        pods = np.minimum(room[:, :1] / self._cpu, room[:, 1:] / self._memory)
        lasting = np.minimum(fitting, pods * (self._wanted * _LASTING_SLACK))
        usable = np.where((pods >= 1) & (fitting >= self._wanted), fitting + (lasting - fitting) * _LASTING_PART, 0)
        mean: _Floats = (usable * self._weights).sum(axis=1)
        return mean


class _Census:
    """Counts by size the unfinished pods that ask for one kind of GPU, at a cost that follows the changes."""

    def __init__(self, kind: GpuKind) -> None:
        self._pods: Version[Pod] = EMPTY
        self._counts: Counter[GpuPodSize] = Counter()
        self._typical = TypicalPods(kind, ())

    def typical(self, pods: Version[Pod]) -> TypicalPods:
        if pods is self._pods:
            return self._typical
        # The work may be paused, so it is done on copies and stored in one step.
        known, counts, typical = self._pods, self._counts.copy(), self._typical
        for key in pods.changed_since(known):
            shared_checkpoint()
            for pod, times in ((known.get(key), -1), (pods.get(key), 1)):
                if pod and not pod.finished and (size := size_on(typical.kind, requests_of(pod))).gpus:
                    counts[size] += times
        counts = +counts
        rounded = sorted((-_leading_bits(count), size) for size, count in counts.items())
        if (mix := tuple((size, -count) for count, size in rounded[:_TYPICAL_SIZES])) != typical.mix:
            typical = TypicalPods(typical.kind, mix)
        self._pods, self._counts, self._typical = pods, counts, typical
        return typical


def _leading_bits(count: int) -> int:
    dropped = max(0, count.bit_length() - _COUNT_BITS)
    return count >> dropped << dropped


def typical_pods(session: Session, kind: GpuKind) -> TypicalPods:
    key = _Census, kind
    if key not in session.scratch:
        session.scratch[key] = session.memo.get(key, lambda: _Census(kind)).typical(session.snapshot.objects(PODS))
    typical: TypicalPods = session.scratch[key]
    return typical


def device_preference(session: Session, pod: Pod, row: int) -> Preference:
    """Return the order in which the pod tries the node's devices: the shared GPU that the score counted on is first."""
    if session.policy.scheduler.strategy != "least-fragmentation":
        return best_fit
    best_gpus = {}
    for kind, size in gpu_sizes(session, pod).items():
        if size.thousandths < WHOLE_GPU and (devices := gpus_of(session).on_node[row].get(kind)):
            growth = typical_pods(session, kind).growth(session, size, session.table.at(np.array([row])))
            best_gpus.update(dict.fromkeys(devices, int(growth.best_gpu[row])))

    def preference(candidate: Candidate) -> float:
        is_best = best_gpus.get(candidate.device) == free_thousandths(candidate.device, candidate.left)
        return -1.0 if is_best else best_fit(candidate)

    return preference if best_gpus else best_fit
