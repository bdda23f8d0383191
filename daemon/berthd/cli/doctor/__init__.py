"""`berthd doctor` reads a cluster, and says what stands in berthd's way. It writes nothing."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from berthd.cli.client import ClientOptions, DaemonClient, client_options
from berthd.cli.commands import FILE, output_option
from berthd.cli.doctor import access, nodes, settings
from berthd.cli.doctor.findings import INSTALL, Diagnosis, Finding, Severity, listing
from berthd.cli.installation import ConfigMapJson, Forbidden, Installation, find_installation, find_named
from berthd.cli.reading import chosen_cluster, default_kubeconfig, list_facts, on_cluster
from berthd.cli.render.figures import counted
from berthd.cli.render.terminal import Tone, Toned, print_document, progress, say
from berthd.cluster.port import Cluster
from berthd.explain.plan import offline_session
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.policy.load import load_policy, parse_policy
from berthd.model.policy.root import Policy

_POLICY = "policy"
_CHECKS = (nodes.DAEMON, _POLICY, access.CRDS, access.PERMISSIONS, nodes.AGENTS, nodes.SCHEDULERS, settings.SETTINGS)
_DEFAULT_ACCOUNT = "kube-system/berthd"
_SUBJECTS_SHOWN = 10
_TONES = {Severity.ERROR: Tone.BAD, Severity.WARNING: Tone.WARNING}


@click.command()
@click.option("--kubeconfig", type=FILE, help="The cluster; by default the policy's, $KUBECONFIG or ~/.kube/config.")
@click.option("--context", metavar="NAME", help="The kubeconfig's context.")
@click.option("--config", type=FILE, help="The policy; by default that of the cluster's Deployment of berthd.")
@click.option("--service-account", metavar="NAMESPACE/NAME", help="Whose rights to check; by default berthd's.")
@click.option("--strict", is_flag=True, help="Exit 1 for warnings and skipped checks too.")
@output_option
@client_options
def doctor(
    kubeconfig: str | None,
    context: str | None,
    config: str | None,
    service_account: str | None,
    strict: bool,
    output: str | None,
    **options: Any,
) -> int:
    """Check a cluster for what stands in berthd's way, and say what to do. It writes nothing, and exits 1 on an error.

    It asks a daemon, for its problems and for which agents report, only if --server names one.

    \b
    Examples:
      # kubectl's current cluster, before or after the install
      berthd doctor
      # With the policy that you mean to use
      berthd doctor --config berthd.toml --context production
    """
    if service_account and not re.fullmatch(r"[a-z0-9-]+/[a-z0-9.-]+", service_account):
        raise BadInput(f"--service-account: {quoted(service_account)} is not NAMESPACE/NAME")
    policy = load_policy(config)
    if not (kubeconfig or policy.cluster.kubeconfig):
        kubeconfig = default_kubeconfig(context or "")
    elif not (kubeconfig or context or service_account):
        service_account = ""  # these are the daemon's own credentials
    client = DaemonClient(ClientOptions(**options)) if options["server"] else None
    with progress("Reading the cluster"), TemporaryDirectory(prefix="berthd-") as folder:
        examination = _Examination(policy, service_account, client, Path(folder))
        diagnosis = on_cluster(chosen_cluster(kubeconfig, context, policy.cluster), examination.run)
    if output in ("json", "yaml"):
        print_document(diagnosis, output)
    else:
        _show(diagnosis, None if output == "wide" else _SUBJECTS_SHOWN)
    failing = (Severity.ERROR, Severity.WARNING, Severity.SKIPPED) if strict else (Severity.ERROR,)
    return 1 if any(finding.severity in failing for finding in diagnosis.findings) else 0


class _Examination:
    def __init__(self, policy: Policy, account: str | None, client: DaemonClient | None, folder: Path) -> None:
        self._policy, self._account, self._client, self._folder = policy, account, client, folder
        self._installation: Installation | None = None
        self._running_policy = policy
        """The one whose Lease and clients need rights. The chart sets those, so an installed policy comes first."""
        self._findings: list[Finding] = []

    async def run(self, cluster: Cluster) -> Diagnosis:
        await self._check_installation(cluster)
        policy, installation, findings = self._policy, self._installation, self._findings
        warnings = (warning.replace(f"{self._folder}/", "") for warning in policy.warnings)
        findings += listing(_POLICY, Severity.WARNING, "The policy has warnings", "see docs/policy.md", warnings)
        with self._checking(access.CRDS):
            findings += await access.check_crds(cluster)
        with self._checking(access.PERMISSIONS):
            await self._check_permissions(cluster)
        with self._checking(nodes.SCHEDULERS):
            is_acting = installation is not None and not installation.is_dry_run
            findings += await nodes.check_scheduler_names(cluster, policy.scheduler.names, is_acting)
        with self._checking(settings.SETTINGS):
            findings += await settings.check_config_maps(cluster, policy, self._folder)
        with self._checking(nodes.AGENTS, nodes.SCHEDULERS, settings.SETTINGS):
            session = offline_session(await list_facts(cluster, time.time()), policy, time.time())
            findings += nodes.check_shared_nodes(session, installation) + settings.check_pods(session)
            with self._checking(nodes.AGENTS):
                findings += await nodes.check_agents(cluster, session, installation, self._client)
            with self._checking(settings.SETTINGS):
                findings += await settings.check_queue_objects(cluster, session)
        findings.sort(key=lambda finding: (list(Severity).index(finding.severity), _CHECKS.index(finding.check)))
        faulty = {finding.check for finding in findings if finding.severity is not Severity.NOTE}
        unmade = set() if installation or self._client else {nodes.DAEMON}
        unmade |= set() if policy.path else {_POLICY}
        return Diagnosis(findings, [check for check in _CHECKS if check not in faulty | unmade])

    async def _check_installation(self, cluster: Cluster) -> None:
        try:
            self._installation = await find_installation(cluster)
        except Forbidden as error:  # any other failure means that the cluster cannot be read at all
            self._skip(nodes.DAEMON, error)
        if self._installation:
            self._findings += nodes.check_replicas(self._installation)
            try:
                self._running_policy = load_policy(self._installation.save_policy(self._folder))
                self._policy = self._policy if self._policy.path else self._running_policy
            except BadInput as error:
                self._running_policy = parse_policy("[election]\nenable = false")  # its Lease is not known
                problem = f"The installed policy does not load: {str(error).replace(f'{self._folder}/', '')}"
                advice = "mend it and upgrade, since no new replica can start"
                self._findings.append(Finding(_POLICY, Severity.ERROR, problem, advice))
        if self._client:
            with self._checking(nodes.DAEMON):
                self._findings += nodes.check_status(self._client)

    async def _check_permissions(self, cluster: Cluster) -> None:
        account, installation = self._account, self._installation
        if account is None:
            account = installation.service_account if installation else _DEFAULT_ACCOUNT
        namespace, _, name = account.partition("/")
        if account and not await find_named(cluster, "v1", "serviceaccounts", ConfigMapJson, name, namespace):
            problem = f"berthd is not installed: there is no service account {account}"
            advice = f"{INSTALL}, or for systemd: kubectl apply -f config/rbac.yaml"
            self._findings.append(Finding(access.PERMISSIONS, Severity.ERROR, problem, advice))
        else:
            self._findings += await access.check_permissions(cluster, account, self._running_policy, installation)

    @contextmanager
    def _checking(self, *checks: str) -> Iterator[None]:
        """Let the other checks go on if these cannot be made."""
        try:
            yield
        except BadInput as error:
            for check in checks:
                self._skip(check, error)

    def _skip(self, check: str, error: BadInput) -> None:
        is_forbidden = isinstance(error, Forbidden) or " 403: " in str(error)
        advice = "use an administrator's --kubeconfig" if is_forbidden else "mend that, and run this again"
        self._findings.append(Finding(check, Severity.SKIPPED, f"The check of {check} failed: {error}", advice))


def _show(diagnosis: Diagnosis, limit: int | None) -> None:
    for finding in diagnosis.findings:
        colon = ":" if finding.subjects else "."
        say(Toned(f"{finding.severity.value}: {finding.problem}{colon}", _TONES.get(finding.severity, Tone.PLAIN)))
        for subject in finding.subjects[:limit]:
            say(f"- {subject}", 2)
        if limit and len(finding.subjects) > limit:
            say(Toned(f"and {len(finding.subjects) - limit:,} more; -o wide lists all", Tone.FAINT), 2)
        say(f"To do: {finding.advice}", 2)
        print()
    if diagnosis.passed:
        say(Toned(f"In order: {', '.join(diagnosis.passed)}.", Tone.GOOD))
    severities = [finding.severity for finding in diagnosis.findings]
    counts = [counted(severities.count(severity), severity.value) for severity in (Severity.ERROR, Severity.WARNING)]
    skipped = f", {counted(count, 'skipped check')}" if (count := severities.count(Severity.SKIPPED)) else ""
    say(f"{', '.join(counts)}{skipped}.")
