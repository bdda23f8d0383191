"""The election actor: contends for the Lease, and keeps the gate open for as long as it is safely held.

It has no inbox, so no backlog can delay a renewal. The gate shuts by the clock, not by anything done here, so a leader
that was frozen finds it shut whichever task wakes first.
"""

import logging
import secrets
import socket

import anyio
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import CANNOT_LEAD, WRITES_IN_FLIGHT, GateChanged, StatusPart
from berthd.cluster.gate import gate_clock
from berthd.cluster.lease import Candidate
from berthd.model.catalog import KINDS
from berthd.model.formats.errors import printable

log = logging.getLogger(__name__)

_RELEASE_SECONDS = 2.0
_LAST_WRITES_SECONDS = 2.0


async def run_election(hub: Hub) -> None:
    """Runs until cancelled. After a drain it gives the Lease up; after a failure the Lease is left to lapse."""
    policy = hub.policy
    if policy.cluster.is_embedded or hub.gate.dry_run or not policy.election.enable:
        await hub.synced.wait()
        hub.gate.open()
        hub.announce(GateChanged())
        return
    election = _Election(hub)
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(election.contend)
            tasks.start_soon(election.lead)
    finally:
        with anyio.CancelScope(shield=True):
            await election.resign()


class _Election:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._timing = hub, hub.policy.election
        identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._candidate = Candidate(hub.cluster, self._timing.lease_key(hub.policy.cluster), identity, self._timing)
        self._won, self._lost = anyio.Event(), anyio.CancelScope()
        self._leading = False
        self._saw_clearly_at = gate_clock()
        self._problem = ""
        self._terms = Counter("berthd_leader_terms", "Times that this process began to lead.", registry=hub.registry)
        self._publish_status = hub.own_status("election")
        self._publish_cannot_lead = hub.own(CANNOT_LEAD)
        self._publish_cannot_lead("has not tried the Lease yet")
        self._publish()

    async def contend(self) -> None:
        candidate = self._candidate
        while True:
            holder, held_until = candidate.holder, candidate.held_until
            if not (problem := self._blindness()):
                await candidate.contend()
                problem = candidate.problem and f"cannot use the Lease {candidate.key}: {candidate.problem}"
            self._publish_cannot_lead(f"may not hold the Lease {candidate.key}" if candidate.is_denied else "")
            if problem and problem != self._problem:
                log.warning("%s", problem)
            self._problem = problem
            if not (candidate.holds and gate_clock() < held_until and self._extend_term()):
                self._end_term()
            if candidate.holds:
                self._won.set()
            elif candidate.holder not in (holder, "", candidate.identity):
                log.info("standing by; the leader is %s", printable(candidate.holder))
            self._publish()
            await anyio.sleep(self._timing.retry_period)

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

    async def resign(self) -> None:
        hub = self._hub
        settled = hub.draining and await self._last_writes_settle()
        hub.gate.close()
        if settled and self._candidate.holder in ("", self._candidate.identity):
            with anyio.move_on_after(_RELEASE_SECONDS):
                await self._candidate.release()

    def _publish(self) -> None:
        candidate = self._candidate
        details = {"lease": candidate.key, "identity": candidate.identity, "holder": candidate.holder}
        problems = (self._problem,) if self._problem else ()
        self._publish_status(StatusPart({**details, "leading": self._leading}, problems))

    def _extend_term(self) -> bool:
        """False if the gate has shut, be it between these very steps: then only catching up may open it again."""
        gate, term = self._hub.gate, self._hub.gate.term
        if self._leading:
            gate.open(self._candidate.held_until)
        return gate.term == term

    def _end_term(self) -> None:
        self._hub.gate.close()
        self._lost.cancel()
        if self._won.is_set():
            self._won = anyio.Event()
        if self._leading:
            self._leading = False
            self._hub.announce(GateChanged())
            log.warning("lost the Lease %s, and stopped writing", self._candidate.key)

    def _blindness(self) -> str:
        """Why this process should leave the Lease to another: it has long been unable to follow a built-in kind."""
        health = self._hub.cluster.health()
        failing = [kind.id for kind in KINDS if not kind.custom and kind.id in health and health[kind.id].problem]
        if not failing:
            self._saw_clearly_at = gate_clock()
        if gate_clock() - self._saw_clearly_at <= self._timing.lease_duration:
            return ""
        return f"not contending for the Lease while it cannot follow {', '.join(failing)}"

    async def _last_writes_settle(self) -> bool:
        """A bind whose outcome is unknown may still land, and a standby that took over at once would not count it."""
        with anyio.move_on_after(_LAST_WRITES_SECONDS):
            while self._hub.gate.is_open():
                if not any(hold.pod.binding for hold in self._hub.snapshot.holds.values()):
                    return True
                await anyio.sleep(0.02)
            return not self._hub.read(WRITES_IN_FLIGHT)
        log.warning("some binds have no clear result, so the Lease is left to lapse")
        return False
