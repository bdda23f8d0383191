"""Sending reports: to every address of every server, each at its own pace.

Nothing is queued. An address that comes back gets the newest report, so memory is bounded however long it was away.
"""

import logging
import random
import socket
import time
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Protocol

import aiohttp
import anyio
from msgspec import Struct
from yarl import URL

from berthd.model.backoff import backoff
from berthd.model.batch.push import NodeOrders, PushReply
from berthd.model.formats.credentials import ClientCredentials
from berthd.model.formats.errors import BadInput, printable, quoted
from berthd.model.formats.wire import decode

log = logging.getLogger(__name__)

MAX_ADDRESSES = 16
MAX_REPLY_BYTES = 1 << 20
MAX_RETRY_AFTER_SECONDS = 300.0
_FIRST_RETRY_SECONDS = 0.5
_MAX_RETRY_SECONDS = 30.0
_REQUEST_SECONDS = 10.0
_RESOLVE_EVERY_SECONDS = 30.0


class Reports(Protocol):
    """The agent, as a sender sees it."""

    @property
    def interval_seconds(self) -> float: ...

    @property
    def changed(self) -> anyio.Event:
        """Set at the next change that should not wait for the interval."""

    def body(self, with_usage: bool) -> bytes: ...

    def apply_orders(self, orders: NodeOrders) -> None: ...


class PushFailed(Struct, frozen=True):
    why: str
    retry_after_seconds: float = 0.0


def parse_server(text: str) -> URL:
    """The URL to push to, given a daemon's."""
    try:
        url = URL(text)
        valid = url.scheme in ("http", "https") and url.port and url.raw_host and url.raw_host.encode("idna")
    except ValueError:
        valid = False
    if not valid or " " in text or not text.isprintable():
        raise BadInput(f"--server: {quoted(text)} is not a URL such as https://berthd.example:8713")
    if url.user or url.password or url.query_string or url.fragment:
        raise BadInput("--server: a URL takes no user, password, query or fragment; use --token-file for a token")
    return url.with_path(url.path.rstrip("/").removesuffix("/v1/metrics") + "/v1/metrics")


def retry_seconds(failures: int, interval_seconds: float, asked_seconds: float, chance: float) -> float:
    """Return the pause before the next push: under one interval, plus any wait that the server asked for.

    A daemon that has just started waits only one interval for reports. With tenacity, following the interval and
    Retry-After and logging each cause once takes twice the lines of this function and its callers' counters.
    """
    ceiling = backoff(failures + 1, _FIRST_RETRY_SECONDS, min(_MAX_RETRY_SECONDS, 0.9 * interval_seconds))
    return asked_seconds + ceiling * (0.5 + chance / 2)


def parse_retry_after(header: str, now: float) -> float:
    if header.isascii() and header.isdigit():
        return min(float(header), MAX_RETRY_AFTER_SECONDS)
    try:
        instant = parsedate_to_datetime(header)
    except (ValueError, OverflowError):
        return 0.0
    seconds = instant.replace(tzinfo=instant.tzinfo or UTC).timestamp() - now
    return max(0.0, min(seconds, MAX_RETRY_AFTER_SECONDS))


async def resolve(host: str) -> set[str]:
    found = await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return {str(address[0]) for *_, address in found}


async def push_to_server(url: URL, credentials: ClientCredentials, reports: Reports) -> None:
    """Runs until cancelled. While the name cannot be resolved, its last addresses stay in use."""
    senders: dict[str, anyio.CancelScope] = {}
    failures = 0
    async with (
        aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False) as session,
        anyio.create_task_group() as tasks,
    ):
        while True:
            try:
                with anyio.fail_after(_REQUEST_SECONDS):
                    addresses = sorted(await resolve(url.raw_host or ""))[:MAX_ADDRESSES]
            except OSError as error:
                if not failures:
                    log.warning("cannot resolve %s: %s", url.raw_host, str(error) or "no answer")
                failures += 1
                await anyio.sleep(retry_seconds(failures, reports.interval_seconds, 0, random.random()))
                continue
            failures = 0
            for address in senders.keys() - addresses:
                senders.pop(address).cancel()
            for address in set(addresses) - senders.keys():
                senders[address] = anyio.CancelScope()
                tasks.start_soon(_Sender(session, url, address, credentials, reports).run, senders[address])
            await anyio.sleep(min(_RESOLVE_EVERY_SECONDS, reports.interval_seconds / 2))


class _Sender:
    def __init__(
        self, session: aiohttp.ClientSession, url: URL, address: str, credentials: ClientCredentials, reports: Reports
    ) -> None:
        self._session = session
        self._url = url
        self._address = address
        self._credentials = credentials
        self._reports = reports
        self._name = str(url) if url.host == address else f"{url} at {address}"

    async def run(self, scope: anyio.CancelScope) -> None:
        failures = 0
        said = None
        usage_sent_at = None
        with scope:
            while True:
                started_at, changed = anyio.current_time(), self._reports.changed
                with_usage = usage_sent_at is None
                answer = await self._post(self._reports.body(with_usage))
                why = answer.why if isinstance(answer, PushFailed) else ""
                if why != said:
                    said = why
                    if why:
                        log.warning("cannot push to %s, and will keep trying: %s", self._name, printable(why))
                    else:
                        log.info("pushing to %s", self._name)
                if isinstance(answer, PushFailed):
                    interval_seconds = self._reports.interval_seconds
                    await anyio.sleep(
                        retry_seconds(failures, interval_seconds, answer.retry_after_seconds, random.random())
                    )
                    failures += 1
                    usage_sent_at = None  # it may have restarted, and know nothing
                    continue
                failures = 0
                if answer.orders:
                    self._reports.apply_orders(answer.orders)
                usage_sent_at = started_at if usage_sent_at is None else usage_sent_at
                due_at = usage_sent_at + self._reports.interval_seconds * random.uniform(0.85, 0.95)
                with anyio.CancelScope(deadline=due_at) as waiting:
                    await changed.wait()
                if waiting.cancelled_caught or anyio.current_time() >= due_at:
                    usage_sent_at = None

    async def _post(self, body: bytes) -> PushReply | PushFailed:
        secure = self._url.scheme == "https"
        headers = {
            "Host": self._url.host_port_subcomponent or "",
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",
        }
        try:
            async with self._session.post(
                self._url.with_host(self._address),
                data=body,
                headers=headers | self._credentials.headers(),
                ssl=self._credentials.tls_context() if secure else True,
                server_hostname=self._url.raw_host if secure else None,
                allow_redirects=False,  # the token is for this server alone
                timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS),
            ) as response:
                reply = bytearray()
                async for chunk in response.content.iter_any():
                    reply += chunk
                    if len(reply) > MAX_REPLY_BYTES:
                        return PushFailed(f"its answer is larger than {MAX_REPLY_BYTES >> 20} MiB")
        except (aiohttp.ClientError, OSError, BadInput) as error:
            return PushFailed(str(error) or f"no answer in {_REQUEST_SECONDS:.0f}s")
        if not 200 <= response.status < 300:
            return PushFailed(
                f"HTTP {response.status} {reply[:300].decode(errors='replace').strip()}",
                parse_retry_after(response.headers.get("Retry-After", ""), time.time()),
            )
        try:
            return decode(bytes(reply), PushReply) if reply else PushReply()
        except BadInput as error:
            return PushFailed(f"its answer is not berthd's: {error}")
