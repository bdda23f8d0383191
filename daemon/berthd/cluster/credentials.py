"""Turns a kubeconfig's context into an address, TLS settings and headers, and keeps them fresh."""

import asyncio
import copy
import logging
import math
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import anyio
import msgspec
from aiohttp import encode_basic_auth
from msgspec import Struct
from msgspec.structs import replace
from yarl import URL

from berthd import __version__
from berthd.cluster.connection import HostAndPort, ServerRoute
from berthd.cluster.kubeconfig import Access, Plugin, User
from berthd.model.formats.credentials import Pem, read_token, tls_context
from berthd.model.formats.documents import read_text
from berthd.model.formats.errors import BadInput, printable, quoted
from berthd.model.formats.times import parse_time
from berthd.model.formats.wire import Wire, decode

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 60.0
_LEAST_PAUSE_SECONDS = 1.0
_SIGN_IN_SECONDS = 30.0
_SOCKS_PORT = 1080


class _Issued(Wire):
    """What a plugin or an auth-provider hands out."""

    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: str = ""


class _PluginOutput(Wire):
    status: _Issued


class Endpoint(Struct, frozen=True):
    """Where calls go, and what they carry. The proxy's URL and the headers hold secrets."""

    route: ServerRoute
    proxy: URL | None
    path_prefix: str
    headers: tuple[tuple[str, str], ...]
    header_lines: str
    """The same headers and `Host`, as they go on the wire."""


class Credentials:
    """Holds the current `endpoint`. Files are read again each minute, and after a 401."""

    endpoint: Endpoint

    def __init__(self, origin: str, find: Callable[[], Access]) -> None:
        self._origin = origin
        self._find = find
        self._issued = _Issued()
        self._issued_to: User | None = None
        self._issued_until = -math.inf
        self._provider: tuple[Any, Any] = (None, None)
        self._refusal_at = -math.inf
        self._loading = anyio.Lock()
        self._loop = asyncio.get_running_loop()

    async def load(self) -> None:
        """Read the files and sign in. After `BadInput` the endpoint is as it was."""
        try:
            access = self._find()
            self.endpoint = _endpoint(access, await self._issue(access))
        except BadInput as error:
            raise BadInput(f"{self._origin}: {error}") from None

    async def keep_fresh(self) -> None:
        while True:
            left_seconds = self._issued_until - time.time()
            await anyio.sleep(min(_REFRESH_SECONDS, left_seconds) if left_seconds > 0 else _REFRESH_SECONDS)
            async with self._loading:
                await self._reload()

    async def replace(self, refused: Endpoint) -> bool:
        """Sign in again after a 401, and return whether the endpoint changed. A burst of 401s causes one reload."""
        if asyncio.get_running_loop() is not self._loop:  # the Lease's thread asks
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.replace(refused), self._loop))
        async with self._loading:
            if self.endpoint == refused and time.monotonic() - self._refusal_at >= _LEAST_PAUSE_SECONDS:
                self._issued_to = None
                await self._reload()
                self._refusal_at = time.monotonic()
        return self.endpoint != refused

    async def _reload(self) -> None:
        try:
            await self.load()
        except BadInput as error:
            log.warning("keeping the previous credentials: %s", printable(str(error)))

    async def _issue(self, access: Access) -> _Issued:
        user = access.user
        try:
            with anyio.fail_after(_SIGN_IN_SECONDS):
                if user.auth_provider is not None:
                    return await self._run_provider(user.auth_provider)
                if user.exec is None:
                    return _Issued()
                if user != self._issued_to or time.time() >= self._issued_until:
                    issued = await _run_plugin(user.exec, access)
                    expiry = parse_time(issued.expiration_timestamp) if issued.expiration_timestamp else math.inf
                    self._issued, self._issued_to = issued, user
                    self._issued_until = expiry - min(_REFRESH_SECONDS, (expiry - time.time()) / 2)
                return self._issued
        except TimeoutError:
            raise BadInput(f"signing in took more than {_SIGN_IN_SECONDS:.0f}s") from None

    async def _run_provider(self, provider: dict[str, Any]) -> _Issued:
        if provider.get("name") not in ("oidc", "gcp"):
            raise BadInput(f"auth-provider {quoted(provider.get('name'))} is not supported; use an exec plugin")
        from kubernetes_asyncio.client import Configuration
        from kubernetes_asyncio.config.kube_config import KubeConfigLoader

        try:
            if self._provider[0] != provider:  # The loader is kept because it holds the newest refresh token.
                config = {
                    "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
                    "clusters": [{"name": "it", "cluster": {"server": "unused"}}],
                    "users": [{"name": "it", "user": {"auth-provider": copy.deepcopy(provider)}}],
                }
                self._provider = provider, KubeConfigLoader(config, active_context="it")
            await self._provider[1].load_and_set(Configuration())
            return _Issued(token=self._provider[1].token.removeprefix("Bearer "))
        except Exception as error:  # The library lets through whatever its own libraries raise.
            raise BadInput(f"auth-provider {provider['name']} failed: {error}") from None


async def _run_plugin(plugin: Plugin, access: Access) -> _Issued:
    spec: dict[str, Any] = {"interactive": False}
    if plugin.provide_cluster_info:
        server = access.server
        authority = server.certificate_authority_data
        if server.certificate_authority and not authority:
            authority = read_text(access.directory / server.certificate_authority).encode()
        described = replace(server, certificate_authority="", certificate_authority_data=authority, extensions=())
        spec["cluster"] = msgspec.to_builtins(described) | {"config": server.exec_config}
    info = msgspec.json.encode({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}).decode()
    environment = {**os.environ, **{item.name: item.value for item in plugin.env}, "KUBERNETES_EXEC_INFO": info}
    command = str(access.directory / plugin.command) if "/" in plugin.command else plugin.command
    name = f"exec plugin {quoted(plugin.command)}"
    try:
        done = await anyio.run_process([command, *plugin.args], stdin=subprocess.DEVNULL, env=environment, check=False)
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot run {name}: {error}") from None
    if done.returncode:
        complaint = printable(done.stderr.decode(errors="replace").strip()[-300:])
        raise BadInput(f"{name} exited with {done.returncode}: {complaint}")
    try:
        issued = decode(done.stdout, _PluginOutput).status
    except BadInput as error:
        raise BadInput(f"{name} printed no ExecCredential: {error}") from None
    if not issued.token and not issued.client_certificate_data:
        raise BadInput(f"{name} gave neither a token nor a certificate")
    return issued


def _endpoint(access: Access, issued: _Issued) -> Endpoint:
    server, user = access.server, access.user
    url = _url(server.server if "://" in server.server else f"https://{server.server}", "server", ("http", "https"))
    proxy = _url(server.proxy_url, "proxy-url", ("http", "https", "socks5")) if server.proxy_url else None
    tls = None
    if url.scheme == "https":
        tls = tls_context(
            _pem(access, server.certificate_authority_data, server.certificate_authority),
            _pem(
                access, issued.client_certificate_data.encode() or user.client_certificate_data, user.client_certificate
            ),
            _pem(access, issued.client_key_data.encode() or user.client_key_data, user.client_key),
            verify=not server.insecure_skip_tls_verify,
        )
    if proxy and proxy.port is None:
        proxy = proxy.with_port(_SOCKS_PORT)
    route = ServerRoute(HostAndPort(url.raw_host or "", url.port or 0), tls, server.tls_server_name)
    headers = _headers(access, issued.token)
    lines = "".join(f"{name}: {value}\r\n" for name, value in (("Host", route.address), *headers))
    return Endpoint(route, proxy, url.raw_path.rstrip("/"), headers, lines)


def _headers(access: Access, token: str) -> tuple[tuple[str, str], ...]:
    user = access.user
    token = token or (read_token(access.directory / user.token_file) if user.token_file else user.token.strip())
    headers = [("User-Agent", f"berthd/{__version__}"), ("Accept", "application/json")]
    if ":" in user.username:
        raise BadInput("a username cannot hold a colon")
    if token or user.username:
        headers.append(
            ("Authorization", f"Bearer {token}" if token else encode_basic_auth(user.username, user.password))
        )
    impersonation = [("User", user.acts_as), ("Uid", user.as_uid), *(("Group", group) for group in user.as_groups)]
    for key, values in user.as_user_extra.items():
        impersonation += [(f"Extra-{quote(key, safe='')}", value) for value in values]
    headers += [(f"Impersonate-{name}", value) for name, value in impersonation if value]
    for name, value in headers:
        if not value.isprintable():
            raise BadInput(f"the value for {name} holds a line break or another control character")
    return tuple(headers)


def _url(text: str, key: str, schemes: tuple[str, ...]) -> URL:
    with suppress(ValueError):
        url = URL(text)
        if (
            url.scheme in schemes
            and url.raw_host
            and url.raw_host.encode("idna")
            and " " not in text
            and text.isprintable()
        ):
            return url
    raise BadInput(f"{key} is not an {', '.join(schemes[:-1])} or {schemes[-1]} URL")


def _pem(access: Access, data: bytes, path: str) -> Pem:
    return data or (access.directory / path if path else None)
