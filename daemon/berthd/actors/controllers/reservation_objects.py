"""Does the scheduler's part for the Reservation objects that name berthd: it gives each a node, and closes it later.

The allocator holds the room of every `Available` Reservation, whichever scheduler it names.
"""

import time
from typing import Any

import anyio

from berthd.actors.hub import Hub
from berthd.actors.messages import RESERVATION_OBJECTS, StatusPart, first_few
from berthd.actors.pacing import one_step
from berthd.cluster.port import Verb, request
from berthd.decide.placement.pod import place
from berthd.decide.refusal import Refusal, SetAside, Unsupported
from berthd.decide.reservation_objects import as_quantities, placeholder_key, template_manifest, uncounted_users
from berthd.decide.steps import Reserve
from berthd.model.batch.reservations import RESERVATIONS, ReservationObject
from berthd.model.formats.errors import BadInput, printable
from berthd.model.pod import Pod, read_pod
from berthd.state.session import Session
from berthd.state.views import Memo

_PAUSE_SECONDS = 0.2
_RETRY_SECONDS = 5.0
_PLACING_SECONDS = 30.0
"""How long room is held for a Reservation whose status does not show its node yet."""


async def run_reservation_objects(hub: Hub) -> None:
    await hub.synced.wait()
    controller, publish_status = _ReservationController(hub), hub.own_status("reservations")
    had_any = False
    async for _ in hub.inbox(RESERVATION_OBJECTS).batches(_RETRY_SECONDS):
        if had_any or hub.snapshot.objects(RESERVATIONS):
            had_any = bool(hub.snapshot.objects(RESERVATIONS))
            await controller.reconcile()
            publish_status(controller.status())
            await anyio.sleep(_PAUSE_SECONDS)


def _choose_node(session: Session, reservation: ReservationObject) -> Pod | Refusal:
    with session.isolated("placing Reservation", reservation.name) as isolation:
        try:
            return place(session, read_pod(template_manifest(reservation)))
        except BadInput as error:
            return Unsupported(f"its template: {error}")
    return SetAside(isolation.fault)


class _ReservationController:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._memo = hub, Memo()
        self._acted_at: dict[tuple[str, str], float] = {}
        """By uid and phase."""
        self._unplaced: dict[str, str] = {}
        """By name, why a Reservation has no node."""

    async def reconcile(self) -> None:
        hub, now = self._hub, anyio.current_time()
        names = hub.policy.scheduler.names if hub.leading else ()
        ours = [found for found in hub.snapshot.objects(RESERVATIONS).values() if found.scheduler in names]
        pending = {reservation.name for reservation in ours if reservation.phase == "Pending"}
        self._unplaced = {name: why for name, why in self._unplaced.items() if name in pending}
        self._acted_at = {key: at for key, at in self._acted_at.items() if now - at < _RETRY_SECONDS}
        for reservation in sorted(ours, key=lambda reservation: reservation.name):
            if (key := (reservation.uid, reservation.phase)) in self._acted_at:
                continue
            status = self._closing_status(reservation)
            if status is None and reservation.name in pending:
                self._acted_at[key], status = now, await self._place(reservation)
            if status is not None:
                self._acted_at[key] = now
                # The version keeps the berthds of two pools from both placing it.
                version = {"resourceVersion": reservation.resource_version} if reservation.resource_version else {}
                patch = {"metadata": version, "status": status}
                await hub.write(
                    "reservations", request(Verb.MERGE_PATCH, RESERVATIONS, reservation.name, patch, "status")
                )

    def _closing_status(self, reservation: ReservationObject) -> dict[str, Any] | None:
        """Close a Reservation that has expired, or whose one pod has come. It would hold again once that pod ended."""
        if reservation.phase in ("Pending", "Available") and reservation.expires_at <= time.time():
            return {"phase": "Failed"}
        state = self._hub.snapshot.state(reservation.node)
        if state is None or reservation.phase != "Available" or not reservation.allocate_once:
            return None
        user = next((pod for pod in uncounted_users(state, reservation) if not pod.binding), None)
        if user is None:
            return None
        return {
            "phase": "Succeeded",
            "currentOwners": [{"namespace": user.namespace, "name": user.name, "uid": user.uid}],
        }

    async def _place(self, reservation: ReservationObject) -> dict[str, Any] | None:
        """Hold room on the best node, and return the status that says so."""
        hub, session = self._hub, self._hub.session(self._memo)
        for hold in session.snapshot.reservations.get(placeholder_key(reservation), ()):
            session.remove(hold)  # from an attempt whose write was lost
        placed = await hub.pacer.run(one_step(_choose_node, session, reservation))
        if isinstance(placed, Refusal):
            self._unplaced[reservation.name] = str(placed)
            return None
        expires_at, manifest = session.now + _PLACING_SECONDS, template_manifest(reservation)
        step = Reserve(placed.key, placed.uid, placed.node, expires_at, manifest=manifest, beneficiary=placed.uid)
        (outcome,) = await hub.submit([(step,)])
        if not outcome.ok:
            return None
        return {"phase": "Available", "nodeName": placed.node, "allocatable": as_quantities(placed.shape.requests)}

    def status(self) -> StatusPart:
        reservations = self._hub.snapshot.objects(RESERVATIONS).values()
        available = sum(1 for reservation in reservations if reservation.phase == "Available")
        problems = [printable(f"Reservation {name} has no node: {why}") for name, why in sorted(self._unplaced.items())]
        return StatusPart(
            {"available": available, "unplaced": sorted(self._unplaced)}, first_few(problems, "Reservations")
        )
