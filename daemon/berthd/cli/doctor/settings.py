"""Finds the settings of Volcano, Koordinator and YuniKorn in a cluster that berthd would ignore."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from berthd.cli.doctor.findings import Finding, Severity, listing
from berthd.cli.installation import ConfigMapJson, find_named, list_objects
from berthd.cluster.port import Cluster
from berthd.decide.queues.demand import misspelt_resources
from berthd.decide.queues.unread import unread_sources
from berthd.decide.unenforced import features_not_enforced
from berthd.model.formats.errors import BadInput
from berthd.model.formats.wire import ObjectMeta, Wire
from berthd.model.pod import PODS
from berthd.model.policy.load import parse_policy
from berthd.model.policy.root import Policy
from berthd.model.queues.config_map import only_document
from berthd.model.queues.objects import ObjectTree
from berthd.model.queues.volcano import VOLCANO_QUEUES, parse_volcano_config
from berthd.model.queues.yunikorn import parse_queue_file
from berthd.state.session import Session

SETTINGS = "other systems' settings"

_SEE_MIGRATING = "docs/migrating.md says what berthd does instead"
_VOLCANO_PLUGINS_COVERED = {
    *("priority", "gang", "conformance", "predicates", "nodeorder", "pdb"),
    *("proportion", "capacity", "numa-aware", "network-topology-aware", "extender"),
}
"""berthd does what these do, but does not read their arguments."""
_VOLCANO_PLUGINS_REPLACED = {
    "binpack": 'use strategy = "pack" under [scheduler]',
    "usage": "use [load_aware]",
    "rescheduling": "use [[rescheduling.policies]]",
}
_VOLCANO_QUEUE_FIELDS = {"weight", "deserved", "capability", "guarantee", "parent", "reclaimable", "priority"}
_VOLCANO_QUEUE_DEFAULTS = {"dequeueStrategy": "traverse"}


class _AnyQueue(Wire):
    metadata: ObjectMeta
    spec: dict[str, Any] = {}


def _save_advice(config_map: ConfigMapJson, file_name: str, section: str, keys: str) -> str:
    meta = config_map.metadata
    return (
        f"kubectl -n {meta.namespace} get configmap {meta.name} -o yaml > {file_name};"
        f' then under [{section}] write {keys} = "{file_name}"'
    )


def _unread(config_map: ConfigMapJson, advice: str) -> Finding:
    return Finding(
        SETTINGS, Severity.WARNING, f"The policy does not read the ConfigMap {config_map.metadata.key}", advice
    )


def _ignored(config_map: ConfigMapJson, settings: list[str]) -> list[Finding]:
    problem = f"berthd does not follow these parts of the ConfigMap {config_map.metadata.key}"
    return listing(SETTINGS, Severity.WARNING, problem, _SEE_MIGRATING, settings)


def _volcano(config_map: ConfigMapJson, policy: Policy, _: Path) -> Iterator[Finding]:
    name = "volcano-scheduler.conf"
    if not (text := config_map.data.get(name)):
        return
    config = parse_volcano_config(text, name)[0]
    advice = _save_advice(config_map, name, "queues", 'objects = "volcano" and volcano_config')
    if not policy.queues.volcano_config:
        yield _unread(config_map, advice)
    elif config != policy.volcano:
        problem = f"The policy's copy of the ConfigMap {config_map.metadata.key} has other actions or plugins"
        yield Finding(SETTINGS, Severity.WARNING, problem, advice)
    document, ignored = only_document(text, name, name, literal=False)[0], []
    for plugin in (
        plugin for tier in document.get("tiers") or () if tier for plugin in tier.get("plugins") or () if plugin
    ):
        plugin_name, arguments = plugin["name"], plugin.get("arguments")
        if plugin_name in _VOLCANO_PLUGINS_COVERED or (plugin_name, policy.scheduler.strategy) == ("binpack", "pack"):
            ignored += (
                [f"the argument {key} of {plugin_name}" for key in arguments] if isinstance(arguments, dict) else []
            )
        else:
            instead = _VOLCANO_PLUGINS_REPLACED.get(plugin_name)
            ignored.append(f"the plugin {plugin_name}" + (f" ({instead})" if instead else ""))
    ignored += [f"the section {key}" for key in document.keys() - {"actions", "tiers"} if document[key]]
    yield from _ignored(config_map, ignored + (["the action shuffle"] if "shuffle" in document["actions"] else []))


def _koordinator(config_map: ConfigMapJson, policy: Policy, folder: Path) -> Iterator[Finding]:
    if not policy.batch.colocation_config:
        yield _unread(config_map, _save_advice(config_map, "colocation.yaml", "batch", "colocation_config"))
    path = folder / "slo-controller-config.json"
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "ConfigMap", **msgspec.to_builtins(config_map)}))
    try:
        warnings = parse_policy(f"[batch]\ncolocation_config = {json.dumps(str(path))}").warnings
    except BadInput as error:
        raise BadInput(str(error).removeprefix(f"{path}: ")) from None
    yield from _ignored(config_map, [warning.removeprefix(f"{path}: ") for warning in warnings])


def _yunikorn(config_map: ConfigMapJson, policy: Policy, _: Path) -> Iterator[Finding]:
    name = "queues.yaml"
    ignored = [f"the key {key}" for key in config_map.data if key != name and not key.startswith("log.")]
    if text := config_map.data.get(name):
        if not policy.queues.file:
            yield _unread(config_map, _save_advice(config_map, name, "queues", "file"))
        ignored += parse_queue_file(text, name, policy.queues.trust_user_info)[1]
    yield from _ignored(config_map, ignored)


def _never_read(advice: str) -> Callable[[ConfigMapJson, Policy, Path], Iterator[Finding]]:
    def check(config_map: ConfigMapJson, _: Policy, __: Path) -> Iterator[Finding]:
        yield Finding(
            SETTINGS, Severity.WARNING, f"berthd reads none of the ConfigMap {config_map.metadata.key}", advice
        )

    return check


_CONFIG_MAPS = {
    "volcano-scheduler-configmap": _volcano,
    "slo-controller-config": _koordinator,
    "koord-scheduler-config": _never_read("write its settings under [scheduler], [load_aware] and [numa]"),
    "koord-descheduler-config": _never_read("write its strategies as [[rescheduling.policies]]"),
    "yunikorn-configs": _yunikorn,
    "yunikorn-defaults": _yunikorn,
}
"""By the names that those systems' own charts give them, in any namespace."""


async def check_config_maps(cluster: Cluster, policy: Policy, folder: Path) -> list[Finding]:
    findings: list[Finding] = []
    for name, check in _CONFIG_MAPS.items():
        for config_map in await find_named(cluster, "v1", "configmaps", ConfigMapJson, name):
            try:
                findings += check(config_map, policy, folder)
            except BadInput as error:
                problem = f"berthd cannot read the ConfigMap {config_map.metadata.key}: {error}"
                findings.append(Finding(SETTINGS, Severity.WARNING, problem, "mend it before the policy names it"))
    return findings


async def check_queue_objects(cluster: Cluster, session: Session) -> list[Finding]:
    findings = []
    for source in unread_sources(session):
        problem = f"The policy does not read these {source.kind.name} objects, so berthd's pods under them stay pending"
        advice = f'under [queues], write objects = "{source.name}" to enforce them, or "ignore"'
        findings += listing(SETTINGS, Severity.WARNING, problem, advice, session.snapshot.objects(source.kind))
    if isinstance(tree := session.queues, ObjectTree):
        invalid = (f"{key} ({why})" for key, why in tree.problems.items())
        problem = f"These {tree.source.kind.name} objects are invalid for berthd, and take no pods"
        findings += listing(SETTINGS, Severity.ERROR, problem, "mend them", invalid)
    mistakes = misspelt_resources(session) if session.queues else []
    findings += listing(SETTINGS, Severity.WARNING, "These limits of queues are void", "mend the names", mistakes)
    ignored = (
        f"spec.{key} of {queue.metadata.name}"
        for queue in await list_objects(cluster, VOLCANO_QUEUES.api_version, VOLCANO_QUEUES.plural, _AnyQueue)
        for key, value in queue.spec.items()
        if value and key not in _VOLCANO_QUEUE_FIELDS and value != _VOLCANO_QUEUE_DEFAULTS.get(key)
    )
    problem = "berthd does not follow these fields of Volcano's Queues"
    return findings + listing(SETTINGS, Severity.WARNING, problem, _SEE_MIGRATING, ignored)


def check_pods(session: Session) -> list[Finding]:
    pods_by_feature: defaultdict[str, list[str]] = defaultdict(list)
    for pod in session.snapshot.objects(PODS).values():
        for feature in () if pod.finished else features_not_enforced(pod):
            pods_by_feature[feature].append(pod.key)
    findings = []
    for feature, pods in sorted(pods_by_feature.items()):
        problem = f"These pods ask for {feature}, which berthd does not enforce"
        findings += listing(SETTINGS, Severity.WARNING, problem, "leave them to their own scheduler", pods)
    return findings
