"""The parsers that berthd wrote itself, each with valid inputs to start from.

A target may raise `BadInput` and nothing else. Where a parser has an inverse or a second route, they must agree.
"""

import json
from collections.abc import Callable
from fractions import Fraction
from math import ceil

from berthd.agent.devices import parse_device_state
from berthd.agent.kubelet_config import parse_config_file
from berthd.agent.kubelet_state import parse_cpu_state, parse_memory_state
from berthd.cluster.framing import EventStream, read_list
from berthd.explain.query import parse_selector
from berthd.explain.template_pods import template_pods, workload_kind
from berthd.model.batch.range_query import RangeRecording, by_resource, read_answer
from berthd.model.batch.recording import Sizes, read_recording
from berthd.model.batch.samples import whole_samples
from berthd.model.formats.cpuset import bits_of, format_cpuset, ids_of, parse_cpuset
from berthd.model.formats.documents import decode_text
from berthd.model.formats.errors import BadInput
from berthd.model.formats.manifests import manifests_in
from berthd.model.formats.misspellings import misspelt_fields
from berthd.model.formats.quantity import CPU, MAX_AMOUNT, MEMORY, NANOS, format_amount, parse_amount, parse_nanos
from berthd.model.formats.selectors import LabelSelector, NodeSelector, read_selector
from berthd.model.formats.times import format_duration, format_time, parse_duration, parse_time
from berthd.model.formats.wire import decode
from berthd.model.queues.volcano import parse_volcano_config
from berthd.model.queues.yunikorn import parse_queue_file
from tests.support import jobs, showcase
from tests.support.objects import DATA, REPOSITORY


def _text(data: bytes) -> str:
    """Decode as the interpreter decodes a command's arguments, which lets any bytes through."""
    return data.decode(errors="surrogateescape")


def _first_that_reads(data: bytes, *readers: Callable[[bytes], object]) -> None:
    """Try readers of similar inputs. They share a target, and so a corpus."""
    for read in readers[:-1]:
        try:
            read(data)
        except BadInput:
            continue
        return
    readers[-1](data)


def _quantity(data: bytes) -> None:
    text = _text(data)
    nanos = parse_nanos(text)
    if text.replace(".", "", 1).isdigit():
        assert nanos == ceil(Fraction(text) * NANOS)
    millicores, size = parse_amount(CPU, text), parse_amount(MEMORY, text)
    assert 0 <= size <= MAX_AMOUNT and parse_amount(CPU, format_amount(CPU, millicores)) == millicores
    format_amount(MEMORY, size)


def _quantities(data: bytes) -> None:
    _first_that_reads(
        data,
        _quantity,
        lambda data: format_duration(parse_duration(_text(data))),
        lambda data: format_time(parse_time(_text(data))),
    )


def _cpusets(data: bytes) -> None:
    cpus = parse_cpuset(_text(data))
    assert parse_cpuset(format_cpuset(cpus)) == bits_of(ids_of(cpus)) == cpus


def _selectors(data: bytes) -> None:
    labels = {"app": "web", "cores": "8", "huge": "9" * 5000, "": ""}

    def node_selector(data: bytes) -> None:
        for term in decode(data, NodeSelector).terms():
            term.matches("n1", labels)

    if not data.startswith(b"{"):
        parse_selector(_text(data)).matches(labels)
    elif b"nodeSelectorTerms" in data:
        node_selector(data)
    else:
        selector = read_selector(decode(data, LabelSelector))
        selector.matches(labels)
        str(selector)


def _watch(data: bytes) -> None:
    whole, stream, middle = EventStream().feed(data), EventStream(), len(data) // 2
    if whole.error is None:
        assert stream.feed(data[:middle]).deltas + stream.feed(data[middle:]).deltas == whole.deltas


def _framing(data: bytes) -> None:
    _first_that_reads(data, read_list, _watch)


def _queue_files(data: bytes) -> None:
    parse = parse_volcano_config if b"tiers" in data else parse_queue_file
    parse(decode_text(data, "file"), "file")


def _recordings(data: bytes) -> None:
    text, answers = decode_text(data, "file"), RangeRecording()
    if text.startswith("{"):
        for resource, series in by_resource(read_answer(text))[0].items():
            answers.add(resource, series)
        recording = answers.recording()
    else:
        recording = read_recording(text, Sizes((4 * NANOS, NANOS << 34), 8))
    for node in recording.nodes:
        whole_samples(recording, node)


def _memory_state(data: bytes) -> None:
    state = parse_memory_state(data)
    for live in (None, (), ("db",)):
        state.held(state.zones(live), live)


def _checkpoints(data: bytes) -> None:
    _first_that_reads(
        data, lambda data: parse_cpu_state(data).unheld(("db",)), _memory_state, parse_device_state, parse_config_file
    )


def _objects(data: bytes) -> None:
    for manifest in manifests_in(decode_text(data, "file"), "file", generates_names=True):
        if manifest.kind:
            misspelt_fields(manifest.raw, manifest.kind.read)
        manifest.read()
        if kind := workload_kind(manifest):
            workload = template_pods(manifest, kind, 0.0)
            for made in workload.others + workload.pods[:1]:
                made.read()


def _json(*values: object) -> list[bytes]:
    return [json.dumps(value).encode() for value in values]


_EXPRESSIONS = [{"key": "app", "operator": "In", "values": ["web"]}, {"key": "tier", "operator": "Exists"}]
_NODE_TERM = {
    "matchExpressions": [*_EXPRESSIONS, {"key": "cores", "operator": "Gt", "values": ["4"]}],
    "matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}],
}
_LABELLED = {"labels": {"app": "web"}}
_SERIES = [
    {"metric": {"node": "n1", "pod": "p", "container": "c", "resource": resource}, "values": [[60, "1"], [120, "2"]]}
    for resource in (CPU, MEMORY)
]
_POD = {"metadata": {"name": "p", "resourceVersion": "7"}}
_EVENTS = [
    *({"type": kind, "object": _POD} for kind in ("ADDED", "DELETED", "BOOKMARK")),
    {"type": "ERROR", "object": {}},
]
_CPU_STATE = {"policyName": "static", "defaultCpuSet": "0,3-7", "entries": {"db": {"app": "1"}, "gone": {"app": "2"}}}
_ZONE = {"numberOfAssignments": 1, "memoryMap": {"memory": {"allocatable": 8, "free": 2}}, "cells": [0, 1]}
_BLOCKS = [{"numaAffinity": [0, 1], "type": "memory", "size": 12}]
_MEMORY_STATE = {"policyName": "Static", "machineState": {0: _ZONE, 1: _ZONE}, "entries": {"db": {"app": _BLOCKS}}}
_DEVICES = {
    "PodDeviceEntries": [{"PodUID": "db", "ResourceName": "a/gpu", "DeviceIDs": {0: ["GPU-0"]}}],
    "RegisteredDevices": {"a/gpu": ["GPU-0", "GPU-1"]},
}
_KUBELET_CONFIG = b"""apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cpuManagerPolicy: static
cpuManagerPolicyOptions: {full-pcpus-only: "true"}
kubeReserved: {cpu: 1}
"""
_QUEUE_LIMITS = b"""partitions:
- name: default
  placementrules: [{name: user, create: true, filter: {type: deny, users: ["^a.*"]}}]
  queues:
  - name: root
    submitacl: "ann,bob admins"
    queues:
    - name: a
      maxapplications: 3
      limits: [{limit: people, users: ["*"], maxresources: {vcore: 500m}, maxapplications: 2}]
"""

TARGETS: dict[str, tuple[Callable[[bytes], None], list[bytes]]] = {
    "quantities": (_quantities, b"500m 1.5Gi 1e3 +.5 100n 12.25 1h30m 250ms 2026-01-15T12:00:00.5+02:00".split()),
    "cpusets": (_cpusets, [b"0-3,8", b" 1, 5-5,8191\n"]),
    "selectors": (
        _selectors,
        [
            b"app=web,tier!=db,!old,zone in (a, b),cores>4,huge<1,gpu",
            *_json({"matchLabels": {"a": "b"}, "matchExpressions": _EXPRESSIONS}, {"nodeSelectorTerms": [_NODE_TERM]}),
        ],
    ),
    "framing": (
        _framing,
        [
            *(b"\n".join(_json(*events)) + b"\n" for events in (_EVENTS, _EVENTS[:-1])),
            *_json({"metadata": {"resourceVersion": "9", "continue": "t"}, "items": [_POD]}),
        ],
    ),
    "queue-files": (
        _queue_files,
        [
            _QUEUE_LIMITS,
            *((REPOSITORY / "config" / name).read_bytes() for name in ("queues.yaml", "volcano-scheduler.yaml")),
        ],
    ),
    "recordings": (
        _recordings,
        [
            (DATA / "replay/usage.csv").read_bytes(),
            *_json({"status": "success", "data": {"resultType": "matrix", "result": _SERIES}}),
            b"Export\ntime;node;pod;cpu;memory;cpu_request;memory_request\n1768478400;n1;a/p;0,5;1Gi;1;2Gi\n",
            b"job,day,step,cpu_pct,mem_pct\na,1,0,12.5,40%\na,1,1,13,41\n",
        ],
    ),
    "checkpoints": (
        _checkpoints,
        [
            _KUBELET_CONFIG,
            *_json(_CPU_STATE, _MEMORY_STATE, _MEMORY_STATE | {"podEntries": {"db": {"memoryBlocks": _BLOCKS}}}),
            *_json({"data": json.dumps(_CPU_STATE)}, {"Data": _DEVICES}),
        ],
    ),
    "workloads": (
        _objects,
        _json(
            jobs.pytorch(2, minAvailable=2, queue="ml"),
            jobs.spark("Python", {"spark.executor.instances": "2"}, memory="4g", gpu={"name": "a/gpu", "quantity": 1}),
            jobs.job("ray.io/v1", "RayJob", {"rayClusterSpec": jobs.RAY}),
            jobs.job("jobset.x-k8s.io/v1alpha2", "JobSet", {"replicatedJobs": jobs.REPLICATED}),
            jobs.job("apps/v1", "Deployment", {"selector": {}, "template": jobs.template() | {"metadata": _LABELLED}}),
            jobs.job("batch/v1", "Job", {"parallelism": 2, "template": jobs.template()}, generateName="j-"),
        ),
    ),
    "objects": (_objects, _json(*showcase.objects(1768478400))),
}
