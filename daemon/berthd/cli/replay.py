"""`berthd replay` runs the batch policy over recorded use, to choose its risk or its thresholds."""

import re
import time
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import click
import msgspec

from berthd.cli.commands import FILE, refuse_together
from berthd.cli.render.replay import show_replay
from berthd.cli.render.terminal import print_document, progress, progress_bar, warn
from berthd.cli.replay_input import format_size, nodes_in_file, nodes_of_size, read_files, replay_input, replayed_policy
from berthd.decide.replay.comparison import Comparison
from berthd.decide.replay.judging import Judge
from berthd.decide.replay.results import Replay
from berthd.decide.replay.timeline import ReplayInput, TimelineBuilder
from berthd.model.batch.colocation import MAX_RISK_PERCENT, MIN_RISK_PERCENT
from berthd.model.batch.recording import Recording, Sizes, require_memory_unit
from berthd.model.batch.usage import Nanos, amounts_of
from berthd.model.formats.credentials import ClientCredentials
from berthd.model.formats.documents import read_text
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.quantity import CPU, MEMORY, parse_resource_nanos
from berthd.model.formats.times import format_duration, parse_duration, parse_time
from berthd.model.node import Node
from berthd.model.policy.load import load_policy

_DEFAULT_THRESHOLDS = "50,55,60,65,70,75,80,85,90,95,100"
_RISK_PERCENTS = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
_DEFAULT_RISK_PERCENT = 0.1
_SERIES_NODE_SIZE = "32,128Gi"
_DAY_SECONDS = 24 * 3600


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
    return sorted({int(percent) for percent in text.split(",")})


def _risk(text: str) -> float:
    if (
        not re.fullmatch(r"[0-9]*\.?[0-9]+%?", text)
        or not MIN_RISK_PERCENT <= float(text.rstrip("%")) <= MAX_RISK_PERCENT
    ):
        raise BadInput(f"{quoted(text)} is not a percentage from {MIN_RISK_PERCENT} to {MAX_RISK_PERCENT}")
    return float(text.rstrip("%"))


def _period(text: str) -> float:
    """Read a duration that may begin with weeks and days, as Prometheus writes them."""
    match = re.fullmatch(r"(?:([0-9]{1,3})w)?(?:([0-9]{1,4})d)?([0-9.hms]*)", text)
    seconds = match and (int(match[1] or 0) * 7 + int(match[2] or 0)) * _DAY_SECONDS + parse_duration(match[3] or "0")
    if not seconds or not 1 <= seconds <= 400 * _DAY_SECONDS:
        raise BadInput(f"{quoted(text)} is not a duration from 1s to 400d (such as 5m, 12h or 7d)")
    return seconds


@dataclass(frozen=True, kw_only=True)
class _Options:
    files: tuple[str, ...]
    config: str | None
    nodes_file: str | None
    node_size: Nanos | None
    pod_size: Nanos
    system_use: Nanos
    run_time: float | None
    batch_pod_size: Nanos
    thresholds: list[int]
    risk: float | None
    plot_file: str | None
    output: str
    prometheus: str | None
    since: float
    until: float | None
    step: float
    selector: str | None
    token_file: str | None
    user: str | None
    password_file: str | None
    header: tuple[str, ...]
    certificate_authority: str | None
    client_certificate: str | None
    client_key: str | None


def _fetch(url: str, options: _Options) -> tuple[Recording, dict[str, Nanos]]:
    """Return what Prometheus has recorded, and the nodes' capacities."""
    from berthd.cli.prometheus import Period, PrometheusReader, label_matchers, request_headers

    refuse_together(token_file=options.token_file, user=options.user)
    if bool(options.user) != bool(options.password_file):
        raise BadInput("give both --user and --password-file, or neither")
    password = read_text(options.password_file).rstrip("\r\n") if options.password_file else ""
    files = options.token_file, options.certificate_authority, options.client_certificate, options.client_key
    headers = request_headers(options.header, options.user, password)
    matchers = label_matchers(options.selector) if options.selector else ""
    reader = PrometheusReader(url, ClientCredentials(*files), headers, matchers)
    period = Period(options.until or time.time(), options.since, round(options.step))
    progress_bar("Reading from Prometheus", reader.fetch(period), len(period.times))
    for warning in sorted(reader.warnings):
        warn(warning)
    return reader.recording(period), reader.capacities


def _recorded(options: _Options, made_up: list[str]) -> tuple[Recording, dict[str, Node]]:
    """Return the recording and its nodes, and add to `made_up` what they do not say."""
    size, pod = options.node_size or _size(_SERIES_NODE_SIZE), options.pod_size
    sizes = Sizes(pod, min(size[0] // pod[0], size[1] // pod[1]))
    capacities: dict[str, Nanos] = {}
    if options.prometheus:
        recording, capacities = _fetch(options.prometheus, options)
    else:
        with progress("Reading the recording"):
            recording = read_files(options.files, sizes, made_up)
    if recording.from_series:
        made_up.append(
            f"each series is a pod that requests {format_size(pod)}, which is its 100% (--pod-size); "
            f"each day's series are dealt onto nodes {sizes.pods_per_node} at a time"
        )
    if options.nodes_file:
        return recording, nodes_in_file(options.nodes_file, recording, capacities)
    if options.node_size or recording.from_series:
        made_up.append(f"every node has {format_size(size)}, with nothing reserved (--node-size)")
        return recording, nodes_of_size(dict.fromkeys(recording.nodes, size))
    if unknown := next((name for name in recording.nodes if not all(capacities.get(name, (0, 0)))), None):
        raise BadInput(f"the recording does not say how large {quoted(unknown)} is; give --nodes or --node-size")
    made_up.append("nodes have no labels and nothing reserved (--nodes)")
    return recording, nodes_of_size(capacities)


def _run(inputs: ReplayInput, options: _Options, run_seconds: float) -> Replay:
    in_policy = inputs.policy.colocation.top.risk_percents
    wanted = [options.risk or percent or _DEFAULT_RISK_PERCENT for percent in in_policy]
    risk_percents = sorted({*_RISK_PERCENTS, *wanted})
    builder = TimelineBuilder(inputs, risk_percents)
    progress_bar("Replaying", builder.run(), builder.sample_count)
    timeline = builder.timeline()
    if not timeline.judged.any():
        gaps = f", and {inputs.samples_with_gaps:,} have gaps" if inputs.samples_with_gaps else ""
        raise BadInput(f"nothing to judge; an enabled node needs two samples within degrade_time_minutes{gaps}")
    judge = Judge(timeline, inputs.policy, run_seconds, amounts_of(options.batch_pod_size))
    with progress("Comparing settings"):
        return Comparison(inputs, timeline, judge, risk_percents).result(options.thresholds, wanted)


@click.command()
@click.argument("files", metavar="[FILE]...", type=FILE, nargs=-1)
@click.option("--config", type=FILE, help="The policy. Default: the default batch strategy.")
@click.option("--nodes", "nodes_file", type=FILE, help="The recorded nodes, from `kubectl get nodes -o json`.")
@click.option(
    "--node-size", metavar="CPU,MEMORY", type=_size, help=f"One size for all. For series: {_SERIES_NODE_SIZE}."
)
@click.option("--pod-size", metavar="CPU,MEMORY", type=_size, default="4,16Gi", help="A series' request and its 100%.")
@click.option("--system-use", metavar="CPU,MEMORY", type=_use, default="1,2Gi", help="Where none is recorded.")
@click.option(
    "--run-time",
    metavar="DURATION",
    type=parse_duration,
    help="How long a batch pod runs. Default: the policy's horizon, 1h.",
)
@click.option("--batch-pod-size", metavar="CPU,MEMORY", type=_size, default="2,8Gi", help="To count evictions by.")
@click.option(
    "--thresholds", metavar="P,P,...", type=_thresholds, default=_DEFAULT_THRESHOLDS, help="Percentages to try."
)
@click.option(
    "--risk", metavar="PERCENT", type=_risk, help="The risk to recommend a setting for. Default: the policy's, or 0.1."
)
@click.option("--plot", "plot_file", type=FILE, help="Also draw the result, as .svg, .png or .pdf. Needs berthd[plot].")
@click.option("-o", "--output", type=click.Choice(("text", "json")), default="text")
@click.option("--prometheus", metavar="URL", help="Read the use from this Prometheus, in place of files.")
@click.option("--since", metavar="DURATION", type=_period, default="7d", help="How much of its history to read.")
@click.option("--until", metavar="RFC3339", type=parse_time, help="The end of that time. Default: now.")
@click.option("--step", metavar="DURATION", type=_period, default="5m", help="The time between two samples.")
@click.option("--selector", metavar="MATCHERS", help='Label matchers for every query, such as cluster="prod".')
@click.option("--token-file", type=FILE, help="A file with a bearer token for Prometheus.")
@click.option("--user", metavar="NAME", help="A user for basic authentication.")
@click.option("--password-file", type=FILE, help="A file with that user's password.")
@click.option("--header", metavar="'NAME: VALUE'", multiple=True, help="Another header, such as X-Scope-OrgID.")
@click.option("--certificate-authority", type=FILE, help="The CA of Prometheus's certificate.")
@click.option("--client-certificate", type=FILE, help="A certificate to sign in with.")
@click.option("--client-key", type=FILE, help="Its key, unless that is in the same file.")
def replay(**given: Any) -> None:
    """Try a batch policy on recorded usage, and recommend a setting.

    FILE is CSV with the columns time,node,pod,cpu,memory or job,day,step,cpu_pct,mem_pct, or saved answers of
    Prometheus's query_range. It may be gzipped. - is stdin.

    \b
    Examples:
      # What would last week have offered?
      berthd replay --prometheus http://localhost:9090 --since 7d
      # Compare risks and thresholds on a file, with a plot
      berthd replay usage.csv --node-size 32,128Gi --plot result.svg
    """
    options = _Options(**given)
    refuse_together(nodes=options.nodes_file, node_size=options.node_size)
    if bool(options.files) == bool(options.prometheus):
        raise BadInput("give either a FILE of recorded usage or --prometheus URL")
    if options.plot_file and not options.plot_file.lower().endswith((".svg", ".png", ".pdf")):
        raise BadInput(f"--plot: {quoted(options.plot_file)} must end in .svg, .png or .pdf")
    if options.plot_file and find_spec("matplotlib") is None:
        raise BadInput("--plot needs matplotlib; install berthd[plot]")
    policy = load_policy(options.config)
    for warning in policy.warnings:
        warn(warning)
    run_seconds = policy.colocation.top.prediction_horizon_seconds if options.run_time is None else options.run_time
    made_up: list[str] = []
    inputs = replay_input(*_recorded(options, made_up), replayed_policy(policy, run_seconds), options.system_use)
    if any("" not in sample for samples in inputs.samples.values() for sample in samples.values()):
        made_up.append(f"the system uses {format_size(options.system_use)} where that is not recorded (--system-use)")
    made_up.append(
        f"batch pods take every offer, use all of it and run for {format_duration(run_seconds)} (--run-time); "
        f"each has {format_size(options.batch_pod_size)} (--batch-pod-size)"
    )
    result = _run(inputs, options, run_seconds)
    if options.output == "json":
        print_document(msgspec.to_builtins(result) | {"madeUp": made_up}, "json")
    else:
        show_replay(result, inputs.policy, made_up)
    if options.plot_file:
        from berthd.cli.render.plot import save_plot

        try:
            save_plot(options.plot_file, result, [f"Made up: {note}." for note in made_up])
        except OSError as error:
            raise BadInput(f"--plot: {options.plot_file}: {error.strerror}") from None
