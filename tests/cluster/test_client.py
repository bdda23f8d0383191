"""The API client against servers and proxies on loopback, which do what HTTP allows and Kubernetes rarely does."""

import asyncio
import json
import select
import socket
import ssl
import threading
from contextlib import ExitStack, asynccontextmanager, suppress

import pytest

from berthd.cluster.kubernetes import connect
from berthd.cluster.port import NO_REPLY, NOT_SENT, Verb, request
from berthd.model.node import NODES
from berthd.model.policy.cluster import ClusterSection
from tests.support.certificates import Authority

READ, WRITE = request(Verb.GET, NODES, "n1"), request(Verb.CREATE, NODES, "", {"kind": "Node"})
CALLS = pytest.mark.parametrize(("call", "gate"), [(READ, None), (WRITE, lambda: True)], ids=["read", "gated write"])


def reply(status, *headers, body="{}"):
    return "\r\n".join([f"HTTP/1.1 {status} X", *headers, f"Content-Length: {len(body)}", "", body]).encode()


@asynccontextmanager
async def listening(handle, tls=None):
    writers = []

    async def serve(reader, writer):
        writers.append(writer)
        with suppress(asyncio.IncompleteReadError, OSError):
            await handle(reader, writer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        yield server.sockets[0].getsockname()[1]
        for writer in writers:
            writer.close()


@asynccontextmanager
async def api_server(*replies, tls=None):
    """Gives its port and the heads of the requests. It sends the replies in turn, and then repeats the last."""
    heads = []

    async def handle(reader, writer):
        while True:
            heads.append(head := (await reader.readuntil(b"\r\n\r\n")).decode())
            await reader.readexactly(len(WRITE.body) if head.startswith("POST") else 0)
            writer.write(answer := replies[min(len(heads), len(replies)) - 1])
            if b"Connection: close" in answer:
                return

    async with listening(handle, tls) as port:
        yield port, heads


def connected(folder, server, **cluster):
    config = {
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": server, **cluster}}],
        "users": [{"name": "it", "user": {"token": "the-token"}}],
    }
    (folder / "config").write_text(json.dumps(config))
    return connect(ClusterSection(kubeconfig=str(folder / "config")))


@CALLS
@pytest.mark.parametrize(
    ("replies", "status"),
    [
        pytest.param(
            [b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{}"], 200, id="a body that ends with the connection"
        ),
        pytest.param([b"HTTP/1.1 103 Early Hints\r\n\r\n" + reply(200)], 200, id="an interim reply"),
        pytest.param([reply(307, "Location: /moved")] * 2 + [reply(200)], 200, id="a redirect"),
        pytest.param([reply(200, "Connection: close")[:-1]], NO_REPLY, id="a body that is cut short"),
        pytest.param([b"<html>\r\n\r\n"], NO_REPLY, id="not HTTP"),
    ],
)
async def test_replies(tmp_path, call, gate, replies, status):
    async with api_server(*replies) as (port, heads), connected(tmp_path, f"http://127.0.0.1:{port}") as cluster:
        answer = await cluster.send(call, gate)
    assert answer.status == status and (status != 200 or answer.body == b"{}")
    assert "Bearer the-token" in heads[-1]


async def test_a_write_that_a_redirect_turns_into_a_read_has_not_succeeded(tmp_path):
    async with (
        api_server(reply(302, "Location: /sign-in"), reply(200)) as (port, _),
        connected(tmp_path, f"http://127.0.0.1:{port}") as cluster,
    ):
        assert (await cluster.send(WRITE)).status == 302


async def test_the_token_follows_no_redirect_to_another_server(tmp_path):
    async with (
        api_server(reply(200)) as (other_port, heads),
        api_server(reply(307, f"Location: http://127.0.0.1:{other_port}/")) as (port, _),
        connected(tmp_path, f"http://127.0.0.1:{port}") as cluster,
    ):
        assert (await cluster.send(READ)).ok and "the-token" not in heads[0]


@pytest.mark.parametrize(
    ("call", "gate", "refusal", "waits"),
    [
        pytest.param(READ, None, reply(429, "Retry-After: 3"), [3] * 10, id="a read waits ten times"),
        pytest.param(READ, None, reply(503, "Retry-After: 3"), [3] * 10, id="also for a server that is starting"),
        pytest.param(READ, None, reply(503), [], id="but only when it is asked to"),
        pytest.param(READ, None, reply(429, "Retry-After: 61"), [], id="and not for over a minute"),
        pytest.param(WRITE, None, reply(429, "Retry-After: 3"), [3] * 10, id="a command's write waits too"),
        pytest.param(WRITE, None, reply(503, "Retry-After: 3"), [], id="unless it may have taken effect"),
        pytest.param(WRITE, lambda: True, reply(429, "Retry-After: 3"), [], id="a gated write goes back to its caller"),
    ],
)
async def test_a_busy_server(tmp_path, monkeypatch, call, gate, refusal, waits):
    waited = []

    class Clock:
        async def sleep(seconds):
            waited.append(seconds)

    monkeypatch.setattr("berthd.cluster.client.anyio", Clock)
    async with api_server(refusal) as (port, heads), connected(tmp_path, f"http://127.0.0.1:{port}") as cluster:
        assert not (await cluster.send(call, gate)).ok
    assert (waited, len(heads)) == (waits, len(waits) + 1)


@CALLS
async def test_a_silent_address_does_not_block_the_next(tmp_path, monkeypatch, call, gate):
    async with api_server(reply(200)) as (port, _), connected(tmp_path, f"http://api.test:{port}") as cluster:
        with ExitStack() as stack:
            silent = stack.enter_context(socket.create_server(("127.0.0.2", port), backlog=0))
            for _ in range(4):  # With its backlog full, a listener drops new handshakes.
                filler = stack.enter_context(socket.socket())
                filler.setblocking(False)
                filler.connect_ex(silent.getsockname())

            async def resolve(name, *_, **__):
                hosts = ("127.0.0.2", "127.0.0.1") if name == "api.test" else (name,)
                return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (host, port)) for host in hosts]

            monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", resolve)
            assert (await cluster.send(call, gate)).status == 200


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
async def test_proxies(tmp_path, scheme):
    authority, tls, greetings = Authority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    tls.load_cert_chain(*authority.issue("server"))

    async def pump(reader, writer):
        while (piece := await reader.read(1 << 16)) and not writer.is_closing():
            writer.write(piece)
        writer.close()

    async def tunnel(reader, writer):
        if scheme == "socks5":
            for answer in (b"\x05\x02", b"\x01\x00", b"\x05\x00\x00\x01" + bytes(6)):
                greetings.append(await reader.read(1000))
                writer.write(answer)
        else:
            greetings.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n")
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    async with (
        api_server(reply(200), tls=tls) as (port, heads),
        listening(tunnel, tls if scheme == "https" else None) as proxy_port,
    ):
        keys = {"certificate-authority": "ca.crt", "proxy-url": f"{scheme}://a:SECRET@127.0.0.1:{proxy_port}"}
        async with connected(tmp_path, f"https://127.0.0.1:{port}", **keys) as cluster:
            calls = [(READ, None), (WRITE, lambda: True), (WRITE, lambda: False)]
            assert [(await cluster.send(*call)).status for call in calls] == [200, 200, NOT_SENT]
    assert len(heads) == 2 and "Proxy-Authorization" not in heads[0]
    assert (b"SECRET" if scheme == "socks5" else b"Basic YTpTRUNSRVQ=") in b"".join(greetings)


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_a_proxy_that_refuses_is_named_without_its_password(tmp_path, scheme):
    async def refuse(reader, writer):
        await reader.read(1000)
        writer.write(reply(407))

    async with listening(refuse) as port:
        proxy = {"proxy-url": f"{scheme}://a:SECRET@127.0.0.1:{port}"}
        async with connected(tmp_path, "https://127.0.0.1:1", **proxy) as cluster:
            answer = await cluster.send(WRITE, lambda: True)
    assert answer.status == NOT_SENT and f"through the proxy 127.0.0.1:{port}" in answer.message
    assert "SECRET" not in answer.message


async def test_a_connection_that_is_cancelled_as_its_handshake_ends_logs_no_error(tmp_path, caplog):
    authority, tls = Authority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*authority.issue("server"))
    ours, theirs = socket.socketpair()

    def shake_hands():
        with suppress(OSError):
            tls.wrap_socket(theirs, server_side=True).close()

    class CancelOnceAnswered(ssl.SSLContext):
        def wrap_bio(self, incoming, outgoing, **options):
            """Run the handshake up to the server's answer, as happens while a busy loop starts other connections."""
            secure = super().wrap_bio(incoming, outgoing, **options)
            with suppress(ssl.SSLWantReadError):
                secure.do_handshake()
            ours.sendall(outgoing.read())
            assert select.select([ours], [], [], 60)[0]
            connecting.cancel()
            return secure

    client = CancelOnceAnswered(ssl.PROTOCOL_TLS_CLIENT)
    client.load_verify_locations(authority.path)
    (server := threading.Thread(target=shake_hands)).start()
    loop = asyncio.get_running_loop()
    opening = loop.create_connection(asyncio.Protocol, sock=ours, ssl=client, server_hostname="127.0.0.1")
    connecting, test_runners_handler = asyncio.ensure_future(opening), loop.get_exception_handler()
    loop.set_exception_handler(None)
    await asyncio.wait([connecting])
    await asyncio.to_thread(server.join)
    loop.set_exception_handler(test_runners_handler)
    assert connecting.cancelled() and caplog.text == ""
