"""`berthd serve`."""

import argparse
import logging
import signal

import anyio

from berthd.actors.daemon import open_cluster, running
from berthd.actors.hub import Hub
from berthd.model.policy.load import load_policy
from berthd.model.policy.root import Policy
from berthd.web.server import serving

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="the policy file")
    parser.add_argument("--dry-run", action="store_true", help="decide and explain everything, and write nothing")


def run(args: argparse.Namespace) -> int:
    logging.basicConfig(level=logging.INFO)
    anyio.run(_serve, load_policy(args.config), args.dry_run, backend_options={"use_uvloop": True})
    return 0


async def _serve(policy: Policy, dry_run: bool) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with open_cluster(policy.cluster) as cluster:
            hub = Hub(policy, cluster, dry_run)
            async with running(hub), serving(hub) as url:
                log.info("listening on %s", url)
                await anext(signals)
