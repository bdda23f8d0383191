"""Lists Kubernetes Events on demand. They are too many to watch, and only explanations need them."""

from collections.abc import Mapping
from urllib.parse import urlencode

from berthd.cluster.framing import read_list
from berthd.cluster.listing import Send
from berthd.cluster.port import Request, Verb
from berthd.model.formats.errors import BadInput

_PAGE_EVENTS = 500


async def list_events(send: Send, namespace: str, fields: Mapping[str, str]) -> list[bytes]:
    """Return the JSON of the Events with these field values, in one namespace or, if that is empty, in all."""
    selector = ",".join(f"{name}={_escaped(value)}" for name, value in fields.items())
    events: list[bytes] = []
    token = ""
    while True:
        query = urlencode({"fieldSelector": selector, "limit": _PAGE_EVENTS, "continue": token}, errors="replace")
        reply = await send(Request(Verb.GET, "events.k8s.io/v1", "events", namespace, query=query))
        if not reply.ok:
            raise BadInput(f"cannot list events: {reply.message}")
        page = read_list(reply.body)
        events += [delta.raw for delta in page.deltas]
        if not (token := page.continue_token):
            return events


def about(kind: str, key: str) -> tuple[str, dict[str, str]]:
    """Return the arguments of `list_events` that select one object's Events."""
    namespace, _, name = key.rpartition("/")
    return namespace or "default", {"regarding.kind": kind, "regarding.name": name}


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace(",", "\\,").replace("=", "\\=")
