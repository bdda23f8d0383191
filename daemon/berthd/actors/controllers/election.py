"""The election contends for the Lease, and keeps the write gate open for as long as the Lease is safely held.

Renewals run on a thread with its own event loop and connection, so nothing that the other actors do can delay one. The
thread only ever extends or closes the gate. Opening it, and all else, happens on the main loop. The gate also shuts by
the clock, so a leader that was frozen finds it shut whichever task wakes first.
"""

import asyncio
import logging
import secrets
import socket

import anyio
from anyio.from_thread import start_blocking_portal
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import CANNOT_LEAD, WRITES_IN_FLIGHT, GateChanged, StatusPart
from berthd.cluster.gate import gate_clock
from berthd.cluster.lease import LeaseCandidate
from berthd.cluster.listing import Send
from berthd.model.catalog import KINDS
from berthd.model.formats.errors import printable

log = logging.getLogger(__name__)

_RELEASE_SECONDS = 2.0
_LAST_WRITES_SECONDS = 2.0
_HUNG_SECONDS = 60.0
"""A process whose main loop has not run for this long stops renewing, so that a standby takes over."""


async def run_election(hub: Hub) -> None:
    """Contend until cancelled. After a drain give the Lease up; after a failure leave it to lapse."""
    policy = hub.policy
    if policy.cluster.is_embedded or hub.gate.dry_run or not policy.election.enable:
        hub.has_tried_lease.set()
        await hub.synced.wait()
        hub.gate.open()
        hub.announce(GateChanged())
        return
    with (
        start_blocking_portal(name="berthd-lease") as thread,
        thread.wrap_async_context_manager(hub.cluster.separate_client()) as send,
    ):
        election = _Election(hub, send)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(election.lead)
                await asyncio.wrap_future(thread.start_task_soon(election.contend, asyncio.get_running_loop()))
        finally:
            with anyio.CancelScope(shield=True):
                if await election.resign():
                    await asyncio.wrap_future(thread.start_task_soon(election.release))


class _Election:
    def __init__(self, hub: Hub, send: Send) -> None:
        self._hub, self._timing = hub, hub.policy.election
        identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._candidate = LeaseCandidate(send, self._timing.lease_key(hub.policy.cluster), identity, self._timing)
        self._won, self._lost = anyio.Event(), anyio.CancelScope()
        self._leading = False
        self._watches_worked_at = self._main_loop_ran_at = gate_clock()
        self._problem = self._abstention = self._holder = ""
        self._terms = Counter("berthd_leader_terms", "Times that this process began to lead.", registry=hub.registry)
        self._publish_status = hub.own_status("election")
        self._publish_cannot_lead = hub.own(CANNOT_LEAD)
        self._publish_cannot_lead("has not tried the Lease yet")
        self._publish()

    # On the Lease's thread.

    async def contend(self, main_loop: asyncio.AbstractEventLoop) -> None:
        candidate, gate = self._candidate, self._hub.gate
        while True:
            held_until = candidate.held_until
            is_hung = gate_clock() - self._main_loop_ran_at > _HUNG_SECONDS + self._timing.retry_period
            if not (self._abstention or is_hung):
                await candidate.contend()
            is_unbroken = candidate.holds and gate_clock() < held_until
            if is_unbroken:
                gate.extend(candidate.held_until)
            else:
                gate.close()
            main_loop.call_soon_threadsafe(self._after_attempt, is_unbroken)
            await anyio.sleep(self._timing.retry_period)

    async def release(self) -> None:
        with anyio.move_on_after(_RELEASE_SECONDS):
            await self._candidate.release()

    # On the main loop.

    def _after_attempt(self, is_unbroken: bool) -> None:
        candidate, self._main_loop_ran_at = self._candidate, gate_clock()
        self._abstention = self._why_abstain()
        problem = self._abstention or (
            candidate.problem and f"cannot use the Lease {candidate.key}: {candidate.problem}"
        )
        if problem and problem != self._problem:
            log.warning("%s", problem)
        if not is_unbroken or (self._leading and not self._hub.gate.is_open()):
            self._end_term()  # only catching up may open the gate again
        if candidate.holds:
            self._won.set()
        elif candidate.holder not in (self._holder, "", candidate.identity):
            log.info("standing by; the leader is %s", printable(candidate.holder))
        self._problem, self._holder = problem, candidate.holder
        self._publish_cannot_lead(f"may not hold the Lease {candidate.key}" if candidate.is_denied else "")
        self._publish()
        self._hub.has_tried_lease.set()

    async def lead(self) -> None:
        """Begin each term, once the snapshot shows all that earlier leaders wrote."""
        hub = self._hub
        while True:
            await self._won.wait()
            with anyio.CancelScope() as self._lost:
                await hub.cluster.catch_up()
                await hub.settle()
                if self._candidate.holds and not self._lost.cancel_called:
                    hub.gate.open(self._candidate.held_until)
                    hub.announce(GateChanged())
                    self._leading = True
                    self._terms.inc()
                    self._publish()
                    log.info("leading as %s, on the Lease %s", self._candidate.identity, self._candidate.key)
                await anyio.sleep_forever()

    async def resign(self) -> bool:
        """Close the gate, and return whether it is safe to release the Lease."""
        settled = self._hub.draining and await self._last_writes_settle()
        self._leading = False
        self._hub.gate.close()
        return settled and self._candidate.holder in ("", self._candidate.identity)

    def _publish(self) -> None:
        candidate = self._candidate
        details = {"lease": candidate.key, "identity": candidate.identity, "holder": candidate.holder}
        problems = (self._problem,) if self._problem else ()
        self._publish_status(StatusPart({**details, "leading": self._leading}, problems))

    def _end_term(self) -> None:
        self._hub.gate.close()
        self._lost.cancel()
        if self._won.is_set():
            self._won = anyio.Event()
        if self._leading:
            self._leading = False
            self._hub.announce(GateChanged())
            log.warning("lost the Lease %s, and stopped writing", self._candidate.key)

    def _why_abstain(self) -> str:
        """Return why this process leaves the Lease to another: it has long been unable to watch a built-in kind."""
        health = self._hub.cluster.health()
        failing = [kind.id for kind in KINDS if not kind.custom and kind.id in health and health[kind.id].problem]
        if not failing:
            self._watches_worked_at = gate_clock()
        if gate_clock() - self._watches_worked_at <= self._timing.lease_duration:
            return ""
        return f"not contending for the Lease while it cannot watch {', '.join(failing)}"

    async def _last_writes_settle(self) -> bool:
        """Wait briefly until no bind is in doubt. A standby that took over at once would not count such a bind."""
        with anyio.move_on_after(_LAST_WRITES_SECONDS):
            while self._hub.gate.is_open():
                if not any(hold.pod.binding for hold in self._hub.snapshot.holds.values()):
                    return True
                await anyio.sleep(0.02)
            return not self._hub.read(WRITES_IN_FLIGHT)
        log.warning("some binds have no clear result, so the Lease is left to lapse")
        return False
