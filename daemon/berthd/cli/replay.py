"""`berthd replay`: run the batch policy over recorded use, to choose its thresholds."""

import argparse
import gzip
import io
import re
import sys
import textwrap
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from berthd.cli.render.plot import plot
from berthd.decide.replay import Replay, Row, replay
from berthd.model.batch.recording import Recording, Sizes, read_recording
from berthd.model.batch.usage import Nanos, amounts_of
from berthd.model.formats.documents import decode_text
from berthd.model.formats.errors import BadInput, printable, quoted
from berthd.model.formats.manifests import read_manifests
from berthd.model.formats.quantity import CPU, MEMORY, format_amount, parse_resource_nanos
from berthd.model.formats.times import format_duration, parse_duration
from berthd.model.node import NODES, Node, read_node
from berthd.model.policy.load import load_policy
from berthd.model.policy.root import Policy

T = TypeVar("T")

MAX_RECORDING_BYTES = 256 << 20
_DEFAULT_THRESHOLDS = "50,55,60,65,70,75,80,85,90,95,100"
_SERIES_NODE_SIZE = "32,128Gi"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="CSV or CSV.gz with the columns time,node,pod,cpu,memory or job,day,step,cpu_pct,mem_pct; - is stdin",
    )
    parser.add_argument("--config", metavar="FILE", help="the policy (default: the default batch strategy)")
    nodes = parser.add_mutually_exclusive_group()
    nodes.add_argument("--nodes", metavar="FILE", help="the recorded nodes, from `kubectl get nodes -o json`")
    nodes.add_argument("--node-size", metavar="CPU,MEMORY", help=f"one size for all (for series: {_SERIES_NODE_SIZE})")
    parser.add_argument(
        "--pod-size", metavar="CPU,MEMORY", default="4,16Gi", help="a series' request and its 100%% (default: 4,16Gi)"
    )
    parser.add_argument(
        "--system-use", metavar="CPU,MEMORY", default="1,2Gi", help="where none is recorded (default: 1,2Gi)"
    )
    parser.add_argument(
        "--run-time", metavar="DURATION", default="1h", help="how long a batch pod keeps its room (default: 1h)"
    )
    parser.add_argument(
        "--thresholds", metavar="P,P,...", default=_DEFAULT_THRESHOLDS, help="percentages to try (default: 50 to 100)"
    )
    parser.add_argument("--plot", metavar="FILE.svg", help="also draw the result")
    parser.add_argument("-o", "--output", choices=("text", "json"), default="text")


def _flag(name: str, text: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(text)
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None


def _use(text: str) -> Nanos:
    if text.count(",") != 1:
        raise BadInput(f"{quoted(text)} is not CPU and memory (such as 32,128Gi)")
    cpu, memory = text.split(",")
    return parse_resource_nanos(CPU, cpu.strip()), parse_resource_nanos(MEMORY, memory.strip())


def _size(text: str) -> Nanos:
    if not all(size := _use(text)):
        raise BadInput(f"{quoted(text)} needs both some CPU and some memory")
    return size


def _thresholds(text: str) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,3}(, ?[0-9]{1,3}){0,100}", text):
        raise BadInput(f"{quoted(text)} is not a list of up to 101 whole percentages (such as 60,70,80)")
    return sorted({int(each) for each in text.split(",")})


def _read(path: str) -> str:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MAX_RECORDING_BYTES + 1)
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_RECORDING_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MAX_RECORDING_BYTES:
        raise BadInput(
            f"{path}: larger than the limit of {MAX_RECORDING_BYTES >> 20} MiB; replay fewer nodes at a time"
        )
    return decode_text(data, path)


def _nodes(args: argparse.Namespace, recording: Recording, size: Nanos) -> dict[str, Node]:
    if args.nodes is None:
        if args.node_size is None and not recording.from_series:
            raise BadInput(f"{args.file} does not say how large its nodes are; give --nodes or --node-size")
        capacity = {CPU: f"{size[0]}n", MEMORY: f"{size[1]}n"}
        template = read_node(msgspec.json.encode({"metadata": {}, "status": {"capacity": capacity}}))
        return {name: replace(template, name=name) for name in recording.nodes}
    if recording.from_series:
        raise BadInput(f"{args.file} has series and no nodes, so --nodes does not apply; use --node-size")
    nodes: dict[str, Node] = {each.key: each.read() for each in read_manifests(args.nodes) if each.kind is NODES}
    for name in recording.nodes:
        if name not in nodes or not all(nodes[name].capacity_nanos):
            raise BadInput(f"{args.nodes}: no Node {quoted(name)} with a capacity of cpu and memory")
    return nodes


def _switched_on(policy: Policy) -> Policy:
    """A policy is replayed before it is enabled. Then all its pools count as enabled too."""
    colocation = policy.colocation
    if colocation.top.enable:
        return policy
    pools = tuple(replace(pool, strategy=replace(pool.strategy, enable=True)) for pool in colocation.pools)
    return replace(policy, colocation=replace(colocation, top=replace(colocation.top, enable=True), pools=pools))


def _check_requests(path: str, recording: Recording, nodes: dict[str, Node], policy: Policy) -> None:
    for name, samples in recording.nodes.items():
        strategy = policy.colocation.for_node(nodes[name]).strategy
        if strategy.enable and {strategy.cpu_calculate_policy, strategy.memory_calculate_policy} != {"usage"}:
            pods = (pod for sample in samples.values() for pod in sample)
            if unknown := next((pod for pod in pods if pod and pod not in recording.requests), None):
                raise BadInput(
                    f"{path}: the policy counts requests, but {quoted(unknown)} has no cpu_request or memory_request"
                )


def _shown(use: Nanos) -> str:
    cpu, memory = amounts_of(use)
    return f"{format_amount(CPU, cpu)} CPU and {format_amount(MEMORY, memory)}"


def _made_up(recording: Recording, sizes: Sizes, node: Nanos | None, system: Nanos, run_seconds: float) -> list[str]:
    notes = []
    if recording.from_series:
        notes.append(
            f"each series is a pod that requests {_shown(sizes.pod)}, which is its 100% (--pod-size); "
            f"each day's series are dealt onto nodes {sizes.pods_per_node} at a time"
        )
    if node is not None:
        notes.append(f"every node has {_shown(node)}, with nothing reserved (--node-size)")
    if any("" not in sample for samples in recording.nodes.values() for sample in samples.values()):
        notes.append(f"the system uses {_shown(system)} where that is not recorded (--system-use)")
    notes.append(f"batch pods take every offer, use all of it and run for {format_duration(run_seconds)} (--run-time)")
    return notes


def _line(label: str, row: Row) -> str:
    halves = [
        f"{each.offered_percent:8.1f}%{each.exceeded_percent:9.3f}%{each.exceeded_samples:9,}{each.peak_percent:6.0f}%"
        for each in (row.cpu, row.memory)
    ]
    return f"{label:<14}{'   '.join(halves)}"


def _print(result: Replay, in_policy: tuple[int, int], made_up: list[str]) -> None:
    left_out = f" ({result.nodes_not_enabled:,} more are not enabled)" if result.nodes_not_enabled else ""
    columns = f"{'offered':>9}{'exceeded':>10}{'samples':>9}{'peak':>7}"
    print(f"{result.samples:,} samples on {result.nodes:,} nodes{left_out}\n")
    print(f"{'':<16}{'CPU':<38}memory\n{'threshold':<14}{columns}   {columns}")
    print(_line("no batch", result.services_alone))
    for row in result.thresholds:
        print(_line(f"{row.threshold_percent}%", row))
    print(_line(f"policy {in_policy[0]}/{in_policy[1]}", result.policy))
    print("\noffered:  the mean batch figure, as a share of capacity")
    print("exceeded: how often services plus a full batch load came to more than the node; peak is the worst case")
    print("\nMade up, not recorded:")
    for note in made_up:
        print(textwrap.fill(note, 100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False))


def run(args: argparse.Namespace) -> int:
    node_size = _flag("--node-size", args.node_size or _SERIES_NODE_SIZE, _size)
    pod_size, system = _flag("--pod-size", args.pod_size, _size), _flag("--system-use", args.system_use, _use)
    thresholds = _flag("--thresholds", args.thresholds, _thresholds)
    run_seconds = _flag("--run-time", args.run_time, parse_duration)
    if args.plot and not args.plot.lower().endswith(".svg"):
        raise BadInput(f"--plot: the plot is SVG, so {quoted(args.plot)} must end in .svg")
    policy = _switched_on(load_policy(args.config))
    for warning in policy.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    sizes, text = Sizes(pod_size, min(node_size[0] // pod_size[0], node_size[1] // pod_size[1])), _read(args.file)
    recording = _flag(args.file, text, lambda text: read_recording(text, sizes))
    nodes = _nodes(args, recording, node_size)
    _check_requests(args.file, recording, nodes, policy)
    result = replay(recording, nodes, policy, thresholds, system, run_seconds)
    if not result.samples:
        raise BadInput(f"{args.file}: nothing to judge; an enabled node needs two samples within degrade_time_minutes")
    made_up = _made_up(recording, sizes, None if args.nodes else node_size, system, run_seconds)
    top = policy.colocation.top
    in_policy = top.cpu_reclaim_threshold_percent, top.memory_reclaim_threshold_percent
    if args.output == "json":
        print(msgspec.json.format(msgspec.json.encode(msgspec.to_builtins(result) | {"madeUp": made_up})).decode())
    else:
        _print(result, in_policy, made_up)
    if args.plot:
        try:
            Path(args.plot).write_text(plot(result, in_policy, [f"Made up: {note}." for note in made_up]), "utf-8")
        except OSError as error:
            raise BadInput(f"--plot: {args.plot}: {error.strerror}") from None
    return 0
