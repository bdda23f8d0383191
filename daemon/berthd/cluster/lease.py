"""Takes, renews and releases a Lease.

The API server lets anyone overwrite a Lease, so all safety lies with its clients, and no two of their clocks are ever
compared. The holder counts `renew_deadline` from just *before* it sent its last accepted renewal. A standby counts the
longer `lease_duration` from just *after* it first saw that renewal. So the holder has stopped before a standby starts.

kubernetes-asyncio's elector is not used: it reads the wall clock and puts no timeout on a renewal, so a hung call would
keep a deposed leader running.
"""

import math
import time
from typing import Any

import anyio
import msgspec

from berthd.cluster.gate import gate_clock
from berthd.cluster.listing import Send
from berthd.cluster.port import NO_REPLY, Reply, Verb, request
from berthd.model.formats.errors import BadInput, printable
from berthd.model.formats.times import format_micro_time
from berthd.model.formats.wire import Wire, decode
from berthd.model.kinds import Resource
from berthd.model.policy.cluster import ElectionSection

LEASES = Resource("Lease", "coordination.k8s.io", ("v1",), "leases", namespaced=True)


class _Spec(Wire):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    acquire_time: str | None = None
    renew_time: str | None = None
    lease_transitions: int = 0


class _Lease(Wire):
    metadata: dict[str, Any]
    """Kept whole, so that other people's labels survive a renewal."""
    spec: _Spec = msgspec.field(default_factory=_Spec)


class LeaseCandidate:
    """Competes for one Lease. `identity` must be unique to this process, also across restarts."""

    def __init__(self, send: Send, key: str, identity: str, timing: ElectionSection) -> None:
        self.key = key
        self.identity = identity
        self.held_until = -math.inf
        """When this process stops leading, on `gate_clock`."""
        self.problem = ""
        self.is_denied = False
        """Whether the API server has forbidden a call that leading needs, and accepted no write since."""
        self._has_written = False
        self._send = send
        self._timing = timing
        self._metadata: dict[str, Any] | None = None
        self._spec = _Spec()
        self._seen_at = -math.inf

    @property
    def holder(self) -> str:
        """The holder's identity when the Lease was last read."""
        return self._spec.holder_identity

    @property
    def holds(self) -> bool:
        return gate_clock() < self.held_until

    async def contend(self) -> None:
        """Renew the Lease, take it if it is free or has lapsed, or else record who holds it."""
        if self.holds and await self._acquire():
            return
        if not await self._get():
            return
        if self.holder in ("", self.identity) or self._has_lapsed():
            await self._acquire()
        elif self.is_denied or not self._has_written:  # a standby learns now, not at a failover, that it cannot lead
            await self._write(self._spec, dry_run=True)

    async def release(self) -> None:
        """Let a standby take over at once. Call it only when no write is in flight."""
        self.held_until = -math.inf
        for _ in range(2):  # A renewal that was cancelled may still land in between.
            if not await self._get() or self.holder != self.identity:
                return
            free = msgspec.structs.replace(self._spec, holder_identity="", lease_duration_seconds=1)
            if await self._write(free):
                return

    def _has_lapsed(self) -> bool:
        duration_seconds = self._spec.lease_duration_seconds or self._timing.lease_duration
        return gate_clock() >= self._seen_at + duration_seconds

    async def _get(self) -> bool:
        reply = await self._call(Verb.GET, self.key)
        if reply.status == 404:
            # Whoever held a deleted Lease may still be writing, so the last record seen stays in force.
            self._metadata, self.problem = None, ""
            return True
        return self._observe(reply)

    async def _acquire(self) -> bool:
        began_at, now, renewing = gate_clock(), format_micro_time(time.time()), self.holder == self.identity
        changes_hands = not renewing and self._spec.renew_time is not None
        spec = _Spec(
            holder_identity=self.identity,
            lease_duration_seconds=math.ceil(self._timing.lease_duration),
            acquire_time=self._spec.acquire_time if renewing else now,
            renew_time=now,
            lease_transitions=self._spec.lease_transitions + (1 if changes_hands else 0),
        )
        if accepted := await self._write(spec):
            self.held_until = began_at + self._timing.renew_deadline
        return accepted

    async def _write(self, spec: _Spec, dry_run: bool = False) -> bool:
        namespace, _, name = self.key.partition("/")
        metadata = self._metadata or {"namespace": namespace, "name": name}
        body = {"apiVersion": LEASES.api_version, "kind": LEASES.name, "metadata": metadata, "spec": spec}
        verb, key = (Verb.CREATE, f"{namespace}/") if self._metadata is None else (Verb.UPDATE, self.key)
        reply = await self._call(verb, key, body, "dryRun=All" if dry_run else "")
        if reply.ok or reply.status == 409:
            self.is_denied, self._has_written = False, True
            return reply.ok and not dry_run and self._observe(reply)
        if reply.status == 404 and verb is Verb.CREATE:  # its namespace does not exist
            self.is_denied = True
        return self._observe(reply)

    async def _call(self, verb: Verb, key: str, body: Any = None, query: str = "") -> Reply:
        patience_seconds = self._timing.renew_deadline / 2  # Leaves time for another try on a new connection.
        with anyio.move_on_after(patience_seconds):
            return await self._send(msgspec.structs.replace(request(verb, LEASES, key, body), query=query))
        return Reply(NO_REPLY, b"the API server did not answer in time")

    def _observe(self, reply: Reply) -> bool:
        if reply.status == 403:
            self.is_denied = True
        try:
            if not reply.ok:
                raise BadInput(reply.message)
            lease = decode(reply.body, _Lease)
        except BadInput as error:
            self.problem = printable(str(error))
            return False
        if lease.spec != self._spec:
            self._spec, self._seen_at = lease.spec, gate_clock()
        if self.holder != self.identity:
            self.held_until = -math.inf
        self._metadata, self.problem = lease.metadata, ""
        return True
