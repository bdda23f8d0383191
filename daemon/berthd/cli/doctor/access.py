"""Checks that berthd's CRDs exist, and that its account has the rights which the chart would give it."""

import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import anyio
import msgspec

from berthd.cli.doctor.findings import UPGRADE, Finding, Severity, listing
from berthd.cli.installation import Forbidden, Installation
from berthd.cluster.port import Cluster, Request, Verb
from berthd.model.catalog import KINDS
from berthd.model.formats.errors import BadInput
from berthd.model.formats.wire import Wire, decode
from berthd.model.policy.root import Policy

CRDS, PERMISSIONS = "CRDs", "permissions"

_RIGHTS = Path(__file__).with_name("rights.json")
"""The rules of the chart's ClusterRoles. `python -m scripts.render_chart` writes it."""
_PARALLEL_REVIEWS = 8


class _Permission(NamedTuple):
    role: str
    verb: str
    group: str
    resource: str
    namespace: str = ""
    name: str = ""

    @property
    def target(self) -> str:
        resource, slash, subresource = self.resource.partition("/")
        where = f" in {self.namespace}" if self.namespace else ""
        return ".".join(filter(None, (resource, self.group))) + slash + subresource + f" {self.name}".rstrip() + where


class _Verdict(Wire):
    allowed: bool = False


class _AccessReview(Wire):
    status: _Verdict


async def check_crds(cluster: Cluster) -> list[Finding]:
    missing = []
    for kind in KINDS:
        if kind.group == "berthd.io":
            reply = await cluster.send(Request(Verb.GET, kind.api_version, kind.plural, query="limit=1"))
            if reply.status == 403:
                raise Forbidden(reply.message)
            if reply.status == 404:
                missing.append(kind.id)
    problem = "These CRDs are missing, so berthd cannot move pods, read NodeTopology objects or keep queues' past use"
    advice = "install or upgrade the chart, or without Helm: kubectl apply -f config/crds"
    return listing(CRDS, Severity.ERROR, problem, advice, missing)


async def check_permissions(
    cluster: Cluster, account: str, policy: Policy, installation: Installation | None
) -> list[Finding]:
    """`account` is a service account's `namespace/name`, or empty for the credentials in use."""
    is_dry_run, denied = installation is not None and installation.is_dry_run, list[_Permission]()
    needed = _needed(policy, is_dry_run)
    waiting = iter(needed)

    async def review() -> None:
        for permission in waiting:
            if not await _is_allowed(cluster, account, permission):
                denied.append(permission)

    await _is_allowed(cluster, account, needed[0])  # so that a refusal to review is raised once, and not in a group
    async with anyio.create_task_group() as tasks:
        for _ in range(_PARALLEL_REVIEWS):
            tasks.start_soon(review)
    findings = []
    who = f"The service account {account}" if account else "The policy's credentials"
    for role in dict.fromkeys(permission.role for permission in needed):
        verbs: defaultdict[str, list[str]] = defaultdict(list)
        for permission in needed:
            if permission.role == role and permission in denied:
                verbs[permission.target].append(permission.verb)
        subjects = [f"{', '.join(missing)} on {target}" for target, missing in verbs.items()]
        advice = UPGRADE.format("config/deploy/daemon.yaml" if role == "berthd-review" else "config/rbac.yaml")
        if role == "berthd-lease":
            advice = "add this Lease to the Role berthd-lease, in that namespace"
        lacks_all = all(permission in denied for permission in needed if permission.role == role)
        if role == "berthd-write" and lacks_all and installation is None:
            problem = f"{who} may write nothing, which is enough only for `serve --dry-run`"
            findings.append(Finding(PERMISSIONS, Severity.WARNING, problem, advice))
        else:
            findings += listing(PERMISSIONS, Severity.ERROR, f"{who} lacks rights of {role}", advice, subjects)
    return findings


def _needed(policy: Policy, is_dry_run: bool) -> list[_Permission]:
    roles = ["berthd-read", *([] if is_dry_run else ["berthd-write"])]
    if any(client.service_account for client in policy.server.clients):
        roles.append("berthd-review")
    rules = json.loads(_RIGHTS.read_text())
    needed = [
        _Permission(role, verb, group, resource)
        for role in roles
        for rule in rules[role]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    ]
    if policy.election.enable and not is_dry_run:
        namespace, _, name = policy.election.lease_key(policy.cluster).partition("/")
        for verb, named in (("create", ""), ("get", name), ("update", name)):
            needed.append(_Permission("berthd-lease", verb, "coordination.k8s.io", "leases", namespace, named))
    return needed


async def _is_allowed(cluster: Cluster, account: str, permission: _Permission) -> bool:
    """Ask the API server's authorizer. A review stores nothing."""
    resource, _, subresource = permission.resource.partition("/")
    attributes = permission._asdict() | {"resource": resource, "subresource": subresource}
    del attributes["role"]
    spec: dict[str, object] = {"resourceAttributes": attributes}
    if account:
        namespace, _, name = account.partition("/")
        groups = ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{namespace}"]
        spec |= {"user": f"system:serviceaccount:{namespace}:{name}", "groups": groups}
    plural = "subjectaccessreviews" if account else "selfsubjectaccessreviews"
    body = msgspec.json.encode({"spec": spec})
    reply = await cluster.send(Request(Verb.CREATE, "authorization.k8s.io/v1", plural, body=body))
    if not reply.ok:
        raise (Forbidden if reply.status == 403 else BadInput)(f"cannot create {plural}: {reply.message}")
    return decode(reply.body, _AccessReview).status.allowed
