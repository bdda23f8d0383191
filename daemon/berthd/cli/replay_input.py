"""Turns what `berthd replay` was given into the input of a replay, and lists what had to be made up for it."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from berthd.decide.replay.timeline import ReplayInput
from berthd.model.batch.colocation import MAX_HORIZON_SECONDS, MIN_HORIZON_SECONDS, USAGE, ColocationStrategy
from berthd.model.batch.range_query import RangeRecording, by_resource, read_answer
from berthd.model.batch.recording import Recording, Sizes, read_recording
from berthd.model.batch.samples import whole_samples
from berthd.model.batch.usage import Nanos, amounts_of
from berthd.model.formats.documents import read_text
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.manifests import read_manifests
from berthd.model.formats.quantity import CPU, MEMORY, format_amount
from berthd.model.node import NODES, Node, read_node
from berthd.model.policy.root import Policy

MAX_RECORDING_BYTES = 256 << 20
_MOST_USE_PER_CAPACITY = 4
"""Leaves room for trying a recording on smaller nodes than it was made on."""


def format_size(size: Nanos) -> str:
    cpu, memory = amounts_of(size)
    return f"{format_amount(CPU, cpu)} CPU and {format_amount(MEMORY, memory)}"


def read_files(paths: Sequence[str], sizes: Sizes, made_up: list[str]) -> Recording:
    """Read one CSV file, or any number of saved answers from Prometheus."""
    answers = RangeRecording()
    for path in paths:
        text = read_text(path, MAX_RECORDING_BYTES)
        try:
            if not text.lstrip().startswith("{"):
                if len(paths) > 1:
                    raise BadInput("only answers from Prometheus can be given together; join CSV files with cat")
                return read_recording(text, sizes)
            groups, guessed = by_resource(read_answer(text))
            if not groups:
                raise BadInput("the answer has no series")
            for resource, all_series in groups.items():
                answers.add(resource, all_series)
        except BadInput as error:
            raise BadInput(f"{path}: {error}") from None
        if guessed:
            unit = "CPU in cores" if guessed == CPU else "memory in bytes"
            made_up.append(f"{path} does not name its resource; by the size of its values it is {unit}")
    return answers.recording()


def nodes_of_size(capacities: Mapping[str, Nanos]) -> dict[str, Node]:
    def node(name: str, size: Nanos) -> Node:
        capacity = {CPU: f"{size[0]}n", MEMORY: f"{size[1]}n"}
        return read_node(msgspec.json.encode({"metadata": {"name": name}, "status": {"capacity": capacity}}))

    return {name: node(name, size) for name, size in capacities.items()}


def nodes_in_file(path: str, recording: Recording, capacities: Mapping[str, Nanos]) -> dict[str, Node]:
    """Return the recorded nodes from a file. One that has left the cluster since is known by its recorded capacity."""
    if recording.from_series:
        raise BadInput("the recording has series and no nodes, so --nodes does not apply; use --node-size")
    listed: dict[str, Node] = {found.key: found.read() for found in read_manifests(path) if found.kind is NODES}
    nodes = nodes_of_size(capacities) | listed if listed.keys() & recording.nodes.keys() else listed
    for name in recording.nodes:
        if name not in nodes or not all(nodes[name].capacity_nanos):
            raise BadInput(f"{path}: no Node {quoted(name)} with a capacity of cpu and memory")
    return nodes


def replayed_policy(policy: Policy, run_seconds: float) -> Policy:
    """Return the policy as it is tried: enabled, and with the run time as its horizon wherever it sets no risk."""
    colocation = policy.colocation
    horizon_seconds = min(max(round(run_seconds), MIN_HORIZON_SECONDS), MAX_HORIZON_SECONDS)

    def tried(strategy: ColocationStrategy) -> ColocationStrategy:
        strategy = strategy if strategy.predicts else replace(strategy, prediction_horizon_seconds=horizon_seconds)
        return strategy if colocation.top.enable else replace(strategy, enable=True)

    pools = tuple(replace(pool, strategy=tried(pool.strategy)) for pool in colocation.pools)
    return replace(policy, colocation=replace(colocation, top=tried(colocation.top), pools=pools))


def replay_input(recording: Recording, nodes: Mapping[str, Node], policy: Policy, system: Nanos) -> ReplayInput:
    """Return the enabled nodes' whole samples, unless they lack what the policy needs or cannot have been measured."""
    enabled, samples, samples_with_gaps = {}, {}, 0
    for name in recording.nodes:
        strategy = policy.colocation.for_node(nodes[name]).strategy
        if not strategy.enable:
            continue
        enabled[name], (samples[name], left_out) = nodes[name], whole_samples(recording, name)
        samples_with_gaps += left_out
        counts_requests = {strategy.cpu_calculate_policy, strategy.memory_calculate_policy} != {USAGE}
        most_cpu, most_memory = (_MOST_USE_PER_CAPACITY * amount for amount in nodes[name].capacity_nanos)
        for sample in samples[name].values():
            for pod, use in sample.items():
                if counts_requests and pod and pod not in recording.requests:
                    raise BadInput(
                        f"the policy counts requests, but {quoted(pod)} has no cpu_request or memory_request"
                    )
                if (use[0] > most_cpu or use[1] > most_memory) and not recording.from_series:
                    raise BadInput(
                        f"{quoted(pod) if pod else 'the system'} uses {format_size(use)} on {quoted(name)}, "
                        f"which has {format_size(nodes[name].capacity_nanos)}: is a unit missing or wrong?"
                    )
    not_enabled = len(recording.nodes) - len(enabled)
    return ReplayInput(
        enabled, samples, recording.requests, system, policy, recording.recorded, not_enabled, samples_with_gaps
    )
