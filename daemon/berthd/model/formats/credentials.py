"""Reads bearer tokens, and makes TLS contexts for berthd's clients and listeners."""

import re
import ssl
import tempfile
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from berthd.model.formats.documents import decode_text, read_text
from berthd.model.formats.errors import BadInput

Pem = str | Path | bytes | None
"""A file's path, the PEM itself as a kubeconfig embeds it, or nothing."""

_TOKEN = re.compile(r"[!-~]{1,16384}")


class ClientCredentials(Struct, frozen=True):
    """The files with which a program signs in to berthd. They are read for each call, since they are rotated."""

    token_file: str | None = None
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {read_token(self.token_file)}"} if self.token_file else {}

    def tls_context(self) -> ssl.SSLContext:
        return tls_context(self.ca_file, self.cert_file, self.key_file)


def read_token(path: str | Path) -> str:
    token = read_text(path).strip()
    if not _TOKEN.fullmatch(token):
        raise BadInput(f"{path}: not a token: it must be one word of printable ASCII")
    return token


def tls_context(
    authority: Pem, certificate: Pem = None, key: Pem = None, *, server: bool = False, verify: bool = True
) -> ssl.SSLContext:
    """Return a context for the files as they are now.

    It is the same object while their content is the same, so connection pools last until a certificate is rotated.
    With no `authority`, a client trusts the system's, and a server asks for no client certificate.
    """
    sources = (authority or None, certificate or None, key or None)
    return _context(sources, tuple(map(_text, sources)), server, verify)


def _text(source: Pem) -> str:
    if isinstance(source, bytes):
        return decode_text(source, _name(source))
    return read_text(source) if source else ""


def _name(*sources: Pem) -> str:
    return " and ".join({"embedded data" if isinstance(pem, bytes) else str(pem): None for pem in sources if pem})


@lru_cache(maxsize=16)
def _context(sources: tuple[Pem, Pem, Pem], texts: tuple[str, ...], server: bool, verify: bool) -> ssl.SSLContext:
    authority, certificate, key = sources
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    if server:
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.verify_mode = ssl.CERT_OPTIONAL if authority else ssl.CERT_NONE  # Other callers have tokens.
    elif not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # As in Go, an intermediate may be the trust anchor.
        if not authority:
            context.load_default_certs()
    try:
        if authority:
            context.load_verify_locations(cadata=texts[0].encode("ascii", errors="ignore").decode())
    except (ssl.SSLError, ValueError):
        raise BadInput(f"{_name(authority)}: not PEM certificates") from None
    try:
        if isinstance(certificate, bytes) or isinstance(key, bytes):
            with tempfile.NamedTemporaryFile(buffering=0) as file:  # Private to its owner; ssl reads only files.
                file.write("\n".join(texts[1:]).encode())
                context.load_cert_chain(file.name, password="")
        elif certificate:
            context.load_cert_chain(certificate, key, password="")  # With no password it would ask at the terminal.
    except OSError as error:
        raise BadInput(f"{_name(certificate, key)}: not a PEM certificate with its unencrypted key ({error})") from None
    return context
