"""Passing a standby's call on to the leader: kube-scheduler's may be on another control node than berthd's."""

import logging
from functools import lru_cache

import aiohttp

from berthd.model.formats.credentials import ClientCredentials
from berthd.model.formats.errors import BadInput
from berthd.model.policy.extender import ExtenderSection

log = logging.getLogger(__name__)

FORWARDED = "Berthd-Forwarded"
NOT_THE_LEADER = 421

_TIMEOUT = aiohttp.ClientTimeout(total=4, connect=0.5)


@lru_cache(maxsize=1)
def _in_order_of_hope(peers: tuple[str, ...]) -> list[str]:
    """Kept between calls, with the last leader first."""
    return list(peers)


async def ask_the_leader(section: ExtenderSection, path: str, body: bytes) -> bytes | None:
    """The reply of the first peer that leads, or None. Asking twice is safe: a pod that is being bound is refused."""
    peers = _in_order_of_hope(section.peers)
    credentials = ClientCredentials(section.peer_token_file, section.peer_ca_file)
    for peer in tuple(peers):
        try:
            headers = {FORWARDED: "1", "Content-Type": "application/json", **credentials.headers()}
            tls = credentials.tls_context()
            async with (
                aiohttp.ClientSession(timeout=_TIMEOUT, headers=headers) as http,
                http.post(peer.rstrip("/") + path, data=body, ssl=tls, allow_redirects=False) as reply,
            ):
                if reply.status == 200:
                    peers.sort(key=peer.__ne__)
                    return await reply.read()
                if reply.status != NOT_THE_LEADER:
                    log.warning("peer %s answered %s with %d", peer, path, reply.status)
        except (aiohttp.ClientError, OSError, BadInput) as error:
            log.warning("cannot ask peer %s: %s", peer, str(error) or type(error).__name__)
    return None
