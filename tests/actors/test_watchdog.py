"""systemd's watchdog and `/healthz` follow the actors' progress, not the event loop's."""

import socket
import uuid
from contextlib import suppress

import anyio

from berthd.actors.health import watch_progress
from berthd.actors.mailbox import Address
from berthd.actors.messages import STUCK, Barrier
from berthd.service.systemd import Systemd
from tests.support.embedded import embedded_daemon, until


def received(manager):
    messages = []
    with suppress(BlockingIOError):
        while True:
            messages.append(manager.recv(4096, socket.MSG_DONTWAIT).decode())
    return messages


async def test_the_watchdog_is_fed_only_while_no_actor_is_stuck(monkeypatch):
    monkeypatch.setattr("berthd.actors.health._PLANNER_SECONDS", 0.4)
    name, released = str(uuid.uuid4()), anyio.Event()
    environment = {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "200000"}

    async def hanging(hub):
        async for _ in hub.inbox(Address("hanging", Barrier)).batches():
            await released.wait()

    async def health():
        async with daemon.http.get("/healthz") as reply:
            return reply.status, await reply.text()

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{name}")
        async with embedded_daemon() as daemon, anyio.create_task_group() as tasks:
            for actor in (watch_progress, Systemd(environment).run, hanging):
                tasks.start_soon(actor, daemon.hub)
            assert environment == {}, "a credential program must not inherit the socket"
            await until(lambda: "WATCHDOG=1" in received(manager))

            daemon.hub.inbox(Address("hanging", Barrier)).wake()
            await until(lambda: any("the hanging actor is stuck" in each for each in received(manager)))
            await anyio.sleep(0.4)
            assert "WATCHDOG=1" not in received(manager)
            status, text = await health()
            assert status == 503 and text.strip() in (await daemon.get("/v1/status"))["problems"]

            released.set()
            await until(lambda: "WATCHDOG=1" in received(manager))
            assert await health() == (200, "ok\n") and daemon.hub.read(STUCK) == ()
            tasks.cancel_scope.cancel()


def test_a_socket_that_is_gone_is_logged_once(tmp_path, caplog):
    systemd = Systemd({"NOTIFY_SOCKET": str(tmp_path / "gone")})
    systemd.stopping()
    systemd.stopping()
    assert caplog.text.count("cannot notify systemd") == 1
