"""Forwards a standby's extender calls to the leader, which may be on another node than kube-scheduler's leader."""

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
def _leader_first(peers: tuple[str, ...]) -> list[str]:
    """Return the peers as one list that is kept between calls, so that the last leader can be moved to its front."""
    return list(peers)


async def forward_to_leader(section: ExtenderSection, path: str, body: bytes) -> bytes | None:
    """Return the reply of the first peer that leads, or None. A repeated bind is safe, since it is refused."""
    peers = _leader_first(section.peers)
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
