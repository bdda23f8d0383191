"""The port through which berthd sees and changes a cluster."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from enum import Enum
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from berthd.model.kinds import Kind, Resource


class Delta(Struct, frozen=True, array_like=True, gc=False):
    raw: bytes
    """The object's JSON. Items of a list carry no `kind`."""
    deleted: bool = False


class Page(Struct, frozen=True, tag=True, array_like=True):
    """Changes to objects of one kind, in order.

    A listing is the pages from one that `starts_listing` to one that `ends_listing`. It replaces all that was known of
    the kind. A listing that is cut short is simply started again. A kind that the server lacks gives an empty listing.
    """

    kind: str
    """A `Resource.id`."""
    deltas: tuple[Delta, ...] = ()
    starts_listing: bool = False
    ends_listing: bool = False


class Verb(Enum):
    GET = "get"
    CREATE = "create"
    UPDATE = "update"
    MERGE_PATCH = "merge-patch"
    STRATEGIC_PATCH = "strategic-patch"
    DELETE = "delete"


class Request(Struct, frozen=True, tag=True, gc=False):
    """One call to the API. Without a name, GET lists a collection and CREATE adds to it."""

    verb: Verb
    api_version: str
    plural: str
    namespace: str = ""
    name: str = ""
    subresource: str = ""
    body: bytes = b""
    query: str = ""


def request(verb: Verb, resource: Resource, key: str, body: Any = None, subresource: str = "") -> Request:
    """Build a call on `namespace/name`, a cluster-scoped `name`, or the collection `namespace/` or ``."""
    namespace, _, name = key.rpartition("/")
    encoded = b"" if body is None else msgspec.json.encode(body)
    return Request(verb, resource.api_version, resource.plural, namespace, name, subresource, encoded)


NO_REPLY = 0
"""The status of a call that may or may not have taken effect."""
NOT_SENT = -1
"""The status of a call that certainly never left: no connection, no Lease, or a dry run."""


class Reply(Struct, frozen=True, gc=False):
    status: int
    body: bytes = b""
    """With `NO_REPLY` and `NOT_SENT`, the cause as text."""
    retry_after_seconds: float = 0.0

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def refused_by_budget(self) -> bool:
        return self.status == 429 and b'"DisruptionBudget"' in self.body

    @property
    def message(self) -> str:
        """Why the call failed, in the server's words where it has any."""
        try:
            text = str(msgspec.json.decode(self.body)["message"])
        except (ValueError, msgspec.DecodeError, KeyError, TypeError):
            text = self.body.decode(errors="replace").strip()
        return f"{self.status}: {text[:500]}" if self.status > 0 else text[:500]


class WatchHealth(Struct, frozen=True):
    """How one kind's watch is doing."""

    served_version: str = ""
    """The `apiVersion` in use; empty while the server lacks the kind."""
    heard_at: float = 0.0
    """When the server last answered, in seconds since the epoch."""
    problem: str = ""


class Cluster(Protocol):
    async def watch(self, kinds: Sequence[Kind[Any]], deliver: Callable[[Page], Awaitable[None]]) -> None:
        """Deliver a listing of each kind and then its changes, through every fault, until cancelled."""

    async def catch_up(self) -> None:
        """Return once every change made before this call has been delivered."""

    async def send(self, request: Request, may_send: Callable[[], bool] | None = None) -> Reply:
        """Make one call, which never raises.

        A gated write gives `may_send`, which is asked just before each attempt leaves. It is not kept waiting for a
        busy server, as other calls are.
        """

    def separate_client(self) -> AbstractAsyncContextManager[Callable[[Request], Awaitable[Reply]]]:
        """Open a way to `send` that shares no connection with the others, and may be used on another thread's loop."""

    def health(self) -> dict[str, WatchHealth]:
        """Return the state of each watch, by `Resource.id`."""
