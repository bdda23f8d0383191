"""The HTTP client with which commands ask a running daemon."""

import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import click
import urllib3

from berthd.cli.commands import FILE
from berthd.model.formats.credentials import ClientCredentials
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.wire import Wire, decode

DEFAULT_SERVER = "http://127.0.0.1:8713"

_CONNECT_SECONDS = 5.0
_MAX_REPLY_BYTES = 512 << 20

Reply = TypeVar("Reply")
Command = TypeVar("Command", bound=Callable[..., Any])


class _ErrorJson(Wire):
    error: str


class DaemonError(BadInput):
    """The daemon answered, with an error."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Unreachable(BadInput):
    """No answer came."""


@dataclass(frozen=True, kw_only=True)
class ClientOptions:
    """The values of `client_options`."""

    server: str | None = None
    token_file: str | None = None
    certificate_authority: str | None = None
    client_certificate: str | None = None
    client_key: str | None = None


def client_options(command: Command) -> Command:
    """Add the options that say how to reach a daemon. Each can also be set by a variable, such as BERTHD_SERVER."""
    for *flags, metavar, purpose in (
        ("--client-key", "FILE", "The client certificate's key, unless it is in the same file."),
        ("--client-certificate", "FILE", "A certificate to sign in with."),
        ("--certificate-authority", "FILE", "The CA of the daemon's certificate."),
        ("--token-file", "FILE", "A file with a bearer token."),
        ("-s", "--server", "URL", f"The daemon to ask; by default {DEFAULT_SERVER}."),
    ):
        variable = "BERTHD_" + flags[-1].removeprefix("--").replace("-", "_").upper()
        kind = FILE if metavar == "FILE" else str
        click.option(*flags, type=kind, metavar=metavar, envvar=variable, show_envvar=True, help=purpose)(command)
    return command


def path_of(*parts: str) -> str:
    return "/v1/" + "/".join(quote(part, safe="", errors="replace") for part in parts)


class DaemonClient:
    def __init__(self, options: ClientOptions, reply_seconds: float = 300.0) -> None:
        server = options.server or DEFAULT_SERVER
        self.url = (server if "://" in server else f"http://{server}").rstrip("/")
        try:
            url = urllib3.util.parse_url(self.url)
        except ValueError:
            url = urllib3.util.Url()
        if not url.host or url.scheme not in ("http", "https"):
            raise BadInput(f"--server: {quoted(server)} is not a URL such as {DEFAULT_SERVER}")
        if url.auth is not None:
            raise BadInput("--server: the URL may not hold credentials; use --token-file")
        self._is_default, self._uses_tls = not options.server, url.scheme == "https"
        self._credentials = ClientCredentials(
            options.token_file, options.certificate_authority, options.client_certificate, options.client_key
        )
        self._pool = urllib3.PoolManager(
            timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=reply_seconds),
            retries=False,  # which also keeps the token from following a redirect
            ssl_context=self._credentials.tls_context() if self._uses_tls else None,
        )

    def get(self, path: str, shape: type[Reply], query: Mapping[str, object] | None = None) -> Reply:
        """Return the daemon's reply. Parameters that are empty or None are left out."""
        given = {name: value for name, value in (query or {}).items() if value not in (None, "")}
        return self._call("GET", f"{path}?{urlencode(given, errors='replace')}" if given else path, shape)

    def post(self, path: str, shape: type[Reply]) -> Reply:
        return self._call("POST", path, shape)

    def _call(self, method: str, target: str, shape: type[Reply]) -> Reply:
        headers = {"Accept": "application/json", "Content-Type": "application/json", **self._credentials.headers()}
        try:
            reply = self._pool.request(method, self.url + target, headers=headers, preload_content=False)
            status, content = reply.status, reply.read(_MAX_REPLY_BYTES)
        except urllib3.exceptions.HTTPError as error:
            cause = error.__cause__ or error.__context__ or error
            raise Unreachable(f"cannot reach berthd at {self.url}: {self._describe(cause)}") from None
        try:
            if 200 <= status < 300:
                return decode(content, shape)
            message = decode(content, _ErrorJson).error
        except BadInput as error:
            problem = f"not as this version of berthd does ({error})"
            raise DaemonError(f"{self.url} answered {status}, and {problem}; is that its address?", status) from None
        if status in (401, 403):
            hint = "give --token-file or --client-certificate" if status == 401 else "these credentials lack the right"
            raise DaemonError(f"{self.url} answered {status}: {message}; {hint}", status)
        raise DaemonError(message if status < 500 else f"{self.url}: {message}", status)

    def _describe(self, error: BaseException) -> str:
        """Say why no reply came, and what usually mends that."""
        if isinstance(error, ssl.SSLCertVerificationError):
            return f"{error.verify_message}; name its CA with --certificate-authority"
        cause = str(getattr(error, "strerror", None) or error)[:200]
        if isinstance(error, ConnectionRefusedError) and self._is_default:
            return f"{cause}; start one (berthd demo --keep-running), or give --server"
        if isinstance(error, ConnectionResetError | HTTPException | ssl.SSLError):
            return f"{cause}; does it use {'http, or want a client certificate' if self._uses_tls else 'https'}?"
        return cause
