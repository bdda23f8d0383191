"""`berthd replay` runs the batch policy over recorded use, to choose its thresholds."""

import re
import sys
import textwrap
from importlib.util import find_spec

import click
import msgspec
from msgspec.structs import replace

from berthd.cli.commands import FILE, refuse_together
from berthd.decide.replay import Replay, Row
from berthd.decide.replay import replay as replay_recording
from berthd.model.batch.recording import Recording, Sizes, read_recording, require_memory_unit
from berthd.model.batch.usage import Nanos, amounts_of
from berthd.model.formats.documents import read_text
from berthd.model.formats.errors import BadInput, printable, quoted
from berthd.model.formats.manifests import read_manifests
from berthd.model.formats.quantity import CPU, MEMORY, format_amount, parse_resource_nanos
from berthd.model.formats.times import format_duration, parse_duration
from berthd.model.node import NODES, Node, read_node
from berthd.model.policy.load import load_policy
from berthd.model.policy.root import Policy

MAX_RECORDING_BYTES = 256 << 20
_DEFAULT_THRESHOLDS = "50,55,60,65,70,75,80,85,90,95,100"
_MOST_USE_PER_CAPACITY = 4
"""Leaves room for trying a recording on smaller nodes than it was made on."""
_SERIES_NODE_SIZE = "32,128Gi"


def _use(text: str) -> Nanos:
    if text.count(",") != 1:
        raise BadInput(f"{quoted(text)} is not CPU and memory (such as 32,128Gi)")
    cpu, memory = text.split(",")
    size = parse_resource_nanos(CPU, cpu.strip()), parse_resource_nanos(MEMORY, memory.strip())
    return require_memory_unit(size, memory)


def _size(text: str) -> Nanos:
    if not all(size := _use(text)):
        raise BadInput(f"{quoted(text)} needs both some CPU and some memory")
    return size


def _thresholds(text: str) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,3}(, ?[0-9]{1,3}){0,100}", text):
        raise BadInput(f"{quoted(text)} is not a list of up to 101 whole percentages (such as 60,70,80)")
    return sorted({int(word) for word in text.split(",")})


def _nodes(nodes_file: str | None, file: str, recording: Recording, size: Nanos) -> dict[str, Node]:
    if nodes_file is None:
        capacity = {CPU: f"{size[0]}n", MEMORY: f"{size[1]}n"}
        template = read_node(msgspec.json.encode({"metadata": {}, "status": {"capacity": capacity}}))
        return {name: replace(template, name=name) for name in recording.nodes}
    if recording.from_series:
        raise BadInput(f"{file} has series and no nodes, so --nodes does not apply; use --node-size")
    nodes: dict[str, Node] = {
        manifest.key: manifest.read() for manifest in read_manifests(nodes_file) if manifest.kind is NODES
    }
    for name in recording.nodes:
        if name not in nodes or not all(nodes[name].capacity_nanos):
            raise BadInput(f"{nodes_file}: no Node {quoted(name)} with a capacity of cpu and memory")
    return nodes


def _switched_on(policy: Policy) -> Policy:
    """Return the policy with batch enabled, in all its pools if it was off: users replay before they enable it."""
    colocation = policy.colocation
    if colocation.top.enable:
        return policy
    pools = tuple(replace(pool, strategy=replace(pool.strategy, enable=True)) for pool in colocation.pools)
    return replace(policy, colocation=replace(colocation, top=replace(colocation.top, enable=True), pools=pools))


def _check_sizes(path: str, recording: Recording, nodes: dict[str, Node]) -> None:
    """Refuse figures that no node could have measured, such as millicores that lack their `m`."""
    for name, samples in () if recording.from_series else recording.nodes.items():
        cpu, memory = capacity = nodes[name].capacity_nanos
        for sample in samples.values():
            for pod, use in sample.items():
                if use[0] > _MOST_USE_PER_CAPACITY * cpu or use[1] > _MOST_USE_PER_CAPACITY * memory:
                    raise BadInput(
                        f"{path}: {quoted(pod) if pod else 'the system'} uses {_shown(use)} on {quoted(name)}, "
                        f"which has {_shown(capacity)}: is a unit missing or wrong?"
                    )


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
        f"{outcome.offered_percent:8.1f}%{outcome.exceeded_percent:9.3f}%{outcome.exceeded_samples:9,}{outcome.peak_percent:6.0f}%"
        for outcome in (row.cpu, row.memory)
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


@click.command()
@click.argument("file", type=FILE)
@click.option("--config", type=FILE, help="The policy. Default: the default batch strategy.")
@click.option("--nodes", "nodes_file", type=FILE, help="The recorded nodes, from `kubectl get nodes -o json`.")
@click.option(
    "--node-size", metavar="CPU,MEMORY", type=_size, help=f"One size for all. For series: {_SERIES_NODE_SIZE}."
)
@click.option("--pod-size", metavar="CPU,MEMORY", type=_size, default="4,16Gi", help="A series' request and its 100%.")
@click.option("--system-use", metavar="CPU,MEMORY", type=_use, default="1,2Gi", help="Where none is recorded.")
@click.option("--run-time", metavar="DURATION", type=parse_duration, default="1h", help="How long a batch pod runs.")
@click.option(
    "--thresholds", metavar="P,P,...", type=_thresholds, default=_DEFAULT_THRESHOLDS, help="Percentages to try."
)
@click.option("--plot", "plot_file", type=FILE, help="Also draw the result, as .svg, .png or .pdf. Needs berthd[plot].")
@click.option("-o", "--output", type=click.Choice(("text", "json")), default="text")
def replay(
    file: str,
    config: str | None,
    nodes_file: str | None,
    node_size: Nanos | None,
    pod_size: Nanos,
    system_use: Nanos,
    run_time: float,
    thresholds: list[int],
    plot_file: str | None,
    output: str,
) -> None:
    """Try a batch policy on recorded usage.

    FILE is CSV or CSV.gz with the columns time,node,pod,cpu,memory or job,day,step,cpu_pct,mem_pct. - is stdin.

    \b
    Examples:
      # Compare thresholds, with a plot
      berthd replay usage.csv --node-size 32,128Gi --plot result.svg
    """
    refuse_together(nodes=nodes_file, node_size=node_size)
    if plot_file and not plot_file.lower().endswith((".svg", ".png", ".pdf")):
        raise BadInput(f"--plot: {quoted(plot_file)} must end in .svg, .png or .pdf")
    if plot_file and find_spec("matplotlib") is None:
        raise BadInput("--plot needs matplotlib; install berthd[plot]")
    policy = _switched_on(load_policy(config))
    for warning in policy.warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    size, text = node_size or _size(_SERIES_NODE_SIZE), read_text(file, MAX_RECORDING_BYTES)
    try:
        recording = read_recording(text, sizes := Sizes(pod_size, min(size[0] // pod_size[0], size[1] // pod_size[1])))
    except BadInput as error:
        raise BadInput(f"{file}: {error}") from None
    if not (nodes_file or node_size or recording.from_series):
        raise BadInput(f"{file} does not say how large its nodes are; give --nodes or --node-size")
    nodes = _nodes(nodes_file, file, recording, size)
    _check_sizes(file, recording, nodes)
    _check_requests(file, recording, nodes, policy)
    result = replay_recording(recording, nodes, policy, thresholds, system_use, run_time)
    if not result.samples:
        raise BadInput(f"{file}: nothing to judge; an enabled node needs two samples within degrade_time_minutes")
    made_up = _made_up(recording, sizes, None if nodes_file else size, system_use, run_time)
    top = policy.colocation.top
    in_policy = top.cpu_reclaim_threshold_percent, top.memory_reclaim_threshold_percent
    if output == "json":
        print(msgspec.json.format(msgspec.json.encode(msgspec.to_builtins(result) | {"madeUp": made_up})).decode())
    else:
        _print(result, in_policy, made_up)
    if plot_file:
        from berthd.cli.render.plot import save_plot

        try:
            save_plot(plot_file, result, in_policy, [f"Made up: {note}." for note in made_up])
        except OSError as error:
            raise BadInput(f"--plot: {plot_file}: {error.strerror}") from None
