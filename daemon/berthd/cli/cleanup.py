"""`berthd cleanup` removes what berthd wrote to a cluster, and says what still depends on it."""

import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import anyio
import click
from msgspec.structs import replace

from berthd.cli.cleanup_survey import Removal, Survey, running_berthd, survey
from berthd.cli.commands import FILE
from berthd.cluster.kubernetes import connect
from berthd.cluster.port import Cluster, Verb
from berthd.model.formats.errors import BadInput, printable
from berthd.model.policy.base import FilePath
from berthd.model.policy.cluster import ClusterSection
from berthd.model.policy.load import load_policy
from berthd.model.policy.root import Policy

_PARALLEL_WRITES = 16
_ROUNDS = 3
"""A topology's exporter may get in between reading and writing."""
_LISTED = 50


@click.command()
@click.option("--config", type=FILE, help="The policy that berthd ran with.")
@click.option("--kubeconfig", type=FILE, help="Credentials to use instead of the policy's.")
@click.option("--context", metavar="NAME", help="The kubeconfig's context.")
@click.option("--dry-run", is_flag=True, help="Say what would be removed, and change nothing.")
def cleanup(config: str | None, kubeconfig: str | None, context: str | None, dry_run: bool) -> int:
    """Remove what berthd wrote to a cluster.

    \b
    Examples:
      # After stopping berthd
      berthd cleanup --config berthd.toml --kubeconfig ~/.kube/config
    """
    if config is None and kubeconfig is None:
        raise BadInput("name the cluster with --config (berthd's policy), --kubeconfig or both")
    policy = load_policy(config)
    section = policy.cluster
    if kubeconfig is not None:
        path = FilePath(Path(kubeconfig).absolute())
        section = ClusterSection(path, context or "", node_selector=section.node_selector)
    elif section.is_embedded:
        print("Nothing to remove: this policy names no cluster, and the embedded one ends with its daemon.")
        return 0
    elif context is not None:
        section = replace(section, context=context)
    return anyio.run(_clean, section, policy, dry_run)


async def _clean(section: ClusterSection, policy: Policy, dry_run: bool) -> int:
    async with connect(section) as cluster:
        if (why := await running_berthd(cluster, policy)) and not dry_run:
            print(f"berthd: {printable(why)}. Nothing was changed.", file=sys.stderr)
            return 1
        found = await survey(cluster, policy)
        if why:
            found.warnings.append(why)
        if dry_run:
            _report(found, Counter(removal.what for removal in found.removals), "Would remove", policy)
            return 0
        removed: Counter[str] = Counter()
        removals = found.removals
        for round_number in range(1, _ROUNDS + 1):
            failures, conflicts = await _remove(cluster, removals, removed, found.warnings)
            if not conflicts or round_number == _ROUNDS:
                break
            removals = (await survey(cluster, policy)).removals
    _report(found, removed, "Removed", policy, failed=bool(failures))
    _print_list("These could not be removed; cleanup is safe to repeat:", failures, to_stderr=True)
    return 1 if failures else 0


async def _remove(
    cluster: Cluster, removals: list[Removal], removed: Counter[str], warnings: list[str]
) -> tuple[list[str], bool]:
    """Send each object's removals in order, up to a failure. Return the failures, and whether any was a conflict."""
    by_subject: dict[str, list[Removal]] = {}
    for removal in removals:
        by_subject.setdefault(removal.subject, []).append(removal)
    waiting, failures, statuses = iter(by_subject.values()), [], set()

    async def work() -> None:
        for sequence in waiting:
            for removal in sequence:
                reply = await cluster.send(removal.request)
                if reply.ok:
                    removed[removal.what] += 1
                elif reply.status == 403 and removal.request.verb is Verb.DELETE:
                    # berthd's own account deletes no Lease, and one that nobody holds does no harm.
                    warnings.append(f"{removal.subject} is left, because these credentials may not delete it")
                elif reply.status != 404:
                    failures.append(f"{removal.subject}: {reply.message}")
                    statuses.add(reply.status)
                    break

    async with anyio.create_task_group() as tasks:
        for _ in range(_PARALLEL_WRITES):
            tasks.start_soon(work)
    return sorted(failures), 409 in statuses


def _print_list(heading: str, lines: Iterable[str], to_stderr: bool = False, limit: int | None = _LISTED) -> None:
    if ordered := sorted(lines):
        shown = [f"  {printable(line)}" for line in ordered[:limit]]
        more = [f"  and {len(ordered) - len(shown)} more"] if len(ordered) > len(shown) else []
        print("", heading, *shown, *more, sep="\n", file=sys.stderr if to_stderr else sys.stdout)


def _report(found: Survey, removed: Counter[str], verb: str, policy: Policy, failed: bool = False) -> None:
    for what, count in sorted(removed.items()):
        print(f"{verb} {what}: {count}")
    if not removed and not failed:
        print("Nothing to remove.")
    _print_list(
        "Warning: these pods request batch resources. Running ones go on, but no node offers room for new ones:",
        found.batch_pods,
    )
    _print_list(
        f"Warning: these workloads still name {' or '.join(policy.scheduler.names)} as their scheduler. Their new pods "
        "stay pending until you change them,\nor give kube-scheduler a profile of that name:",
        found.workloads,
        limit=None,
    )
    for warning in dict.fromkeys(found.warnings):
        print(f"\nWarning: {printable(warning)}")
