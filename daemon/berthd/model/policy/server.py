"""Defines `[server]`: the listeners, and who may call them."""

import re
from ipaddress import ip_address
from typing import Annotated, Literal

from berthd.model.formats.errors import BadInput, quoted
from berthd.model.policy.base import FilePath, Section, doc

RightName = Literal["read", "push", "write"]

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|((?:[A-Za-z0-9-]{1,63}\.)*[A-Za-z0-9-]{1,63})|):([0-9]{1,5})")
_HIGHEST_PORT = 65535


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Listener(Section, frozen=True):
    """One address. Beyond loopback it needs TLS and authentication, or `insecure`."""

    listen: Annotated[str, doc("The address and port. `:8713` is every address.")] = "127.0.0.1:8713"
    rights: Annotated[
        tuple[RightName, ...], doc("What is served here. Health, the page's files and the webhook always are.")
    ] = ("read", "push", "write")
    anonymous: Annotated[
        tuple[RightName, ...] | None,
        doc("What a caller may do without a credential. Absent: nothing, or all on the embedded cluster's loopback."),
    ] = None
    cert_file: Annotated[FilePath | None, doc("The PEM certificate chain to serve TLS with.")] = None
    key_file: Annotated[FilePath | None, doc("Its unencrypted key, unless `cert_file` holds that too.")] = None
    client_ca_file: Annotated[FilePath | None, doc("The authorities whose client certificates are believed.")] = None
    hosts: Annotated[
        tuple[Annotated[str, doc("A name without a port.", pattern=r"^[A-Za-z0-9._-]+\Z")], ...],
        doc("Names by which anonymous callers may reach it without TLS, besides `localhost` and addresses."),
    ] = ()
    insecure: Annotated[bool, doc("Allow plain HTTP, or anonymous rights, beyond loopback.")] = False

    def __post_init__(self) -> None:
        if self.cert_file is None and (self.key_file or self.client_ca_file):
            raise BadInput("key_file and client_ca_file need a cert_file")
        if unserved := set(self.anonymous or ()) - set(self.rights):
            raise BadInput(f"anonymous names {', '.join(sorted(unserved))}, which is not among this listener's rights")
        if self.is_loopback or self.insecure:
            return
        if self.cert_file is None:
            raise BadInput(f"{self.listen} is beyond loopback: set cert_file and key_file, or insecure = true")
        if self.anonymous:
            raise BadInput(f"{self.listen} is beyond loopback: remove anonymous, or set insecure = true")

    @property
    def address(self) -> tuple[str, int]:
        match = _ADDRESS.fullmatch(self.listen)
        if not match or int(match[3]) > _HIGHEST_PORT:
            raise BadInput(f"listen: {quoted(self.listen)} is not an address such as 127.0.0.1:8713 or [::1]:8713")
        host = match[1] or match[2] or ""
        return "127.0.0.1" if host.lower() == "localhost" else host, int(match[3])

    @property
    def is_loopback(self) -> bool:
        return is_loopback(self.address[0])

    def with_defaults(self, on_embedded_cluster: bool) -> "Listener":
        """Return the listener with `anonymous` filled in. Loopback is open only if nothing real is behind it."""
        keys = {key: getattr(self, key) for key in Listener.__struct_fields__}
        if self.anonymous is None:
            keys["anonymous"] = self.rights if on_embedded_cluster and self.is_loopback else ()
        return Listener(**keys)


class Client(Section, frozen=True):
    """A caller, known by exactly one of `token_file`, `node_tokens_file`, `common_name` and `service_account`."""

    rights: Annotated[tuple[RightName, ...], doc("What it may do. No right implies another.", min_length=1)]
    token_file: Annotated[FilePath | None, doc("Bearer tokens, one a line.")] = None
    node_tokens_file: Annotated[
        FilePath | None, doc("Lines of `NODE TOKEN`. Each token reports for its node only.")
    ] = None
    common_name: Annotated[
        str,
        doc("A client certificate's name; a final `*` matches any ending. `system:node:NAME` reports for NAME only."),
    ] = ""
    service_account: Annotated[
        str,
        doc(
            "`namespace/name`. Its projected tokens for the audience `berthd` report for their pod's node only.",
            pattern=r"^([a-z0-9-]+/[a-z0-9.-]+)?\Z",
        ),
    ] = ""

    def __post_init__(self) -> None:
        if sum(map(bool, (self.token_file, self.node_tokens_file, self.common_name, self.service_account))) != 1:
            raise BadInput("set exactly one of token_file, node_tokens_file, common_name and service_account")
        if "*" in self.common_name[:-1]:
            raise BadInput(f"common_name: {quoted(self.common_name)} may have a * only at its end")


class ServerSection(Listener, frozen=True):
    """Where berthd listens, and who may call it. The section's own keys describe the first listener."""

    listeners: Annotated[tuple[Listener, ...], doc("More listeners.", max_length=8)] = ()
    clients: Annotated[tuple[Client, ...], doc("Callers with credentials, which hold on every listener.")] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        taken = [listener.address for listener in self.all_listeners if listener.address[1]]
        for listener in self.all_listeners:
            if taken.count(listener.address) > 1:
                raise BadInput(f"two listeners have the address {listener.listen}")
            if listener.rights and not (listener.with_defaults(on_embedded_cluster=True).anonymous or self.clients):
                raise BadInput(
                    f"nobody could use {listener.listen}: add [[server.clients]], name rights in anonymous,"
                    " or set rights = [] for health and the webhook alone"
                )
        if any(client.common_name for client in self.clients) and not any(
            listener.client_ca_file for listener in self.all_listeners
        ):
            raise BadInput("a client with a common_name needs a listener with a client_ca_file")

    @property
    def all_listeners(self) -> tuple[Listener, ...]:
        return (self, *self.listeners)
