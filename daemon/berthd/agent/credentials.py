"""How the agent proves who it is. The files are looked at for every push, since tokens and certificates rotate."""

import re
import ssl

from berthd.agent.files import read, read_bytes
from berthd.model.formats.errors import BadInput

_TOKEN = re.compile(r"[!-~]{1,16384}")


class AgentCredentials:
    def __init__(
        self,
        token_file: str | None = None,
        ca_file: str | None = None,
        cert_file: str | None = None,
        key_file: str | None = None,
    ) -> None:
        self._token_file = token_file
        self._ca_file = ca_file
        self._cert_file = cert_file
        self._key_file = key_file
        self._tls: tuple[list[bytes], ssl.SSLContext] | None = None

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {read(self._token_file, _parse_token)}"} if self._token_file else {}

    def tls_context(self) -> ssl.SSLContext:
        contents = [read_bytes(path) for path in (self._ca_file, self._cert_file, self._key_file) if path]
        if self._tls is None or self._tls[0] != contents:
            self._tls = contents, self._load_tls()
        return self._tls[1]

    def _load_tls(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self._ca_file)
        except OSError as error:
            raise BadInput(f"{self._ca_file}: not PEM certificates ({error})") from None
        if self._cert_file:
            try:
                context.load_cert_chain(self._cert_file, self._key_file, password="")  # never ask at a terminal
            except OSError as error:
                files = " and ".join(filter(None, (self._cert_file, self._key_file)))
                raise BadInput(f"{files}: not a PEM certificate with its unencrypted key ({error})") from None
        return context


def _parse_token(content: bytes) -> str:
    token = content.decode("utf-8-sig", errors="replace").strip()
    if not _TOKEN.fullmatch(token):
        raise BadInput("not a token: it must be one word of printable ASCII")
    return token
