"""Makes moves: it holds the target, records the Movement, evicts the pod, and watches its replacement.

The record is written before the eviction, so a crash at any point leaves either nothing or a Movement to resume.
"""

import hashlib
import logging
import time
from collections.abc import Generator, Sequence

import anyio
from msgspec import Struct
from msgspec.structs import replace
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import KubeEvent, Subject
from berthd.cluster.port import Verb, request
from berthd.decide.moves.progress import judged, with_replacements
from berthd.decide.moves.simulation import move_hold_id, reservation
from berthd.decide.moves.strategies import strategy_of
from berthd.decide.moves.values import Goal, Move
from berthd.decide.steps import Cause, Evict, Release
from berthd.model.movement import MOVEMENTS, Movement, MovementSpec, Phase, reference_to
from berthd.model.pod import PODS, Pod
from berthd.model.policy.rescheduling import MovePolicy
from berthd.state.store import EMPTY, Version

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.5
_SHORTEST_WAIT_SECONDS = 0.02
_RECORD_PAUSES_SECONDS = (0.0, 0.2, 1.0, 5.0)
_WATCH_SECONDS = 10.0
_NAME_CHARACTERS = 200


class Started(Struct):
    evicted: list[Movement] = []
    failed: list[Movement] = []
    put_off: dict[str, str] = {}
    """By pod key: why nothing was done to it, so that it may be tried again."""
    fault: str = ""
    """Why Movements cannot be recorded."""


class Mover:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._changed = anyio.Event()
        self._seen: Version[Pod] = EMPTY
        self._newcomers: dict[str, str] = {}
        """From key to uid: the pods of the followed owners that were not there before the evictions."""
        self._must_be_ready: set[str] = set()
        self._moves = Counter("berthd_moves", "Finished moves, by phase.", ["policy", "phase"], registry=hub.registry)

    def wake(self) -> None:
        """End a `pause`, since there is a new snapshot."""
        self._changed.set()

    async def pause(self, seconds: float = _SHORTEST_WAIT_SECONDS) -> None:
        """Wait that long and then for a change, but never long for that."""
        await anyio.sleep(seconds)
        with anyio.move_on_after(_TICK_SECONDS):
            await self._changed.wait()
        self._changed = anyio.Event()

    async def start(self, policy: MovePolicy, plan_id: str, batch: Sequence[tuple[Goal, Move]]) -> Started:
        hub, started, now = self._hub, Started(), time.time()
        deadline = now + hub.policy.rescheduling.move_timeout
        self._seen, self._newcomers = hub.snapshot.objects(PODS), {}
        self._must_be_ready = {move.pod.uid for _, move in batch if move.pod.ready}
        outcomes = await hub.submit((reservation(move, deadline),) for _, move in batch)
        async with anyio.create_task_group() as tasks:
            for (goal, move), outcome in zip(batch, outcomes, strict=True):
                if outcome.ok:
                    spec = _spec_of(policy, plan_id, goal, move)
                    movement = Movement(_name_of(spec), spec, Phase.EVICTING, now, deadline)
                    tasks.start_soon(self._evict, move, movement, started)
                else:
                    started.put_off[move.pod.key] = f"{move.to} could not be held: {outcome.refused}"
        return started

    async def _evict(self, move: Move, movement: Movement, started: Started) -> None:
        hub, pod = self._hub, move.pod
        if fault := await self._record(movement, is_new=True):
            started.fault = started.put_off[pod.key] = fault
            await hub.submit([(Release(move_hold_id(pod.uid)),)])
            return
        note = f"Moving to {move.to} by policy {movement.spec.policy}, which {movement.spec.reason}"
        # Reserving again proves the target in the very step that grants the eviction.
        group = reservation(move, movement.deadline), Evict(pod.key, pod.uid, Cause.RESCHEDULING, note)
        (outcome,) = await hub.submit([group], until_written=True)
        if outcome.ok:
            movement = replace(movement, phase=Phase.EVICTED)
            started.evicted.append(movement)
            await self._record(movement)
        elif outcome.refused or outcome.failures[0].by_budget:
            started.put_off[pod.key] = why = outcome.refused or outcome.failures[0].why
            await self._finish(replace(movement, phase=Phase.CANCELLED, message=why, finished_at=time.time()))
        else:
            movement = replace(movement, phase=Phase.FAILED, message=outcome.failures[0].why, finished_at=time.time())
            started.failed.append(movement)
            await self._finish(movement)

    async def resume(self, found: Sequence[Movement]) -> None:
        """End the Movements of an earlier term: those whose pod was never evicted at once, the others in time."""
        hub, evicted = self._hub, []
        self._seen, self._must_be_ready = hub.snapshot.objects(PODS), {each.spec.pod.uid for each in found}
        for each in found:
            old = hub.snapshot.pod(each.spec.pod.key, each.spec.pod.uid)
            if old and not old.terminating:
                message = "berthd restarted before the pod was evicted"
                await self._finish(replace(each, phase=Phase.CANCELLED, message=message, finished_at=time.time()))
            else:
                evicted.append(replace(each, phase=Phase.EVICTED))
        born = await hub.pacer.run(_born_since(self._seen, evicted))
        # Times are to the second, so the batch before may have made some of these.
        taken = {each.replacement.uid for each in hub.snapshot.objects(MOVEMENTS).values() if each.replacement}
        self._newcomers = {key: uid for key, uid in born.items() if uid not in taken}
        await self.await_end(evicted)

    async def await_end(self, movements: Sequence[Movement]) -> list[Movement]:
        """Watch the Movements until all have ended and the snapshot shows that, and return them as they ended."""
        hub, owners = self._hub, {each.spec.owner.uid for each in movements}
        ended: list[Movement] = []
        while movements:
            snapshot, open_ones = hub.snapshot, []
            await hub.pacer.run(self._record_newcomers(snapshot.objects(PODS), owners))
            newcomers = filter(None, (snapshot.pod(key, uid) for key, uid in self._newcomers.items()))
            taken = {each.replacement.uid for each in ended if each.replacement}
            for before, matched in zip(movements, with_replacements(movements, newcomers, taken), strict=True):
                after = judged(matched, snapshot, time.time(), before.spec.pod.uid in self._must_be_ready)
                if after.phase.is_final:
                    ended.append(after)
                    await self._finish(after)
                    continue
                open_ones.append(after)
                if after is not before:
                    # A scheduler that binds by itself leaves the room held, and so charged twice.
                    await hub.submit([(Release(move_hold_id(after.spec.pod.uid)),)])
                    await self._record(after)
            if movements := open_ones:
                await self.pause()
        with anyio.move_on_after(_WATCH_SECONDS):
            while not all(self._shows_ended(each.name) for each in ended):
                await self.pause()
        return ended

    def _shows_ended(self, name: str) -> bool:
        seen = self._hub.snapshot.objects(MOVEMENTS).get(name)
        return seen is None or seen.phase.is_final

    def _record_newcomers(self, pods: Version[Pod], owners: set[str]) -> Generator[None, None, None]:
        for key in pods.changed_since(self._seen):
            pod, before = pods.get(key), self._seen.get(key)
            if pod and pod.owner and pod.owner.uid in owners and not (before and before.uid == pod.uid):
                self._newcomers[key] = pod.uid
            yield
        self._seen = pods

    async def _finish(self, movement: Movement) -> None:
        hub, spec, phase = self._hub, movement.spec, movement.phase
        await hub.submit([(Release(move_hold_id(spec.pod.uid)),)])
        await self._record(movement)
        self._moves.labels(spec.policy, phase.value).inc()
        level = logging.WARNING if phase.is_failure else logging.INFO
        log.log(
            level, "move of %s from %s to %s: %s: %s", spec.pod.key, spec.source, spec.to, phase.value, movement.message
        )
        if phase is not Phase.CANCELLED:
            pod = movement.replacement or spec.pod
            note = (
                f"Move of {spec.pod.name} from {spec.source} to {spec.to} by policy {spec.policy}: {movement.message}"
            )
            reason = "MoveFailed" if phase.is_failure else "Moved"
            hub.send_event(KubeEvent(Subject("Pod", pod.key, pod.uid), reason, note, "Rescheduling", phase.is_failure))

    async def _record(self, movement: Movement, is_new: bool = False) -> str:
        """Write the Movement. Return why that failed, or nothing."""
        hub, patch = self._hub, request(Verb.MERGE_PATCH, MOVEMENTS, movement.name, {"status": movement.status()})
        for pause_seconds in _RECORD_PAUSES_SECONDS:
            await anyio.sleep(pause_seconds)
            reply = await hub.write(
                "Movements", request(Verb.CREATE, MOVEMENTS, "", movement.manifest()) if is_new else patch
            )
            if is_new and reply.status == 409:  # an earlier attempt at this move, or one whose reply was lost
                reply = await hub.write("Movements", patch)
            if reply.ok:
                return ""
            if 400 <= reply.status < 500 and reply.status != 429:
                break
        advice = "; apply config/crds/movements.yaml" if is_new and reply.status == 404 else ""
        fault = f"cannot record Movement {movement.name}: {reply.message}{advice}"
        log.warning("%s", fault)
        return fault


def _born_since(pods: Version[Pod], movements: Sequence[Movement]) -> Generator[None, None, dict[str, str]]:
    since: dict[str, float] = {}
    for movement in movements:
        since[movement.spec.owner.uid] = min(
            movement.created_at, since.get(movement.spec.owner.uid, movement.created_at)
        )
    born = {}
    for pod in pods.values() if since else ():
        if pod.owner and pod.owner.uid in since and pod.created_at >= since[pod.owner.uid]:
            born[pod.key] = pod.uid
        yield
    return born


def _spec_of(policy: MovePolicy, plan_id: str, goal: Goal, move: Move) -> MovementSpec:
    assert move.pod.owner
    return MovementSpec(
        policy=policy.name,
        plan=plan_id,
        pod=reference_to(move.pod),
        owner=move.pod.owner,
        source=goal.node,
        to=move.to,
        reason=goal.gain,
        pod_labels=dict(move.pod.labels),
        empties_source=strategy_of(policy).empties_source(goal),
        makes_room_for=reference_to(goal.makes_room_for) if goal.makes_room_for else None,
    )


def _name_of(spec: MovementSpec) -> str:
    """Return a name that is the same for each attempt at one move of one plan."""
    digest = hashlib.sha256(f"{spec.plan}/{spec.pod.uid}".encode()).hexdigest()[:8]
    return f"{spec.pod.name[:_NAME_CHARACTERS].rstrip('.-')}-{digest}"
