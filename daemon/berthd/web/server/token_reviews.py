"""Verifies service accounts' projected tokens with TokenReviews, and caches the results."""

import base64
import random
import time
from collections.abc import Container

import anyio
import msgspec
from cachetools import LRUCache
from msgspec import Struct, field

from berthd.cluster.port import Cluster, Request, Verb
from berthd.model.formats.errors import BadInput
from berthd.model.formats.wire import decode
from berthd.web.common import HttpError
from berthd.web.server.limits import RateLimiter

AUDIENCE = "berthd"
"""A token for the API server itself is refused, so berthd is never handed one that it could use."""

_NODE_KEY = "authentication.kubernetes.io/node-name"
_TRUST_SECONDS = 300.0
_MAX_REMEMBERED = 30_000
_MAX_AT_ONCE = 16
_REVIEW_SECONDS = 5.0
_RETRY_SECONDS = 10.0


class Account(Struct, frozen=True, gc=False):
    user: str
    node: str
    """Empty for a token that is bound to no node, which may then report for none."""
    review_at: float
    expires_at: float


class _Claims(Struct):
    """A token's unverified claims, which only spare the API server the tokens that could not pass."""

    sub: str
    aud: list[str] | str
    exp: float


class _User(Struct):
    username: str = ""
    extra: dict[str, list[str]] | None = None


class _Status(Struct):
    authenticated: bool = False
    audiences: list[str] | None = None
    user: _User = field(default_factory=_User)


class _Review(Struct):
    status: _Status


def _claims(token: str) -> _Claims | None:
    try:
        _, payload, _ = token.split(".")
        return decode(base64.urlsafe_b64decode(payload + "=="), _Claims) if token.isascii() else None
    except ValueError:
        return None


class TokenReviews:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._accounts = LRUCache[bytes, Account](_MAX_REMEMBERED)
        self._by_peer = RateLimiter(per_second=5, burst=100)
        self._turns = anyio.Semaphore(_MAX_AT_ONCE)
        self.problem = ""

    async def account_of(self, token: str, digest: bytes, users: Container[str], peer: str) -> Account | None:
        """Return the token's account. While the API server is silent, an accepted token is good until it expires."""
        now, known = time.time(), self._accounts.get(digest)
        if known and now < min(known.review_at, known.expires_at):
            return known
        claims = _claims(token)
        if not claims or claims.sub not in users or AUDIENCE not in claims.aud or claims.exp <= now:
            return None
        if not (known or self._by_peer.allow(peer)):
            raise HttpError(429, "too many new tokens from this address", retry_after_seconds=1)
        if known:
            self._accounts[digest] = msgspec.structs.replace(known, review_at=now + _RETRY_SECONDS)
        status = await self._review(token)
        if status is None:
            if known:
                return known
            raise HttpError(503, "the API server has not reviewed this token yet", retry_after_seconds=2)
        self._accounts.pop(digest, None)
        if not status.authenticated or AUDIENCE not in (status.audiences or ()):
            return None
        nodes = (status.user.extra or {}).get(_NODE_KEY) or [""]
        review_at = now + _TRUST_SECONDS * random.uniform(0.5, 1)  # agents that started together drift apart
        account = self._accounts[digest] = Account(status.user.username, nodes[0], review_at, claims.exp)
        return account

    async def _review(self, token: str) -> _Status | None:
        version = "authentication.k8s.io/v1"
        review = {"apiVersion": version, "kind": "TokenReview", "spec": {"token": token, "audiences": [AUDIENCE]}}
        # Nothing is stored, and standbys and dry runs need it too, so it does not pass the gate.
        call = Request(Verb.CREATE, version, "tokenreviews", body=msgspec.json.encode(review))
        with anyio.move_on_after(_REVIEW_SECONDS):
            async with self._turns:
                reply = await self._cluster.send(call)
            try:
                if not reply.ok:
                    raise BadInput(reply.message)
                self.problem = ""
                return decode(reply.body, _Review).status
            except BadInput as error:
                self.problem = f"cannot review service accounts' tokens: {str(error).replace(token, '(token)')}"
        return None
