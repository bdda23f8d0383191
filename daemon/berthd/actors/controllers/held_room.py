"""Reports when another scheduler takes room that berthd holds, and holds the room that such a scheduler has freed."""

import time

import anyio
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import HELD_ROOM, KubeEvent, TermChanged, about
from berthd.decide.shared_nodes import missing_for, shared_with, stolen_from
from berthd.decide.steps import Release, Reserve
from berthd.model.pod import Pod
from berthd.state.snapshot import Snapshot
from berthd.state.store import EMPTY, Version

_PAUSE_SECONDS = 0.02
"""Short, since a planner gives up held room as soon as it sees that it is gone."""


async def run_held_room(hub: Hub) -> None:
    thefts, nominations = _Thefts(hub), _Nominations(hub)
    async for messages in hub.inbox(HELD_ROOM).batches():
        thefts.reconcile(hub.snapshot)
        if TermChanged() in messages:
            nominations = _Nominations(hub)
        if hub.leading:
            await nominations.honour(hub.snapshot)
        await anyio.sleep(_PAUSE_SECONDS)


class _Thefts:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._count = Counter("berthd_held_room_taken", "Holds whose room somebody else took.", registry=hub.registry)
        self._seen = Snapshot()
        self._told: set[tuple[str, str]] = set()
        """The uid and node of each placeholder."""

    def reconcile(self, snapshot: Snapshot) -> None:
        before, self._seen, policy = self._seen, snapshot, self._hub.policy
        placeholders = {(held.uid, held.node) for of_one in snapshot.reservations.values() for held in of_one}
        self._told &= placeholders
        for name in {node for _, node in placeholders}:
            old, state = before.state(name), snapshot.state(name)
            if old is None or state is None or old.pods is state.pods:
                continue
            # Room also falls short when an eviction is refused; only another scheduler's new pod is a theft.
            if all(uid in old.pods or pod.reserved_for or policy.schedules(pod) for uid, pod in state.pods.items()):
                continue
            for held in (stolen for stolen in stolen_from(state) if (stolen.uid, name) not in self._told):
                self._told.add((held.uid, name))
                self._count.inc()
                note = f"The room held on {name} was taken ({missing_for(state, held)[0]}).{shared_with(state, policy)}"
                self._hub.send_event(KubeEvent(about(snapshot.pod(held.key) or held), "RoomTaken", note, warning=True))


class _Nominations:
    """Holds the room that another scheduler has freed for a pod of its own.

    Otherwise the victim's replacement would take it, and that scheduler would preempt again and again.
    """

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._unplaced: Version[Pod] = EMPTY
        self._unheld: dict[str, int] = {}
        """By uid: the stamp of the node's state on which the pod last did not fit."""
        self._held: dict[str, Reserve] = {}
        """Kept after it expires: each nomination is honoured once, so a stale one blocks nothing for long."""

    async def honour(self, snapshot: Snapshot) -> None:
        hub = self._hub
        if releases := self._sync(snapshot):
            await hub.submit((each,) for each in releases)
        steps, expires_at = [], time.time() + hub.policy.preemption.hold
        for uid, stamp in self._unheld.items():
            pod = snapshot.unplaced[uid]
            state = snapshot.state(pod.nominated_node)
            if state and state.stamp != stamp and uid not in hub.snapshot.holds:
                self._unheld[uid] = state.stamp
                steps.append(Reserve(pod.key, uid, pod.nominated_node, expires_at, for_extender=True))
        outcomes = await hub.submit((each,) for each in steps) if steps else ()
        for step, outcome in zip(steps, outcomes, strict=True):
            if outcome.ok:
                self._held[step.uid] = step
                del self._unheld[step.uid]

    def _sync(self, snapshot: Snapshot) -> list[Release]:
        """Record the new nominations. Return the steps that end the holds of those that were withdrawn."""
        before, self._unplaced, releases = self._unplaced, snapshot.unplaced, []
        for uid in snapshot.unplaced.changed_since(before):
            pod, step = snapshot.unplaced.get(uid), self._held.get(uid)
            node = pod.nominated_node if pod and not self._hub.policy.schedules(pod) else ""
            if step and step.node == node:
                continue
            self._unheld.pop(uid, None)
            if node:
                self._unheld[uid] = 0
            if step:
                del self._held[uid]
                hold = snapshot.holds.get(uid)
                if hold and hold.expires_at == step.expires_at:  # not one that the extender has made since
                    releases.append(Release(uid))
        return releases
