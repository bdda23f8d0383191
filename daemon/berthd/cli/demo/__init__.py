"""`berthd demo` runs the real daemon on the embedded, simulated cluster."""

import signal
import socket
from pathlib import Path

import aiohttp
import anyio
import click

from berthd.actors.daemon import running
from berthd.actors.hub import Hub
from berthd.cli.demo.story import Story
from berthd.cluster.embedded.api import EmbeddedCluster
from berthd.model.policy.load import parse_policy
from berthd.web.server.app import serving

_POLICY = Path(__file__).with_name("policy.toml")
_USUAL_PORT = 8713
_REPORT_SECONDS = 30


@click.command()
@click.option("--keep-running", is_flag=True, help="Stay up afterwards, until Ctrl-C.")
def demo(keep_running: bool) -> None:
    """Run the daemon on a simulated cluster through a short story.

    \b
    Examples:
      # Stay up afterwards, for the status page and the other commands
      berthd demo --keep-running
    """
    anyio.run(_demo, keep_running, backend_options={"use_uvloop": True})


def _usual_port_if_free() -> int:
    try:
        with socket.create_server(("127.0.0.1", _USUAL_PORT)):
            return _USUAL_PORT
    except OSError:
        return 0


async def _demo(keep_running: bool) -> None:
    listen = f'[server]\nlisten = "127.0.0.1:{_usual_port_if_free() if keep_running else 0}"'
    hub = Hub(parse_policy(_POLICY.read_text() + listen, str(_POLICY)), EmbeddedCluster())
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with (
            running(hub),
            serving(hub) as url,
            aiohttp.ClientSession(url) as http,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(_play, Story(hub, http), url, keep_running, tasks.cancel_scope)
            await anext(signals)
            tasks.cancel_scope.cancel()


async def _play(story: Story, url: str, keep_running: bool, scope: anyio.CancelScope) -> None:
    print("This is the real daemon on a simulated cluster: its nodes, pods and usage are made up.")
    await story.tell()
    if not keep_running:
        print("\nTo look around afterwards: berthd demo --keep-running")
        scope.cancel()
        return
    server = "" if url.endswith(f":{_USUAL_PORT}") else f" --server {url}"
    print(f"\nStill running, until Ctrl-C. Open {url}/ or try:")
    for words in ("explain pod telco/upf-2", "explain node shared-1", "get preemptions", "status"):
        print(f"   berthd {words}{server}", flush=True)
    while True:
        await anyio.sleep(_REPORT_SECONDS)
        await story.report_usage()
