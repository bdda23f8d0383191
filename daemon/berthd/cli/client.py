"""How commands talk to a running daemon. It uses `http.client`, which loads in a tenth of aiohttp's time."""

import http.client
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote, urlencode, urlsplit

import click
import msgspec

from berthd.cli.commands import FILE
from berthd.model.formats.documents import read_text
from berthd.model.formats.errors import BadInput, quoted

DEFAULT_SERVER = "http://127.0.0.1:8713"

_CONNECT_SECONDS = 5.0
_MAX_REPLY_BYTES = 512 << 20

Command = TypeVar("Command", bound=Callable[..., Any])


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
        self._options = options
        server = options.server or DEFAULT_SERVER
        self.url = (server if "://" in server else f"http://{server}").rstrip("/")
        self._reply_seconds = reply_seconds
        try:
            parts = urlsplit(self.url)
            self._host, self._port, self._prefix = parts.hostname or "", parts.port, parts.path
        except ValueError:
            self._host = ""
        if not self._host or parts.scheme not in ("http", "https"):
            raise BadInput(f"--server: {quoted(server)} is not a URL such as {DEFAULT_SERVER}")
        if parts.username is not None:
            raise BadInput("--server: the URL may not hold credentials; use --token-file")
        self._tls = self._tls_context() if parts.scheme == "https" else None

    def get(self, path: str, query: Mapping[str, object] | None = None) -> Any:
        """The reply's JSON. Parameters that are empty or None are left out."""
        given = {name: value for name, value in (query or {}).items() if value not in (None, "")}
        return self._call("GET", f"{path}?{urlencode(given, errors='replace')}" if given else path, None)

    def post(self, path: str, body: Any = None) -> Any:
        return self._call("POST", path, b"" if body is None else msgspec.json.encode(body))

    def _tls_context(self) -> ssl.SSLContext:
        authority, certificate = self._options.certificate_authority, self._options.client_certificate
        loading = authority
        try:
            context = ssl.create_default_context(cafile=authority)
            if certificate:
                loading = " with ".join(filter(None, (certificate, self._options.client_key)))
                context.load_cert_chain(certificate, self._options.client_key, password="")
        except (OSError, ValueError) as error:
            cause = "not a usable PEM certificate or key" if isinstance(error, ssl.SSLError) else _cause(error)
            raise BadInput(f"{loading}: {cause}") from None
        return context

    def _headers(self) -> dict[str, str]:
        headers = {"Accept": "application/json", "Content-Type": "application/json"}
        if path := self._options.token_file:  # read for each call, since tokens are rotated
            token = read_text(path).strip()
            if not token or not token.isascii() or not token.isprintable() or " " in token:
                raise BadInput(f"{path}: it must hold one token and nothing else")
            headers["Authorization"] = f"Bearer {token}"
        return headers

    def _call(self, method: str, target: str, body: bytes | None) -> Any:
        status, content = self._exchange(method, target, body, self._headers())
        try:
            answer = msgspec.json.decode(content)
        except (ValueError, RecursionError):
            answer = None
        if 200 <= status < 300 and isinstance(answer, dict):
            return answer
        message = answer.get("error") if isinstance(answer, dict) else None
        if status in (401, 403):
            hint = "give --token-file or --client-certificate" if status == 401 else "these credentials lack the right"
            raise DaemonError(f"{self.url} answered {status}: {message or 'refused'}; {hint}", status)
        if not message:
            raise DaemonError(
                f"{self.url} answered {status}, and not as berthd does; is that the daemon's address?", status
            )
        raise DaemonError(str(message) if status < 500 else f"{self.url}: {message}", status)

    def _exchange(self, method: str, target: str, body: bytes | None, headers: dict[str, str]) -> tuple[int, bytes]:
        try:
            if self._tls:
                connection: http.client.HTTPConnection = http.client.HTTPSConnection(
                    self._host, self._port, timeout=_CONNECT_SECONDS, context=self._tls
                )
            else:
                connection = http.client.HTTPConnection(self._host, self._port, timeout=_CONNECT_SECONDS)
            try:
                connection.connect()
                connection.sock.settimeout(self._reply_seconds)
                connection.request(method, self._prefix + target, body, headers)
                with connection.getresponse() as reply:
                    return reply.status, reply.read(_MAX_REPLY_BYTES)
            finally:
                connection.close()
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            raise Unreachable(f"cannot reach berthd at {self.url}: {_cause(error)}{self._advice(error)}") from None

    def _advice(self, error: Exception) -> str:
        if isinstance(error, ssl.SSLCertVerificationError):
            return "; name its CA with --certificate-authority"
        if isinstance(error, ConnectionRefusedError):
            return "" if self._options.server else "; start one (berthd demo --keep-running), or give --server"
        if isinstance(error, ConnectionResetError | http.client.HTTPException | ssl.SSLError):
            return "; does it use http, or want a client certificate?" if self._tls else "; does it use https?"
        return ""


def _cause(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return error.verify_message
    if isinstance(error, ssl.SSLError):
        return (error.reason or "TLS failed").lower().replace("_", " ")
    return str(getattr(error, "strerror", None) or error)[:200]
