"""Runs the daemon as a process: it starts the actors and the server, obeys signals, and stops in order."""

import json
import logging
import os
import signal
from collections.abc import AsyncIterator

import anyio

from berthd import __version__
from berthd.actors.daemon import open_cluster, running
from berthd.actors.health import watch_progress
from berthd.actors.hub import Hub
from berthd.actors.messages import RELOADS
from berthd.model.formats.errors import BadInput, only_cause
from berthd.model.policy.load import load_policy
from berthd.service.garbage import collect_garbage
from berthd.service.reload import Reloader, log_warnings
from berthd.service.systemd import Systemd
from berthd.web.server.app import Server, bound_server

log = logging.getLogger(__name__)


def serve(path: str | None, dry_run: bool) -> int:
    """Run the daemon, and return the exit code. What prevents a start is raised as `BadInput`."""
    service = _Service(path, dry_run)
    try:
        anyio.run(service.run, backend_options={"use_uvloop": True})
    except Exception as error:
        cause = only_cause(error)
        if isinstance(cause, BadInput) and not service.has_started:
            raise cause from None
        log.critical("berthd ends, since one of its actors failed", exc_info=cause)
        return 1
    log.info("stopped")
    return 0


class _Service:
    def __init__(self, path: str | None, dry_run: bool) -> None:
        self._path, self._dry_run = path, dry_run
        self._systemd = Systemd(os.environ)
        self.has_started = False

    async def run(self) -> None:
        self._stop, self._hangup = anyio.Event(), anyio.Event()
        with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._obey, signals, tasks.cancel_scope)
                await self._live()
                tasks.cancel_scope.cancel()

    async def _obey(self, signals: AsyncIterator[signal.Signals], everything: anyio.CancelScope) -> None:
        async for number in signals:
            if number == signal.SIGHUP:
                self._hangup.set()
            elif not self.has_started:  # there is nothing to drain, and a credential program may be slow
                everything.cancel()
            else:
                self._stop.set()

    async def _live(self) -> None:
        policy = load_policy(self._path)
        async with open_cluster(policy.cluster) as cluster:
            hub = Hub(policy, cluster, self._dry_run)
            reloader = Reloader(hub)
            async with bound_server(hub) as server:
                self.has_started = True
                _announce(hub, server)
                async with running(hub), server.answering(), anyio.create_task_group() as tasks:
                    tasks.start_soon(watch_progress, hub)
                    tasks.start_soon(self._systemd.run, hub)
                    tasks.start_soon(server.refresh_credentials)
                    tasks.start_soon(self._reload_on_hangup, hub, reloader, server)
                    tasks.start_soon(collect_garbage, hub)
                    tasks.start_soon(_announce_readiness, hub)
                    await self._stop.wait()
                    log.info("stopping")
                    self._systemd.stopping()
                    tasks.cancel_scope.cancel()

    async def _reload_on_hangup(self, hub: Hub, reloader: Reloader, server: Server) -> None:
        while True:
            await self._hangup.wait()
            self._hangup = anyio.Event()
            self._systemd.reloading()
            await reloader.reload(server.prepare)
            self._systemd.reloaded(hub.read(RELOADS).error)


def _announce(hub: Hub, server: Server) -> None:
    cluster = "the embedded cluster" if hub.policy.cluster.is_embedded else "Kubernetes"
    log.info(
        "berthd %s on %s%s", __version__, cluster, ", as a dry run that writes nothing" if hub.gate.dry_run else ""
    )
    log_warnings(hub.policy)
    for port in server.ports:
        listener = port.listener
        closed = [right for right in listener.rights if right not in (listener.anonymous or ())]
        log.info("listening on %s%s", port.url, f"; a credential is needed to {', '.join(closed)}" if closed else "")
        if listener.anonymous and not (listener.is_loopback and hub.policy.cluster.is_embedded):
            log.warning("whoever can reach %s may %s", port.url, " and ".join(listener.anonymous))
        elif listener.rights and not listener.anonymous and not hub.policy.server.clients:
            log.warning(
                "%s answers 401 to all but health checks and the webhook, since on a real cluster loopback needs a"
                " credential too: add [[server.clients]], or write anonymous = %s. Volcano sends no credential, so it"
                ' needs anonymous = ["write"] on a listener of its own',
                port.url,
                json.dumps(listener.rights),
            )


async def _announce_readiness(hub: Hub) -> None:
    await hub.synced.wait()
    log.info("ready, with %d nodes", len(hub.snapshot.table))
