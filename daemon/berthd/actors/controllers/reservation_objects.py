"""Closes the Reservation objects that a pod has used up, and names those that have no node."""

import anyio

from berthd.actors.hub import Hub
from berthd.actors.messages import RESERVATION_OBJECTS, WRITER, StatusPart, Write, first_few
from berthd.cluster.port import Verb, request
from berthd.decide.reservation_objects import uncounted_users
from berthd.model.batch.reservations import RESERVATIONS, ReservationObject
from berthd.model.formats.errors import printable
from berthd.state.session import Session
from berthd.state.views import Memo

_PAUSE_SECONDS = 0.2
_WRITE_AGAIN_SECONDS = 30.0


async def run_reservation_objects(hub: Hub) -> None:
    await hub.synced.wait()
    memo, publish_status = Memo(), hub.own_status("reservations")
    closed_at: dict[str, float] = {}
    had_any = False
    async for _ in hub.inbox(RESERVATION_OBJECTS).batches(_WRITE_AGAIN_SECONDS):
        if not (had_any or hub.snapshot.objects(RESERVATIONS)):
            continue
        session = hub.session(memo)
        reservations = list(session.snapshot.objects(RESERVATIONS).values())
        had_any = bool(reservations)
        ours = [reservation for reservation in reservations if reservation.scheduler in session.policy.scheduler.names]
        publish_status(_status(reservations, ours))
        closed_at = {uid: at for uid, at in closed_at.items() if session.now - at < _WRITE_AGAIN_SECONDS}
        for reservation in ours if hub.leading else ():
            if reservation.uid not in closed_at and (write := _closing(session, reservation)):
                hub.inbox(WRITER).offer(write)
                closed_at[reservation.uid] = session.now
        del session  # it would pin its snapshot until the next change
        await anyio.sleep(_PAUSE_SECONDS)


def _closing(session: Session, reservation: ReservationObject) -> Write | None:
    """Mark a Reservation for one pod as used. Otherwise it would hold its room again once that pod had ended."""
    state = session.state(reservation.node)
    if state is None or reservation.phase != "Available" or not reservation.allocate_once:
        return None
    user = next((pod for pod in uncounted_users(state, reservation) if not pod.binding), None)
    if user is None:
        return None
    owner = {"namespace": user.namespace, "name": user.name, "uid": user.uid}
    patch = {"status": {"phase": "Succeeded", "currentOwners": [owner]}}
    return Write("reservations", request(Verb.MERGE_PATCH, RESERVATIONS, reservation.name, patch, "status"))


def _status(reservations: list[ReservationObject], ours: list[ReservationObject]) -> StatusPart:
    unplaced = sorted(reservation.name for reservation in ours if reservation.phase == "Pending")
    problems = [printable(f"Reservation {name} holds no room: berthd does not choose its node") for name in unplaced]
    available = sum(1 for reservation in reservations if reservation.phase == "Available")
    return StatusPart({"available": available, "unplaced": unplaced}, first_few(problems, "Reservations"))
