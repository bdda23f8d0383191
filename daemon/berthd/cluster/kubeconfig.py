"""Finds the server and the user in a kubeconfig, or in the service account of berthd's own pod.

kubernetes-asyncio has a loader for this. Importing it takes 300 ms of CPU and 40 MB, which is most of what berthd needs
on a small cluster, and it ignores impersonation. So it is loaded only for an `auth-provider`.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from berthd.model.formats.documents import load_yaml, read_text
from berthd.model.formats.errors import BadInput, quoted, suggestion
from berthd.model.formats.wire import without_nulls

SERVICE_ACCOUNT_DIRECTORY = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_QUOTED = re.compile(r"""(['"])(?:\\.|(?!\1).)*\1""")
_EXEC_EXTENSION = "client.authentication.k8s.io/exec"


class _Extension(Struct, frozen=True):
    name: str = ""
    extension: Any = None


class KubeconfigCluster(Struct, frozen=True, rename="kebab", omit_defaults=True):
    server: str
    certificate_authority: str = ""
    certificate_authority_data: bytes = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: tuple[_Extension, ...] = ()

    @property
    def exec_config(self) -> Any:
        """What this cluster's entry has for exec plugins."""
        return next((entry.extension for entry in self.extensions if entry.name == _EXEC_EXTENSION), None)


class Variable(Struct, frozen=True):
    name: str
    value: str


class Plugin(Struct, frozen=True, rename="camel"):
    """A program that prints credentials."""

    command: str
    api_version: str
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    provide_cluster_info: bool = False


class User(Struct, frozen=True, rename="kebab"):
    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    client_certificate: str = ""
    client_certificate_data: bytes = b""
    client_key: str = ""
    client_key_data: bytes = b""
    username: str = ""
    password: str = ""
    acts_as: str = field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = {}
    exec: Plugin | None = None
    auth_provider: dict[str, Any] | None = None


class Access(Struct, frozen=True):
    """One context of a kubeconfig."""

    server: KubeconfigCluster
    user: User
    directory: Path
    """The directory that relative paths start from."""


class _Context(Struct):
    cluster: str
    user: str = ""


class _Entry(Struct):
    """A named cluster, user or context. Only those in use are checked, so a fault in another does no harm."""

    name: str
    cluster: Any = None
    user: Any = {}
    context: Any = None


class _Kubeconfig(Struct, rename="kebab"):
    current_context: str = ""
    clusters: tuple[_Entry, ...] = ()
    users: tuple[_Entry, ...] = ()
    contexts: tuple[_Entry, ...] = ()


T = TypeVar("T")


def read_kubeconfig(path: Path, context_name: str) -> Access:
    try:
        config = msgspec.convert(_parse(path), _Kubeconfig)
    except msgspec.ValidationError as error:
        raise BadInput(f"not a kubeconfig: {error}") from None
    if not (context_name := context_name or config.current_context):
        raise BadInput("it has no current-context; name one with `context` in [cluster]")
    context = _pick(config.contexts, "context", context_name, _Context)
    user = _pick(config.users, "user", context.user, User) if context.user else User()
    return Access(_pick(config.clusters, "cluster", context.cluster, KubeconfigCluster), user, path.parent)


def service_account(environment: Mapping[str, str], directory: Path = SERVICE_ACCOUNT_DIRECTORY) -> Access:
    host, port = environment.get("KUBERNETES_SERVICE_HOST"), environment.get("KUBERNETES_SERVICE_PORT")
    if not host or not port:
        raise BadInput("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not set; is berthd running in a pod?")
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return Access(
        KubeconfigCluster(f"https://{address}", certificate_authority="ca.crt"), User(token_file="token"), directory
    )


def _parse(path: Path) -> Any:
    try:
        text = read_text(path)
    except BadInput as error:
        raise BadInput(f"cannot read it{str(error).removeprefix(str(path))}") from None
    try:
        return without_nulls(next(iter(load_yaml(text, "")), None))
    except BadInput as error:  # What it quotes of the file, beyond one character, may be a secret.
        cause = _QUOTED.sub(lambda text: text[0] if len(text[0]) <= len("'\\t'") else "(not shown)", str(error))
        raise BadInput(cause.removeprefix(": ")) from None


def _pick(entries: tuple[_Entry, ...], what: str, name: str, shape: type[T]) -> T:
    entry = next((entry for entry in entries if entry.name == name), None)
    if entry is None:
        raise BadInput(f"it has no {what} {quoted(name)}{suggestion(name, (entry.name for entry in entries))}")
    value = getattr(entry, what)
    if isinstance(value, dict):  # Base64 may be wrapped over several lines.
        value = {
            k: "".join(v.split()) if str(k).endswith("-data") and isinstance(v, str) else v for k, v in value.items()
        }
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise BadInput(f"{what} {quoted(name)}: {error}") from None
