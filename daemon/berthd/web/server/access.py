"""Authenticates callers by bearer token or client certificate, checks their rights, and keeps other web pages out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from ipaddress import ip_address

from aiohttp import web

from berthd.model.formats.documents import read_text
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.policy.server import Client, Listener
from berthd.web.common import HttpError, Right
from berthd.web.server.token_reviews import TokenReviews

_TOKEN = re.compile(r"[!-~]{16,4096}")
_HOST = re.compile(r"(?:\[([^\]]*)\]|([^:]*))(?::[0-9]*)?")
_NODE_PREFIX = "system:node:"


@dataclass(frozen=True)
class Grant:
    rights: frozenset[str]
    only_node: str | None = None


def _digest(token: str) -> bytes:
    """Hash a token. Only digests are kept and compared, so that neither timing nor a traceback reveals one."""
    return sha256(token.encode(errors="replace")).digest()


def _tokens_in(path: str, with_nodes: bool) -> Iterator[tuple[int, str, str | None]]:
    lines = [
        (number, words)
        for number, line in enumerate(read_text(path).splitlines(), 1)
        if (words := line.split()) and words[0] != "#"
    ]
    if not lines:
        raise BadInput(f"{path}: it holds no token")
    for number, words in lines:
        if len(words) != 1 + with_nodes or not _TOKEN.fullmatch(words[-1]):
            wanted = "a node's name and a token" if with_nodes else "one token"
            raise BadInput(f"{path}: line {number}: expected {wanted} of 16 to 4,096 printable ASCII characters")
        yield number, words[-1], words[0] if with_nodes else None


class Clients:
    """Holds `[[server.clients]]`, with their token files as they were when it was made."""

    def __init__(self, clients: tuple[Client, ...], reviews: TokenReviews) -> None:
        self._reviews = reviews
        self._names = [client for client in clients if client.common_name]
        self._accounts: dict[str, frozenset[str]] = {}
        self._tokens: dict[bytes, Grant] = {}
        for client in clients:
            rights = frozenset[str](client.rights)
            if client.service_account:
                user = "system:serviceaccount:" + client.service_account.replace("/", ":")
                self._accounts[user] = self._accounts.get(user, frozenset()) | rights
            elif path := client.token_file or client.node_tokens_file:
                for number, token, node in _tokens_in(path, with_nodes=client.token_file is None):
                    grant = Grant(rights, node)
                    if self._tokens.setdefault(_digest(token), grant) != grant:
                        raise BadInput(f"{path}: line {number}: this token is also given to another node or client")

    async def authorize(self, request: web.Request, listener: Listener, right: Right) -> str | None:
        """Refuse a caller that lacks the right here. Returns the node that its credential is tied to, if any."""
        if right.value not in listener.rights:
            raise HttpError(403, f"this listener does not serve the right `{right.value}`")
        _refuse_other_origins(request)
        if right.value in (listener.anonymous or ()):
            if listener.cert_file is None:
                _refuse_other_hosts(request.headers.get("Host", ""), listener.hosts)
            return None
        known = False
        for grant in self._certificate_grants(request):
            if right.value in grant.rights:
                return grant.only_node
            known = True
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (found := await self._token_grant(token.strip(), request.remote or "")):
            if right.value in found.rights:
                return found.only_node
            known = True
        if known:
            raise HttpError(403, f"this credential lacks the right `{right.value}`")
        raise HttpError(401, f"this needs a bearer token or a client certificate with the right `{right.value}`")

    def _certificate_grants(self, request: web.Request) -> Iterator[Grant]:
        certificate = request.get_extra_info("peercert") if self._names else None
        names = [value for part in (certificate or {}).get("subject", ()) for key, value in part if key == "commonName"]
        if len(names) != 1:
            return
        name = names[0]
        node = name.removeprefix(_NODE_PREFIX) if name.startswith(_NODE_PREFIX) else None
        for client in self._names:
            pattern = client.common_name
            if name == pattern or (pattern.endswith("*") and name.startswith(pattern[:-1])):
                yield Grant(frozenset(client.rights), node)

    async def _token_grant(self, token: str, peer: str) -> Grant | None:
        digest = _digest(token)
        if (grant := self._tokens.get(digest)) or not self._accounts:
            return grant
        account = await self._reviews.account_of(token, digest, self._accounts, peer)
        if account is None or account.user not in self._accounts:
            return None
        return Grant(self._accounts[account.user], account.node)


def _refuse_other_origins(request: web.Request) -> None:
    """Refuse a cross-site request. Browsers always name a request's origin, and other clients name none."""
    headers = request.headers
    if site := headers.get("Sec-Fetch-Site"):
        follows_link = request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
        if site in ("same-origin", "none") or follows_link:
            return
    elif (origin := headers.get("Origin")) is None or origin.partition("://")[2] == headers.get("Host"):
        return
    raise HttpError(403, "a web page on another origin may not call berthd")


@lru_cache(maxsize=64)
def _refuse_other_hosts(host: str, known: tuple[str, ...]) -> None:
    """Refuse DNS rebinding: a page whose name resolves to berthd's address still sends that name as `Host`."""
    match = _HOST.fullmatch(host)
    name = (match[1] or match[2] or "").lower().removesuffix(".") if match else host
    if name in ("", "localhost") or name.endswith(".localhost") or name in map(str.lower, known):
        return
    try:
        ip_address(name)
    except ValueError:
        raise HttpError(403, f"{quoted(name)} is not among this listener's `hosts`") from None
