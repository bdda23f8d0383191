"""Finding the server and the user in a kubeconfig, or in the service account of berthd's own pod."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import Struct, field

from berthd.model.formats.errors import BadInput, quoted, suggestion
from berthd.model.formats.wire import without_nulls

SERVICE_ACCOUNT_DIRECTORY = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_LARGEST_FILE_BYTES = 16 << 20
_DEEPEST_LEVEL = 50
_MOST_ALIASES = 16


class KubeconfigCluster(Struct, frozen=True, rename="kebab", omit_defaults=True):
    server: str
    certificate_authority: str = ""
    certificate_authority_data: bytes = b""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""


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
    as_groups: tuple[str, ...] = ()
    exec: Plugin | None = None
    auth_provider: dict[str, Any] | None = None


class Access(Struct, frozen=True):
    """One context of a kubeconfig."""

    server: KubeconfigCluster
    user: User
    directory: Path
    """What relative paths start from."""


class _Context(Struct):
    cluster: str
    user: str = ""


class _Entry(Struct):
    """Only the entries in use are checked further: a fault in another context harms nobody."""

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


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot read {quoted(str(path))}: {getattr(error, 'strerror', None) or error}") from None
    if len(content) > _LARGEST_FILE_BYTES:
        raise BadInput(f"{quoted(str(path))} is larger than {_LARGEST_FILE_BYTES >> 20} MiB")
    return content


def read_kubeconfig(path: Path, context_name: str) -> Access:
    try:
        config = msgspec.convert(_parse(read_file(path)), _Kubeconfig)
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


def _parse(content: bytes) -> Any:
    """YAML's own messages quote the offending line, which may hold a secret, so only its number is passed on."""
    try:
        _check_size(content)
        return without_nulls(yaml.safe_load(content))
    except BadInput:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"line {line} is not valid YAML") from None
    except (yaml.YAMLError, ValueError):
        raise BadInput("it is not YAML text") from None
    except RecursionError:
        raise BadInput("a YAML alias refers to itself") from None


def _check_size(content: bytes) -> None:
    level = aliases = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        level += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if level > _DEEPEST_LEVEL:
            raise BadInput("it is nested too deeply")
        if aliases > _MOST_ALIASES:
            raise BadInput(f"it has more than {_MOST_ALIASES} YAML aliases")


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
