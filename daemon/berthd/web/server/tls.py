"""A listener's certificate, and the authorities that it believes."""

import ssl
from dataclasses import dataclass, field
from hashlib import sha256

from berthd.model.formats.documents import read_text
from berthd.model.formats.errors import BadInput
from berthd.model.policy.server import Listener


@dataclass(frozen=True)
class Tls:
    own_digest: bytes
    authorities: str
    context: ssl.SSLContext = field(compare=False)


def load_tls(listener: Listener, current: Tls | None) -> Tls | None:
    """From the files as they are now. None for a plain listener."""
    if listener.cert_file is None:
        return None
    own_files = [path for path in (listener.cert_file, listener.key_file) if path]
    own_digest = sha256("".join(map(read_text, own_files)).encode()).digest()
    authorities = read_text(listener.client_ca_file) if listener.client_ca_file else ""
    if current and (current.own_digest, current.authorities) == (own_digest, authorities):
        return current
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    try:
        context.load_cert_chain(listener.cert_file, listener.key_file, password="")  # never ask at a terminal
    except OSError as error:
        raise BadInput(f"{' and '.join(own_files)}: not a PEM certificate with its unencrypted key ({error})") from None
    if listener.client_ca_file:
        try:
            context.load_verify_locations(listener.client_ca_file)
        except OSError as error:
            raise BadInput(f"{listener.client_ca_file}: not PEM certificates ({error})") from None
        context.verify_mode = ssl.CERT_OPTIONAL  # others have tokens, or call what needs no right
    return Tls(own_digest, authorities, context)
