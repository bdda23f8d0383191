"""The state of a cluster, from files or from one listing. Nothing here writes."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from berthd.cli.terminal import warn
from berthd.decide.explain.events import Event, read_event
from berthd.model.catalog import KINDS
from berthd.model.errors import BadInput
from berthd.model.kinds import Kind
from berthd.model.manifests import Manifest, key_in, read_manifests
from berthd.model.policy.base import FilePath
from berthd.model.policy.cluster import ClusterSection
from berthd.state.cache import Cache, Facts

_SUFFIXES = (".json", ".yaml", ".yml")


def manifests_at(paths: Iterable[str]) -> list[Manifest]:
    """A folder stands for its JSON and YAML files, as with kubectl."""
    manifests = []
    for path in paths:
        files = [path]
        if os.path.isdir(path):
            files = sorted(str(each) for each in Path(path).glob("*") if each.suffix.lower() in _SUFFIXES)
            if not files:
                raise BadInput(f"{path}: this folder has no {', '.join(_SUFFIXES)} file")
        for file in files:
            found = read_manifests(file)
            if not found:
                warn(f"{'standard input' if file == '-' else file} has no objects")
            manifests += found
    return manifests


def events_in(manifests: Iterable[Manifest]) -> list[Event]:
    events = []
    for manifest in manifests:
        if manifest.kind_name == "Event":
            try:
                events.append(read_event(manifest.raw))
            except BadInput as error:
                warn(f"{manifest.place}: this Event is skipped: {error}")
    return sorted(events, key=lambda event: event.at)


def chosen_cluster(kubeconfig: str | None, context: str | None, of_policy: ClusterSection) -> ClusterSection:
    """The options come first, then the policy, then kubectl's defaults."""
    if kubeconfig or (context and of_policy.kubeconfig):
        path = kubeconfig or str(of_policy.kubeconfig)
    elif context:
        path = _default_kubeconfig(context)
    elif of_policy.is_embedded:
        raise BadInput("the policy names no cluster; give files of objects, or --kubeconfig")
    else:
        return of_policy
    return ClusterSection(FilePath(os.path.abspath(os.path.expanduser(path))), context or "")


def _default_kubeconfig(context: str) -> str:
    from berthd.cluster.kubeconfig import read_kubeconfig

    paths = [each for each in os.environ.get("KUBECONFIG", "").split(os.pathsep) if each] or ["~/.kube/config"]
    for path in paths:
        try:
            read_kubeconfig(Path(os.path.expanduser(path)), context)
        except BadInput:
            continue
        return path
    return paths[0]  # connecting says what is wrong with it


def _listed(section: ClusterSection, kinds: Sequence[Kind[Any]]) -> Cache:
    import anyio

    from berthd.cluster.kubernetes import connect, list_once
    from berthd.cluster.port import Page

    cache, by_id = Cache(), {kind.id: kind for kind in kinds}

    async def take(page: Page) -> None:
        kind = by_id[page.kind]
        for key in cache.keys(kind) if page.starts_listing else ():
            cache.put(kind, key, None)
        for delta in page.deltas:
            key = key_in(kind, delta.raw)
            try:
                cache.put(kind, key, kind.read(delta.raw))
            except BadInput as error:
                warn(f"cannot read {kind.name} {key}: {error}")
                cache.put(kind, key, kind.salvage(delta.raw, str(error)) if kind.salvage else None)

    async def list_all() -> None:
        async with connect(section) as cluster:
            await list_once(cluster, kinds, take)

    anyio.run(list_all, backend_options={"use_uvloop": True})
    return cache


def list_cluster(section: ClusterSection, now: float) -> Facts:
    return _listed(section, KINDS).publish(now)
