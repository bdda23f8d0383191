"""Checks the daemon's replicas, the agents, and which other schedulers use berthd's nodes."""

from collections import defaultdict
from collections.abc import Iterable

from berthd.cli.client import DaemonClient, path_of
from berthd.cli.doctor.findings import Finding, Severity, listing
from berthd.cli.installation import DeploymentJson, Installation, OwnPod, find_named, own_pods
from berthd.cluster.port import Cluster
from berthd.decide.shared_nodes import other_schedulers
from berthd.model.formats.times import format_duration
from berthd.model.node import NAMESPACES
from berthd.model.replies.nodes import NodeList
from berthd.model.replies.status import Status
from berthd.state.session import Session

DAEMON, AGENTS, SCHEDULERS = "daemon", "agents", "other schedulers"

_SCHEDULERS_BY_DEPLOYMENT = {
    "volcano-scheduler": "volcano",
    "koord-scheduler": "koord-scheduler",
    "yunikorn-scheduler": "yunikorn",
}
_IMAGE_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_WITHOUT_REPORTS = "so they offer no batch capacity, and their NUMA zones may be unknown"


def _advice_for(pods: Iterable[OwnPod], installation: Installation, name: str) -> str:
    if any(pod.why_not_ready in _IMAGE_REASONS for pod in pods):
        return f"nodes cannot pull {installation.image}: push config/deploy/Containerfile's image, and name it"
    return f"kubectl -n {installation.namespace} describe pods -l app.kubernetes.io/name={name}"


def check_replicas(installation: Installation) -> list[Finding]:
    unready = [f"{pod.metadata.name} ({pod.why_not_ready})" for pod in installation.replicas if pod.why_not_ready]
    advice, findings = _advice_for(installation.replicas, installation, "berthd"), []
    if len(unready) == len(installation.replicas):
        problem = f"No replica of {installation.namespace}/berthd is ready"
        advice = advice if unready else f"kubectl -n {installation.namespace} describe deployment berthd"
        findings.append(Finding(DAEMON, Severity.ERROR, problem, advice, tuple(unready)))
    else:
        findings += listing(DAEMON, Severity.WARNING, "These replicas are not ready", advice, unready)
    if installation.is_dry_run:
        problem = "berthd is a dry run, so the pods that name it stay pending"
        advice = "to let it act, set the chart's dryRun to false, or remove the component deploy/dry-run"
        findings.append(Finding(DAEMON, Severity.NOTE, problem, advice))
    return findings


def check_status(client: DaemonClient) -> list[Finding]:
    problems = client.get(path_of("status"), Status).problems
    return listing(DAEMON, Severity.WARNING, "The daemon reports problems", "see docs/runbook.md", problems)


async def check_agents(
    cluster: Cluster, session: Session, installation: Installation | None, client: DaemonClient | None
) -> list[Finding]:
    """Agents push their reports, so only a daemon knows whether one that runs also reports."""
    policy = session.policy
    states = {
        state.node.name: state
        for state in session.states
        if policy.manages(state.node) and state.node.labels.get("kubernetes.io/os", "linux") == "linux"
    }
    pods = await own_pods(cluster, installation.namespace, "berthd-agent") if installation else []
    agents = {pod.spec.node_name: pod for pod in pods if pod.spec.node_name in states}
    # A koordlet writes its reports as NodeMetric objects.
    ages = {
        name: session.now - state.usage.updated_at
        for name, state in states.items()
        if state.usage and state.usage.updated_at
    }
    reporting = {name for name, age in ages.items() if age <= policy.load_aware.max_report_age}
    if client:
        rows = client.get(path_of("nodes"), NodeList).items
        reporting = {row.name for row in rows if row.cpu_milli.used is not None}
    silent = states.keys() - reporting
    unready = {name: agents[name] for name in silent & agents.keys() if agents[name].why_not_ready}
    running, stale = (silent & agents.keys()) - unready.keys(), (silent & ages.keys()) - agents.keys()
    absent = silent - agents.keys() - stale

    def warning(problem: str, advice: str, subjects: Iterable[str]) -> list[Finding]:
        return listing(AGENTS, Severity.WARNING, problem, advice, subjects)

    old_reports = (f"{name} ({format_duration(round(ages[name]))} old)" for name in stale)
    findings = warning(f"These nodes' NodeMetrics are stale, {_WITHOUT_REPORTS}", "check their koordlets", old_reports)
    if installation:
        findings += warning(
            f"These nodes have no agent, {_WITHOUT_REPORTS}", _why_absent(session, installation), absent
        )
        advice = _advice_for(unready.values(), installation, "berthd-agent")
        subjects = (f"{name} ({pod.why_not_ready})" for name, pod in unready.items())
        findings += warning(f"These nodes' agents are not ready, {_WITHOUT_REPORTS}", advice, subjects)
        images = {name: pod.spec.containers[0].image for name, pod in agents.items()}
        outdated = (f"{name} ({image})" for name, image in images.items() if image != installation.image)
        advice = f"kubectl -n {installation.namespace} rollout status daemonset/berthd-agent"
        findings += warning(
            f"These nodes' agents do not run the daemon's image, {installation.image}", advice, outdated
        )
    unheard = running if installation else absent
    if client:
        problem = f"The daemon has no recent report from these nodes, {_WITHOUT_REPORTS}"
        return findings + warning(problem, "see that the agent runs there; its log says why it cannot push", unheard)
    problem = "Only the daemon knows whether these nodes' agents report"
    return findings + listing(
        AGENTS, Severity.SKIPPED, problem, "give --server, or run `kubectl berthd doctor`", unheard
    )


def _why_absent(session: Session, installation: Installation) -> str:
    namespace, label = (
        session.snapshot.objects(NAMESPACES).get(installation.namespace),
        "pod-security.kubernetes.io/enforce",
    )
    if namespace and namespace.labels.get(label, "privileged") != "privileged":
        return f"the agent mounts host paths: kubectl label --overwrite namespace {namespace.name} {label}=privileged"
    return f"kubectl -n {installation.namespace} describe daemonset berthd-agent"


def check_shared_nodes(session: Session, installation: Installation | None) -> list[Finding]:
    replicas = {pod.metadata.uid for pod in installation.replicas} if installation else set()
    nodes_by_scheduler: defaultdict[str, list[str]] = defaultdict(list)
    for state in session.states:
        if session.policy.manages(state.node):
            for uid in replicas & state.pods.keys():  # berthd cannot place itself
                state = state.without_pod(uid)
            for scheduler in other_schedulers(state, session.policy):
                nodes_by_scheduler[scheduler].append(state.node.name)
    advice = (
        "give berthd its own nodes, with `node_selector` under [cluster] and a taint, or let it place those pods too;"
        " see docs/workloads.md"
    )
    findings = []
    for scheduler, nodes in sorted(nodes_by_scheduler.items()):
        problem = f"{scheduler} has pods on these nodes too, and does not see the room that berthd holds there"
        findings += listing(SCHEDULERS, Severity.WARNING, problem, advice, nodes)
    return findings


async def check_scheduler_names(cluster: Cluster, names: tuple[str, ...], is_acting: bool) -> list[Finding]:
    """Find another scheduler that still runs under a name which the policy gives to berthd."""
    findings = []
    for deployment, name in _SCHEDULERS_BY_DEPLOYMENT.items():
        for found in (
            await find_named(cluster, "apps/v1", "deployments", DeploymentJson, deployment) if name in names else ()
        ):
            if found.status.ready_replicas:
                problem = f"The Deployment {found.metadata.key} runs, and the policy gives its name, {name}, to berthd"
                advice = f"kubectl -n {found.metadata.namespace} scale deployment {deployment} --replicas=0"
                advice = advice if is_acting else f"before berthd acts: {advice}"
                findings.append(Finding(SCHEDULERS, Severity.ERROR if is_acting else Severity.WARNING, problem, advice))
    return findings
