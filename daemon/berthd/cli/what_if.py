"""Plans with and without a change, for the what-if options of `berthd plan`."""

from collections.abc import Sequence

from msgspec.structs import asdict

from berthd.cli.local import Local
from berthd.cli.reading import expand, manifests_at
from berthd.cli.render.terminal import progress, warn
from berthd.cli.source import SourceOptions
from berthd.decide.preemption.planning import too_young
from berthd.decide.queues.demand import misspelt_resources
from berthd.explain.differences import differences
from berthd.explain.plan import finish, offline_session, simulate
from berthd.explain.template_pods import workload_kind
from berthd.explain.verdicts import judge
from berthd.explain.what_if import Supposition
from berthd.explain.workload_kinds import WORKLOAD_KINDS
from berthd.model.formats.errors import BadInput, quoted
from berthd.model.formats.manifests import Manifest
from berthd.model.policy.load import load_policy
from berthd.model.replies.plans import ChangedPlan

MAX_ADDED_NODES = 5000


def plan_change(
    options: SourceOptions, drain: Sequence[str], add_node: Sequence[str], add: Sequence[str], compare: str | None
) -> ChangedPlan:
    """Plan with and without the change, and return the second plan with what differs from the first."""
    copies = [_copies(text) for text in add_node]
    other_policy = load_policy(compare) if compare else None
    added = [manifest for path in add for manifest in _addable(path)]
    source = Local(options)
    policy, now = other_policy or source.policy, source.now
    workloads = [expand(manifest, kind, now) for manifest in added if (kind := workload_kind(manifest))]
    objects = [manifest for manifest in added if not workload_kind(manifest)]
    with progress("Planning with and without the change"):
        supposition = Supposition(source.facts, policy, now)
        for name, count in copies:
            supposition.copy_node(name, count)
        for name in drain:
            supposition.drain(name)
        supposition.add([*objects, *(made for workload in workloads for made in (*workload.others, *workload.pods))])
        facts = supposition.facts()
        old, new = source.session(), offline_session(facts, policy, now)
        # The pods that a change creates are young, and their queue's delay would hide the preemptions that follow.
        before, after = (finish(simulate(session.fork(), skips_delays=True)) for session in (old, new))
        changed = differences((old, before), (new, after))
        for entry in after.preemptions:
            if (pod := new.snapshot.pod(entry.pod)) and (young := too_young(new, pod)):
                supposition.notes[f"some pods preempt only after their queue's delay of {young.figures()}"] = None
        verdicts = [judge(workload, facts, after, policy, now) for workload in workloads]
    for mistake in misspelt_resources(new):
        warn(mistake)
    return ChangedPlan(**asdict(after), workloads=verdicts, differences=changed, notes=list(supposition.notes))


def _copies(text: str) -> tuple[str, int]:
    name, sign, count = text.partition("=")
    if sign and not (count.isascii() and count.isdigit() and len(count) < 9 and 1 <= int(count) <= MAX_ADDED_NODES):
        raise BadInput(f"--add-node: {quoted(text)} is not NODE or NODE=COUNT, with a count of 1 to {MAX_ADDED_NODES}")
    return name, int(count or 1)


def _addable(path: str) -> list[Manifest]:
    manifests = manifests_at([path])
    if not any(manifest.kind or workload_kind(manifest) for manifest in manifests):
        kinds = ", ".join(dict.fromkeys(name for _, name in WORKLOAD_KINDS))
        raise BadInput(f"{path}: nothing in it bears on a plan; give a Pod, a Node or one of {kinds}")
    return manifests
