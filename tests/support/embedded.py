"""The whole daemon in the test's process, on the embedded cluster, with real HTTP on loopback."""

from contextlib import asynccontextmanager

import aiohttp
import anyio
import msgspec

from berthd.actors.daemon import running
from berthd.actors.hub import Hub
from berthd.actors.messages import POLICY
from berthd.cluster.embedded.api import EmbeddedCluster
from berthd.model.policy.load import parse_policy
from berthd.web.server.app import serving


async def until(condition, seconds=30):
    """The condition's first true value."""
    with anyio.fail_after(seconds):
        while not (value := condition()):
            await anyio.sleep(0.01)
    return value


class Daemon:
    def __init__(self, hub, url, http):
        self.hub, self.url, self.http = hub, url, http
        self.set_policy = hub.own(POLICY)

    async def put(self, *objects):
        async with self.http.post("/v1/objects", json=list(objects)) as reply:
            assert reply.status == 200, await reply.text()

    async def get(self, path):
        async with self.http.get(path) as reply:
            assert reply.status == 200, await reply.text()
            return await reply.json()

    def delete(self, kind_id, key):
        self.hub.cluster.objects.delete(kind_id, key)

    def objects(self, kind_id):
        """What the cluster holds of a kind such as `pods` or `events.events.k8s.io`, by key."""
        return {key: msgspec.json.decode(raw) for key, raw in self.hub.cluster.objects.raw[kind_id].items()}

    def bound(self):
        """From each bound pod's key to its node."""
        return {key: pod["spec"]["nodeName"] for key, pod in self.objects("pods").items() if "nodeName" in pod["spec"]}


@asynccontextmanager
async def embedded_daemon(policy="", path="", **hub_options):
    """`policy` is TOML text, and `path` where it would be saved, for the files that it names."""
    listen = "" if "[server]" in policy else '[server]\nlisten = "127.0.0.1:0"\n'
    hub = Hub(parse_policy(f"{policy}\n{listen}", str(path)), EmbeddedCluster(), **hub_options)
    async with running(hub), serving(hub) as url, aiohttp.ClientSession(url) as http:
        await until(lambda: hub.leading)
        yield Daemon(hub, url, http)
