"""Implements the cluster port on a real API server."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from msgspec.structs import replace

from berthd.cluster.client import ApiClient
from berthd.cluster.credentials import Credentials
from berthd.cluster.kubeconfig import read_kubeconfig, service_account
from berthd.cluster.listing import Deliver, Send
from berthd.cluster.port import Cluster, Reply, Request, WatchHealth
from berthd.cluster.watch import Reflector
from berthd.model.formats.errors import printable
from berthd.model.kinds import Kind
from berthd.model.policy.cluster import ClusterSection

_MAX_CALLS = 400
"""Above what the writer and the publisher make at once even when calls hang; usually it is about 64."""
_FIRST_PROBE_SECONDS = 1.0


@asynccontextmanager
async def connect(section: ClusterSection) -> AsyncIterator[Cluster]:
    """Open the cluster that the section names. Unusable credentials raise `BadInput`; the server need not be up yet."""
    if section.kubeconfig is None:
        credentials = Credentials("cluster.in_cluster", lambda: service_account(os.environ))
    else:
        path = Path(section.kubeconfig)
        credentials = Credentials(f"kubeconfig {printable(str(path))}", lambda: read_kubeconfig(path, section.context))
    await credentials.load()
    cluster = KubernetesCluster(credentials)
    # Not in a task group, which would wrap whatever the caller's block raises in an ExceptionGroup.
    refreshing = asyncio.create_task(credentials.keep_fresh())
    try:
        yield cluster
    finally:
        refreshing.cancel()
        with anyio.CancelScope(shield=True):
            await cluster.close()


class KubernetesCluster:
    def __init__(self, credentials: Credentials) -> None:
        self._calls = ApiClient(credentials, _MAX_CALLS)
        self._credentials = credentials
        self._reflectors: dict[tuple[str, str], Reflector] = {}
        self._watching = anyio.Event()

    async def watch(self, kinds: Sequence[Kind[Any]], deliver: Deliver) -> None:
        is_serving = False
        with anyio.move_on_after(_FIRST_PROBE_SECONDS):
            is_serving = await self._calls.is_serving()
        async with anyio.create_task_group() as tasks:
            for kind in kinds:
                reflector = Reflector(self._calls, kind, deliver, is_serving)
                self._reflectors[kind.api_version, kind.plural] = reflector
                tasks.start_soon(reflector.run, name=f"watch {kind.id}")
            self._watching.set()

    async def catch_up(self) -> None:
        """List every kind again, since a quiet watch cannot say how far it has got."""
        has_begun = self._watching.is_set()  # If not, the first listings will do.
        await self._watching.wait()
        for listed in [each.list_again() if has_begun else each.listed for each in self._reflectors.values()]:
            await listed.wait()

    async def send(self, request: Request, may_send: Callable[[], bool] | None = None) -> Reply:
        reflector = self._reflectors.get((request.api_version, request.plural))
        if reflector is not None and reflector.served_version not in ("", request.api_version):
            request = _at_version(request, reflector.served_version)
        return await self._calls.send(request, may_send)

    @asynccontextmanager
    async def separate_client(self) -> AsyncIterator[Send]:
        client = ApiClient(self._credentials, 1)
        try:
            yield client.send
        finally:
            with anyio.CancelScope(shield=True):
                await client.close()

    def health(self) -> dict[str, WatchHealth]:
        return {reflector.kind.id: reflector.health() for reflector in self._reflectors.values()}

    async def close(self) -> None:
        await self._calls.close()


def _at_version(request: Request, api_version: str) -> Request:
    old, new = (f'"apiVersion":"{version}"'.encode() for version in (request.api_version, api_version))
    return replace(request, api_version=api_version, body=request.body.replace(old, new))
