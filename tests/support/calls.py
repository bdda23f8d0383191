"""Single HTTP calls to a test's own daemon, as a client makes them or byte by byte."""

import asyncio
import json
from contextlib import asynccontextmanager, closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from yarl import URL

from berthd.actors.hub import Hub
from berthd.cluster.embedded.api import EmbeddedCluster
from berthd.model.policy.load import parse_policy
from berthd.web.server.app import make_routes


def all_routes():
    hub = Hub(parse_policy(""), EmbeddedCluster())
    return make_routes(hub)


def call(port, method, path, body=None, token=None, tls=None):
    """The status, or 0 without a reply, and the text."""
    options = {"host": "127.0.0.1", "port": port, "timeout": 60}
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        with closing(HTTPSConnection(**options, context=tls) if tls else HTTPConnection(**options)) as connection:
            connection.request(method, path, body if isinstance(body, bytes | None) else json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()
    except (OSError, HTTPException) as error:
        return 0, repr(error)


@asynccontextmanager
async def connected(daemon, first_bytes=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(daemon.url).port)
    try:
        writer.write(first_bytes)
        yield reader, writer
    finally:
        writer.transport.abort()


async def status_from(reader):
    """Of the next reply; 0 if the connection ends first."""
    try:
        async with asyncio.timeout(60):
            line = await reader.readline()
    except ConnectionError:
        return 0
    return int(line.split()[1]) if line else 0


def head(method, path, *headers):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "Host: 127.0.0.1", *headers, "", ""]).encode()
