"""Frees shared GPUs for `bin-packing`, by moving their pods onto other GPUs that are already partly in use.

A GPU is freed entirely or not touched, and no pod goes to an idle GPU. So each plan lowers the number of GPUs in use.
"""

from collections.abc import Generator, Sequence
from functools import partial

import numpy as np

from berthd.decide.devices.gpus import WHOLE_GPU, free_thousandths, gpu_sizes, gpus_of
from berthd.decide.devices.holdings import allocations_of, holdings_on
from berthd.decide.filters.base import TOP_SCORE, Scores
from berthd.decide.moves.simulation import MoveSimulation, move_hold_id
from berthd.decide.moves.values import Blame, Goal, Move, MoveRefusal, Stay
from berthd.model.devices.slices import DeviceId
from berthd.model.pod import Pod
from berthd.state.node_state import NodeState
from berthd.state.session import Session


def _devices_of(pod: Pod) -> set[DeviceId]:
    results = (result for _, allocation in allocations_of(pod) for result in allocation.devices.results)
    return {result.device_id for result in results if not result.admin_access}


def _pods_on(state: NodeState, device: DeviceId) -> list[Pod]:
    staying = (pod for pod in state.pods.values() if not pod.leaving and device in _devices_of(pod))
    return sorted(staying, key=lambda pod: pod.key)


def underused_gpus(session: Session, row: int, threshold: float) -> list[DeviceId]:
    """Return the node's shared GPUs that are in use and at most that full, emptiest first."""
    shared = [device for kind, gpus in gpus_of(session).on_node[row].items() if kind.shared_capacity for device in gpus]
    if not shared:
        return []
    holdings = holdings_on(session.states[row])
    used = {device.id: WHOLE_GPU - free_thousandths(device, holdings.left_of(device)) for device in shared}
    underused = (
        device for device, amount in used.items() if 0 < amount < WHOLE_GPU and amount <= threshold * WHOLE_GPU
    )
    return sorted(underused, key=used.__getitem__)


def _merit(session: Session, pod: Pod) -> Scores:
    """Return the most for the node with the partly used GPU that the pod fills best, and 0 where it fits none."""
    merit = np.zeros(len(session.table))
    for kind, size in gpu_sizes(session, pod).items():
        left = gpus_of(session).kinds[kind].partly_free - size.thousandths
        merit = np.maximum(merit, np.where(left >= 0, 1 - left / WHOLE_GPU, 0).max(axis=1, initial=0) * TOP_SCORE)
    return merit


def _opens_a_gpu(session: Session, moves: Sequence[Move]) -> MoveRefusal | None:
    """Return a refusal if one of these moves, which the session shows made, takes a GPU that was idle."""
    arrivals = {move_hold_id(move.pod.uid) for move in moves}
    for move in moves:
        row = session.table.rows[move.to]
        state, gpus = session.states[row], {one.id for kind in gpus_of(session).on_node[row].values() for one in kind}
        for device in _devices_of(state.pods[move_hold_id(move.pod.uid)]) & gpus:
            if all(pod.uid in arrivals for pod in _pods_on(state, device)):
                return MoveRefusal("bin-packing", Blame.TARGET, f"{move.pod.key} would take an idle GPU of {move.to}")
    return None


def _vacate(simulation: MoveSimulation, pods: list[Pod]) -> Generator[None, None, tuple[Pod, MoveRefusal] | None]:
    """Move all the pods of one GPU, or return one that cannot go. The caller then takes the moves back."""
    session, mark = simulation.session, simulation.mark()
    if stuck := simulation.check_together(pods):
        return stuck
    for pod in pods:
        refusal = simulation.move_to_best(pod, partial(_merit, session), within=_merit(session, pod) > 0)
        if refusal := refusal or _opens_a_gpu(session, simulation.made_since(mark)):
            return pod, refusal
        yield
    return None


def free_shared_gpus(simulation: MoveSimulation, row: int, stay: Stay) -> Generator[None, None, Goal | Stay]:
    """Free as many of the node's underused GPUs as can be. `stay` says why the node itself is not emptied."""
    session, start, name = simulation.session, simulation.mark(), simulation.session.table.names[row]
    freed, refused = list[DeviceId](), dict[str, MoveRefusal]()
    for device in underused_gpus(session, row, simulation.policy.level):
        mark, pods = simulation.mark(), _pods_on(session.states[row], device)
        if stuck := (yield from _vacate(simulation, pods)):
            simulation.undo(mark)
            refused[stuck[0].key] = stuck[1]
        elif pods:
            freed.append(device)
    if not freed:
        return Stay(stay.why, {**stay.pods, **refused})
    simulation.receivers[row] = False
    gain = f"frees {', '.join(device[2] for device in freed)} of {name}"
    return Goal(name, gain, simulation.made_since(start), frees_gpus=tuple(freed))


def why_gpus_stay_in_use(session: Session, goal: Goal) -> MoveRefusal | None:
    """Return why the goal's moves, which the session shows made, do not lower the number of GPUs in use."""
    state = session.states[session.table.rows[goal.node]]
    for device in goal.frees_gpus:
        if left := _pods_on(state, device):
            return MoveRefusal(
                "bin-packing", Blame.SOURCE, f"{left[0].key} would be left on {device[2]} of {goal.node}"
            )
    return _opens_a_gpu(session, goal.moves)
