"""`berthd plan` with a change: the plan before it, the plan after it, and what differs."""

from collections.abc import Sequence

from msgspec.structs import asdict

from berthd.cli.local import Local
from berthd.cli.reading import manifests_at
from berthd.cli.render.terminal import progress
from berthd.cli.source import SourceOptions
from berthd.explain.differences import differences
from berthd.explain.plan import finish, offline_session, simulate
from berthd.explain.template_pods import WORKLOAD_KINDS, read_workload, stand_ins
from berthd.explain.what_if import Supposition
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.manifests import Manifest
from berthd.model.policy.load import load_policy
from berthd.model.replies.plans import (
    ChangedPlan,
)

MAX_ADDED_NODES = 5000


def plan_change(
    options: SourceOptions, drain: Sequence[str], add_node: Sequence[str], add: Sequence[str], compare: str | None
) -> ChangedPlan:
    """Plan with and without the change, and return the second plan with what differs from the first."""
    copies = [_copies(each) for each in add_node]
    other_policy = load_policy(compare) if compare else None
    added = [(path, manifests_at([path])) for path in add]
    source = Local(options)
    policy, now = other_policy or source.policy, source.now
    with progress("Planning with and without the change"):
        supposition = Supposition(source.facts, policy, now)
        for name, count in copies:
            supposition.copy_node(name, count)
        for name in drain:
            supposition.drain(name)
        for path, manifests in added:
            supposition.add(_with_stand_ins(path, manifests, now))
        facts = supposition.facts()
        before, after = finish(simulate(source.session())), finish(simulate(offline_session(facts, policy, now)))
        changed = differences((source.facts, before), (facts, after))
    return ChangedPlan(**asdict(after), differences=changed, notes=list(supposition.notes))


def _copies(text: str) -> tuple[str, int]:
    name, sign, count = text.partition("=")
    if sign and not (count.isascii() and count.isdigit() and len(count) < 9 and 1 <= int(count) <= MAX_ADDED_NODES):
        raise BadInput(f"--add-node: {quoted(text)} is not NODE or NODE=COUNT, with a count of 1 to {MAX_ADDED_NODES}")
    return name, int(count or 1)


def _with_stand_ins(path: str, manifests: list[Manifest], now: float) -> list[Manifest]:
    usable = []
    for manifest in manifests:
        workload = read_workload(manifest)
        usable += stand_ins(manifest, workload, now) if workload else [manifest] * bool(manifest.kind)
    if not usable:
        raise BadInput(f"{path}: nothing in it bears on a plan; give a {', '.join(WORKLOAD_KINDS)}, Pod or Node")
    return usable
