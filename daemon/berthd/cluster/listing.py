"""Lists all objects of a kind, a page at a time."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from berthd.cluster.framing import read_list
from berthd.cluster.port import NO_REPLY, Cluster, Page, Reply, Request, Verb
from berthd.model.formats.errors import BadInput, printable
from berthd.model.kinds import Kind

log = logging.getLogger(__name__)

Deliver = Callable[[Page], Awaitable[None]]
Send = Callable[[Request], Awaitable[Reply]]

_PAGE_OBJECTS = 500
_ONE_SHOT_ATTEMPTS = 3


class Listing(Struct, frozen=True):
    """A listing that was delivered to its end."""

    api_version: str
    resource_version: str


async def list_kind(send: Send, kind: Kind[Any], deliver: Deliver) -> Listing | Reply:
    """Deliver a listing at the best version that the server offers, or return the reply that prevented it."""
    outcome: Listing | Reply = Reply(404)
    for version in kind.versions:
        outcome = await _list_version(send, kind, f"{kind.group}/{version}".removeprefix("/"), deliver)
        if isinstance(outcome, Listing) or outcome.status != 404:
            break
    return outcome


async def _list_version(send: Send, kind: Kind[Any], api_version: str, deliver: Deliver) -> Listing | Reply:
    token = ""
    while True:
        # With no resourceVersion the server answers with its newest state, which `catch_up` relies on.
        query = f"limit={_PAGE_OBJECTS}" + (f"&continue={quote(token, safe='')}" if token else "")
        reply = await send(Request(Verb.GET, api_version, kind.plural, query=query))
        if not reply.ok:
            return reply
        try:
            page = read_list(reply.body)
        except BadInput as error:
            return Reply(NO_REPLY, str(error).encode())
        del reply
        await deliver(Page(kind.id, page.deltas, starts_listing=not token, ends_listing=not page.continue_token))
        if not (token := page.continue_token):
            return Listing(api_version, page.version)


def means_absent(kind: Kind[Any], reply: Reply) -> bool:
    """Return whether the kind counts as not installed.

    A forbidden custom kind does. A forbidden built-in kind does not, since berthd cannot decide safely without it.
    """
    if kind.custom:
        return reply.status in (403, 404)
    return reply.status == 404 and kind.group != ""


def empty_listing(kind: Kind[Any]) -> Page:
    return Page(kind.id, starts_listing=True, ends_listing=True)


def problem_of(kind: Kind[Any], reply: Reply) -> str:
    advice = f"; allow list and watch on {kind.id} in berthd's ClusterRole" if reply.status == 403 else ""
    return printable(reply.message) + advice


async def list_once(cluster: Cluster, kinds: Sequence[Kind[Any]], deliver: Deliver) -> None:
    """Deliver one listing of each kind, as `Cluster.watch` would begin. Raises `BadInput` if one cannot be had."""
    for kind in kinds:
        for _ in range(_ONE_SHOT_ATTEMPTS):
            outcome = await list_kind(cluster.send, kind, deliver)
            if isinstance(outcome, Listing) or outcome.status != 410:
                break
        if isinstance(outcome, Reply):
            if not means_absent(kind, outcome):
                raise BadInput(f"cannot list {kind.id}: {problem_of(kind, outcome)}")
            if outcome.status == 403:
                log.warning("%s counts as not installed: %s", kind.id, problem_of(kind, outcome))
            await deliver(empty_listing(kind))
