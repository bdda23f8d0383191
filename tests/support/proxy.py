"""A proxy on loopback between berthd and a test's API server, which records calls and injects faults."""

import asyncio
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from tests.support.process import free_port

_EXPIRED = (
    b'{"type":"ERROR","object":{"kind":"Status","apiVersion":"v1","metadata":{},"status":"Failure",'
    b'"message":"too old resource version","reason":"Expired","code":410}}\n'
)


@dataclass
class Call:
    line: str
    """As in `POST /api/v1/namespaces/default/pods/web/binding`, with any query."""
    body: bytes
    arrived_at: float
    """By `time.monotonic`."""
    status: int = 0
    """The API server's, if the call got that far."""


@dataclass
class Fault:
    pattern: str
    action: object
    times: float
    every: int
    matched: int = 0
    hits: int = 0

    def end(self):
        self.times = 0


class Proxy:
    """Use it in a `with`, and give berthd `kubeconfig=proxy.kubeconfig()`.

    A fault applies to calls whose `line` the regular expression is found in: to one in `every`, for `times` calls.
    """

    def __init__(self, cluster):
        self.cluster, self.port = cluster, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.calls = []
        self._faults = []
        self._watches = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self._run(self._start())
        return self

    def __exit__(self, *_):
        self._run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def kubeconfig(self, token=None):
        return self.cluster.kubeconfig(token, server=self.url)

    def seen(self, pattern):
        return [call for call in list(self.calls) if re.search(pattern, call.line)]

    def refuse(self, pattern, status, *, retry_after=None, body="refused by the proxy", times=float("inf"), every=1):
        """Answer without asking the API server."""
        headers = {} if retry_after is None else {"Retry-After": str(retry_after)}

        async def action(request, call):
            return web.Response(status=status, text=body, headers=headers)

        return self._add(pattern, action, times, every)

    def lose_reply(self, pattern, *, status=None, times=float("inf"), every=1):
        """Let the API server act, and then hang up, or answer with `status` instead."""

        async def action(request, call):
            await self._forward(request, call)
            if status is None:
                _hang_up(request)
            return web.Response(status=status or 500, text="the proxy lost the reply")

        return self._add(pattern, action, times, every)

    def delay(self, pattern, seconds, *, times=float("inf"), every=1):
        """Hold calls for that long, or until the fault's `end`, before passing them on."""

        async def action(request, call):
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline and fault.times:
                await asyncio.sleep(0.02)
            return await self._forward(request, call)

        fault = self._add(pattern, action, times, every)
        return fault

    def cut_watches(self):
        """Hang up on every open watch in the middle of an event."""
        self._run(self._end_watches(b'{"type":"ADDED","object":{"metad', hang_up=True))

    def expire_watches(self):
        """End every open watch as the API server does when its resource version is too old."""
        self._run(self._end_watches(_EXPIRED, hang_up=False))

    def garble_watches(self):
        self._run(self._end_watches(b"<html>Bad Gateway</html>\n", hang_up=False))

    def _add(self, pattern, action, times, every):
        self._faults.append(Fault(pattern, action, times, every))
        return self._faults[-1]

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    async def _start(self):
        connector = aiohttp.TCPConnector(ssl=self.cluster.tls, limit=0)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=None))
        self._runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

    async def _stop(self):
        await self._runner.cleanup()
        await self._session.close()
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.sleep(0.01)

    async def _handle(self, request):
        call = Call(f"{request.method} {request.raw_path}", await request.read(), time.monotonic())
        self.calls.append(call)
        for fault in self._faults:
            if fault.hits < fault.times and re.search(fault.pattern, call.line):
                fault.matched += 1
                if fault.matched % fault.every == 0:
                    fault.hits += 1
                    return await fault.action(request, call)
        return await self._forward(request, call)

    async def _forward(self, request, call):
        headers = _only(request.headers, "Authorization", "Content-Type", "User-Agent")
        try:
            async with self._session.request(
                request.method, self.cluster.url + request.raw_path, data=call.body or None, headers=headers
            ) as reply:
                call.status, headers = reply.status, _only(reply.headers, "Content-Type", "Retry-After")
                if "watch" in request.query and reply.status == 200:
                    return await self._relay_watch(request, reply, web.StreamResponse(headers=headers))
                return web.Response(status=reply.status, body=await reply.read(), headers=headers)
        except (aiohttp.ClientError, OSError):
            _hang_up(request)
            return web.Response(status=502)

    async def _relay_watch(self, request, reply, response):
        await response.prepare(request)
        self._watches[reply] = None
        try:
            partial = b""
            with suppress(aiohttp.ClientError):
                async for piece in reply.content.iter_any():
                    whole, newline, partial = (partial + piece).rpartition(b"\n")
                    if newline:
                        await response.write(whole + newline)
            if self._watches[reply] is not None:
                last_words, hang_up = self._watches[reply]
                await response.write(last_words)
                if hang_up:
                    _hang_up(request)
        finally:
            del self._watches[reply]
        return response

    async def _end_watches(self, last_words, hang_up):
        for reply in self._watches:
            self._watches[reply] = last_words, hang_up
            reply.close()


def _only(headers, *names):
    return {name: headers[name] for name in names if name in headers}


def _hang_up(request):
    if request.transport is not None:
        request.transport.close()
