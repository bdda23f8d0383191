"""Finds the berthd that the chart or the plain manifests have installed in a cluster. Nothing here writes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar
from urllib.parse import urlencode

from msgspec import field

from berthd.cluster.port import Cluster, Request, Verb
from berthd.model.formats.errors import BadInput
from berthd.model.formats.wire import ObjectMeta, Wire, decode

T = TypeVar("T")

_PAGE_OBJECTS = 500
_POLICY_FILE = "berthd.toml"


class Forbidden(BadInput):
    """The credentials may not read something."""


class _ListMeta(Wire):
    continue_token: str = field(default="", name="continue")


class _List(Wire, Generic[T]):
    items: tuple[T, ...] = ()
    metadata: _ListMeta = field(default_factory=_ListMeta)


class _NameReference(Wire):
    name: str = ""


class _PodVolume(Wire):
    name: str
    config_map: _NameReference = field(default_factory=_NameReference)


class _Program(Wire):
    name: str
    image: str = ""
    args: tuple[str, ...] = ()


class _PodSettings(Wire):
    containers: tuple[_Program, ...]
    service_account_name: str = "default"
    node_name: str = ""
    volumes: tuple[_PodVolume, ...] = ()


class _WaitingState(Wire):
    reason: str = ""


class _ContainerState(Wire):
    waiting: _WaitingState = field(default_factory=_WaitingState)


class _ProgramStatus(Wire):
    ready: bool = False
    state: _ContainerState = field(default_factory=_ContainerState)


class _RunStatus(Wire):
    phase: str = ""
    container_statuses: tuple[_ProgramStatus, ...] = ()
    ready_replicas: int = 0


class OwnPod(Wire):
    """A replica of the daemon, or an agent."""

    metadata: ObjectMeta
    spec: _PodSettings
    status: _RunStatus = field(default_factory=_RunStatus)

    @property
    def why_not_ready(self) -> str:
        """The word that kubectl shows as its status, or nothing if it is ready."""
        statuses = self.status.container_statuses
        if self.metadata.deletion_timestamp:
            return "Terminating"
        if statuses and all(status.ready for status in statuses):
            return ""
        reasons = (status.state.waiting.reason for status in statuses)
        return next(filter(None, reasons), "Pending" if self.status.phase == "Pending" else "not ready")


class _PodTemplate(Wire):
    spec: _PodSettings


class _DeploymentSpec(Wire):
    template: _PodTemplate


class DeploymentJson(Wire):
    metadata: ObjectMeta
    spec: _DeploymentSpec
    status: _RunStatus = field(default_factory=_RunStatus)


class ConfigMapJson(Wire):
    metadata: ObjectMeta
    data: dict[str, str] = {}


class _Holder(Wire):
    holder_identity: str = ""


class HeldLease(Wire):
    spec: _Holder = field(default_factory=_Holder)


async def list_objects(
    cluster: Cluster, api_version: str, plural: str, shape: type[T], namespace: str = "", **selectors: str
) -> list[T]:
    """Return the objects that the API's `fieldSelector` and `labelSelector` select; none if the kind is absent."""
    found: list[T] = []
    query = selectors | {"limit": str(_PAGE_OBJECTS)}
    while True:
        reply = await cluster.send(Request(Verb.GET, api_version, plural, namespace, query=urlencode(query)))
        if reply.status == 404:
            return found
        if not reply.ok:
            raise (Forbidden if reply.status == 403 else BadInput)(f"cannot list {plural}: {reply.message}")
        page = decode(reply.body, _List[shape])  # type: ignore[valid-type]
        found += page.items
        if not page.metadata.continue_token:
            return found
        query["continue"] = page.metadata.continue_token


async def find_named(
    cluster: Cluster, api_version: str, plural: str, shape: type[T], name: str, namespace: str = ""
) -> list[T]:
    """Return the objects of that name, in one namespace or in all."""
    return await list_objects(cluster, api_version, plural, shape, namespace, fieldSelector=f"metadata.name={name}")


async def own_pods(cluster: Cluster, namespace: str, name: str) -> list[OwnPod]:
    return await list_objects(cluster, "v1", "pods", OwnPod, namespace, labelSelector=f"app.kubernetes.io/name={name}")


@dataclass(frozen=True)
class Installation:
    namespace: str
    service_account: str
    """`namespace/name`."""
    image: str
    is_dry_run: bool
    files: dict[str, str]
    """The policy, and the files beside it."""
    replicas: list[OwnPod]

    def save_policy(self, folder: Path) -> str:
        """Write the files to a folder, and return the policy's path."""
        if _POLICY_FILE not in self.files:
            raise BadInput(
                f"the ConfigMap of the Deployment {self.namespace}/berthd is missing, or has no {_POLICY_FILE}"
            )
        for name, text in self.files.items():
            (folder / Path(name).name).write_text(text, "utf-8")
        return str(folder / _POLICY_FILE)


async def find_installation(cluster: Cluster) -> Installation | None:
    """Return the Deployment named berthd that runs the daemon. Raises `BadInput` if there are several."""
    deployments = await find_named(cluster, "apps/v1", "deployments", DeploymentJson, "berthd")
    serving = [found for found in deployments if "serve" in found.spec.template.spec.containers[0].args]
    if len(serving) > 1:
        raise BadInput(f"several Deployments run berthd: {', '.join(found.metadata.key for found in serving)}")
    if not serving:
        return None
    namespace, spec = serving[0].metadata.namespace, serving[0].spec.template.spec
    name = next((volume.config_map.name for volume in spec.volumes if volume.name == "policy"), "")
    policies = await find_named(cluster, "v1", "configmaps", ConfigMapJson, name, namespace) if name else []
    return Installation(
        namespace,
        f"{namespace}/{spec.service_account_name}",
        spec.containers[0].image,
        "--dry-run" in spec.containers[0].args,
        policies[0].data if policies else {},
        await own_pods(cluster, namespace, "berthd"),
    )
