"""Reads the state of a cluster, from files or from one listing. Nothing here writes."""

import os
import unicodedata
from collections.abc import Awaitable, Callable, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import TypeVar

from berthd.cli.render.terminal import warn
from berthd.cluster.port import Cluster, Page
from berthd.explain.events import read_event
from berthd.explain.template_pods import TemplatePods, is_unapplied, template_pods, workload_kind
from berthd.explain.what_if import Supposition
from berthd.explain.workload_kinds import WORKLOAD_KINDS, WorkloadKind
from berthd.model.catalog import KINDS, KINDS_BY_ID
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.manifests import Manifest, key_in, read_manifests
from berthd.model.formats.misspellings import misspelt_fields
from berthd.model.pod import PODS
from berthd.model.policy.base import FilePath
from berthd.model.policy.cluster import ClusterSection
from berthd.model.policy.root import Policy
from berthd.model.replies.events import Event
from berthd.state.cache import Cache, Facts

T = TypeVar("T")

_SUFFIXES = (".json", ".yaml", ".yml")
_OTHER_KINDS = {"Event", *(name for _, name in WORKLOAD_KINDS)}
"""Read from files, though the daemon does not watch them."""
_KIND_NAMES = {name.lower(): name for name in (*(kind.name for kind in KINDS), *_OTHER_KINDS)}


def manifests_at(paths: Iterable[str]) -> list[Manifest]:
    """Read the objects in files. As with kubectl, a folder stands for its JSON and YAML files."""
    manifests = []
    for path in paths:
        files = [path]
        if os.path.isdir(path):
            files = sorted(str(file) for file in Path(path).glob("*") if file.suffix.lower() in _SUFFIXES)
            if not files:
                raise BadInput(f"{path}: this folder has no {', '.join(_SUFFIXES)} file")
        for file in files:
            found = read_manifests(file, may_be_empty=file != path)
            if not found:
                warn(f"{'standard input' if file == '-' else file} has no objects")
            manifests += found
    _warn_of_mistyped_kinds(manifests)
    warn_of_misspelt_fields(manifests)
    return manifests


def _warn_of_mistyped_kinds(manifests: Iterable[Manifest]) -> None:
    """Warn of each skipped kind whose name is close to that of one which berthd reads."""
    skipped: dict[str, list[Manifest]] = {}
    for manifest in manifests:
        if manifest.kind is None and manifest.kind_name not in _OTHER_KINDS:
            skipped.setdefault(manifest.kind_name, []).append(manifest)
    for name, (first, *others) in skipped.items():
        plain = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name))).lower()
        for near in get_close_matches(plain, _KIND_NAMES, n=1, cutoff=0.85):
            meant, more = _KIND_NAMES[near], f" and {len(others):,} more" if others else ""
            groups = " or ".join(kind.group or "v1" for kind in KINDS if kind.name == meant)
            cause = f"berthd reads only the {name} of {groups}" if meant == name else f"did you mean the kind {meant}?"
            warn(f"{first.place}: skipped {quoted(name)} {first.key}{more}; {cause}")


def warn_of_misspelt_fields(manifests: Iterable[Manifest]) -> None:
    """Warn once of each mistake. What has a uid came from a cluster and is valid, but a pending pod may be edited."""
    found: dict[str, list[Manifest]] = {}
    for manifest in manifests:
        is_pending_pod = manifest.kind is PODS and b'"nodeName"' not in manifest.raw
        if manifest.kind and (is_pending_pod or b'"uid"' not in manifest.raw):
            for mistake in misspelt_fields(manifest.raw, manifest.kind.read):
                found.setdefault(mistake, []).append(manifest)
    for mistake, (first, *others) in found.items():
        more = f" and {len(others):,} more" if others else ""
        warn(f"{first.place}: {first.kind_name} {first.key}{more}: {mistake}")


def events_in(manifests: Iterable[Manifest]) -> list[Event]:
    events = []
    for manifest in manifests:
        if manifest.kind_name == "Event":
            try:
                events.append(read_event(manifest.raw))
            except BadInput as error:
                warn(f"{manifest.place}: this Event is skipped: {error}")
    return sorted(events, key=lambda event: event.at)


def expand(manifest: Manifest, kind: WorkloadKind, now: float) -> TemplatePods:
    """Return a workload's pods, and warn of the mistakes in its templates."""
    workload = template_pods(manifest, kind, now)
    for mistake in dict.fromkeys(workload.mistakes):
        warn(f"{manifest.place}: {workload.workload}: {mistake}")
    return workload


def with_template_pods(facts: Facts, manifests: Iterable[Manifest], policy: Policy, now: float) -> Facts:
    """Return the facts with the pods of each workload that names berthd, and that no cluster has seen yet."""
    made: list[Manifest] = []
    for manifest in manifests:
        if (kind := workload_kind(manifest)) and is_unapplied(manifest, facts):
            workload = expand(manifest, kind, now)
            if workload.pods and not policy.schedules(first := workload.pods[0].read()):
                warn(f"the pods of {workload.workload} are for {first.shape.scheduler}; `plan --add` places them")
            else:
                made += workload.others + workload.pods
    if not made:
        return facts
    supposition = Supposition(facts, policy, now)
    supposition.add(made, as_berthds=False)
    return supposition.facts()


def chosen_cluster(kubeconfig: str | None, context: str | None, of_policy: ClusterSection) -> ClusterSection:
    """Return the cluster to read: that of the options, or else the policy's, or else kubectl's default."""
    if kubeconfig or (context and of_policy.kubeconfig):
        path = kubeconfig or str(of_policy.kubeconfig)
    elif context:
        path = default_kubeconfig(context)
    elif of_policy.is_embedded:
        raise BadInput("the policy names no cluster; give files of objects, or --kubeconfig")
    else:
        return of_policy
    return ClusterSection(FilePath(os.path.abspath(os.path.expanduser(path))), context or "")


def default_kubeconfig(context: str) -> str:
    from berthd.cluster.kubeconfig import read_kubeconfig

    paths = [path for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path] or ["~/.kube/config"]
    for path in paths:
        try:
            read_kubeconfig(Path(os.path.expanduser(path)), context)
        except BadInput:
            continue
        return path
    return paths[0]  # connecting says what is wrong with it


def on_cluster(section: ClusterSection, read: Callable[[Cluster], Awaitable[T]]) -> T:
    import anyio

    from berthd.cluster.kubernetes import connect

    async def connected() -> T:
        async with connect(section) as cluster:
            return await read(cluster)

    return anyio.run(connected, backend_options={"use_uvloop": True})


def list_cluster(section: ClusterSection, now: float) -> Facts:
    return on_cluster(section, lambda cluster: list_facts(cluster, now))


async def list_facts(cluster: Cluster, now: float) -> Facts:
    """List every watched kind once. As in the daemon, an object that cannot be read does not hide the rest."""
    from berthd.cluster.listing import list_once

    cache = Cache()

    async def handle(page: Page) -> None:
        kind = KINDS_BY_ID[page.kind]
        for key in cache.keys(kind) if page.starts_listing else ():
            cache.put(kind, key, None)
        for delta in page.deltas:
            key = key_in(kind, delta.raw)
            try:
                cache.put(kind, key, kind.read(delta.raw))
            except BadInput as error:
                warn(f"cannot read {kind.name} {key}: {error}")
                cache.put(kind, key, kind.salvage(delta.raw, str(error)) if kind.salvage else None)

    await list_once(cluster, KINDS, handle)
    return cache.publish(now)


def stored_events(section: ClusterSection, namespace: str, fields: Mapping[str, str]) -> list[Event]:
    from berthd.cluster.events import list_events

    stored = on_cluster(section, lambda cluster: list_events(cluster.send, namespace, fields))
    return sorted(map(read_event, stored), key=lambda event: event.at)
