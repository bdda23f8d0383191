"""Builds the NodeMetric and the other objects that the agent sends.

Annotations carry what a NodeMetric has no field for: whether a new batch pod would get its limits
(`berthd.io/agent-enforces`), what could not be read (`agent-lacks`), the newest sample, by which relief judges memory
(`newest-sample`), and the size of the pool of huge pages, which is left out of all use (`huge-pages-left-out`).
"""

import math
import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from berthd.agent.files import list_directory
from berthd.agent.sample import Sample, Use
from berthd.agent.window import Averages
from berthd.model.batch.usage import (
    ENFORCES_ANNOTATION,
    HUGE_PAGES_ANNOTATION,
    LACKS_ANNOTATION,
    NEWEST_SAMPLE_ANNOTATION,
    NewestSample,
)
from berthd.model.formats.errors import printable
from berthd.model.formats.times import format_micro_time
from berthd.model.kinds import Resource

PodName = tuple[str, str]

_LOG_DIRECTORY = re.compile(r"([a-z0-9-]+)_([a-z0-9.-]+)_([0-9A-Za-z-]+)")
_MAX_LACKS = 20
_MAX_LACK_CHARACTERS = 500


def read_pod_names(logs_directory: str) -> dict[str, PodName]:
    """Return each pod's namespace and name by uid.

    Cgroups carry only the uid, but the kubelet logs to `NAMESPACE_NAME_UID`.
    """
    matches = map(_LOG_DIRECTORY.fullmatch, list_directory(logs_directory))
    return {match[3]: (match[1], match[2]) for match in matches if match}


def usage_status(
    averages: Averages, names: Mapping[str, PodName], batch_uids: Container[str], wall_offset_seconds: float
) -> dict[str, Any]:
    """Build a NodeMetric's status. Readers take a missing figure for zero, so an incomplete one has no `updateTime`."""
    uids_by_name: dict[PodName, list[str]] = {}
    for uid in averages.pods.keys() & names.keys():
        uids_by_name.setdefault(names[uid], []).append(uid)  # a recreated pod may overlap with the one before it
    status: dict[str, Any] = {}
    if averages.measured_at is not None:
        status["updateTime"] = format_micro_time(averages.measured_at + wall_offset_seconds)
    status["nodeMetric"] = {"nodeUsage": _usage([averages.node]), "systemUsage": _usage([averages.system])}
    status["podsMetric"] = [
        {"namespace": namespace, "name": name, "podUsage": _usage([averages.pods[uid] for uid in uids])}
        | ({"priority": "koord-batch"} if all(uid in batch_uids for uid in uids) else {})
        for (namespace, name), uids in sorted(uids_by_name.items())
    ]
    return status


def sample_annotations(
    sample: Sample | None, names: Mapping[str, PodName], service_cpu_milli: int | None
) -> dict[str, str]:
    """Return the annotations that give the pool of huge pages and, given its CPU figure, the newest sample."""
    if sample is None or sample.memory is None:
        return {}
    annotations = {HUGE_PAGES_ANNOTATION: str(pool)} if (pool := sample.memory.huge_pages_bytes) else {}
    if service_cpu_milli is not None:
        pods: Counter[str] = Counter()
        for uid in sample.pods.keys() & names.keys():
            pods["/".join(names[uid])] += sample.pods[uid].memory_bytes
        newest = NewestSample(
            max(sample.memory.working_set_bytes - pods.total(), 0), dict(sorted(pods.items())), service_cpu_milli
        )
        annotations[NEWEST_SAMPLE_ANNOTATION] = msgspec.json.encode(newest).decode()
    return annotations


def _usage(uses: Sequence[Use]) -> dict[str, dict[str, str]]:
    resources = {}
    if cpu_milli := [use.cpu_milli for use in uses if use.cpu_milli is not None]:
        resources["cpu"] = f"{math.ceil(round(sum(cpu_milli), 3))}m"
    if memory_bytes := [use.memory_bytes for use in uses if use.memory_bytes is not None]:
        resources["memory"] = str(round(sum(memory_bytes)))
    return {"resources": resources}


def node_object(
    kind: Resource,
    node: str,
    lacks: Sequence[str],
    enforces: bool | None = None,
    more: Mapping[str, str] | None = None,
    **body: object,
) -> dict[str, object]:
    annotations = dict(more or {})
    if lacks:
        sentences = [printable(lack)[:_MAX_LACK_CHARACTERS] for lack in lacks[:_MAX_LACKS]]
        annotations[LACKS_ANNOTATION] = msgspec.json.encode(sentences).decode()
    if enforces is not None:
        annotations[ENFORCES_ANNOTATION] = "true" if enforces else "false"
    metadata = {"name": node, "annotations": annotations} if annotations else {"name": node}
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, **body}


def encode_list(items: Iterable[object]) -> bytes:
    return msgspec.json.encode({"apiVersion": "v1", "kind": "List", "items": list(items)})
