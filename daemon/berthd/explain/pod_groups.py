"""Lists the gangs, and explains why one of them waits."""

from collections.abc import Generator, Mapping

from berthd.decide.filters.reserved import is_beneficiary
from berthd.decide.gangs.demand import demand_for_one
from berthd.decide.gangs.members import Gang, gang_named, gang_names, observed_members
from berthd.decide.gangs.refusals import GangDoesNotFit, NoPodGroup
from berthd.decide.placement.cycle import Waiting
from berthd.decide.placement.domains import levels_for, occupied_domain
from berthd.decide.placement.reservations import Patience, loan_of, plan_reservation
from berthd.decide.queues.membership import membership
from berthd.decide.refusal import Refusal
from berthd.explain.answer import not_found, time_or_none
from berthd.explain.node import requests_of
from berthd.explain.plan import place_pending, reservation_entry
from berthd.explain.query import Query
from berthd.model.groups import VOLCANO_GROUPS, GroupName, PodGroup
from berthd.model.pod import Pod
from berthd.model.replies.pod_groups import DomainRow, MemberRow, PodGroupExplanation, PodGroupList, PodGroupRow
from berthd.state.session import Session

_STATES = ("broken", "reserved", "preempting", "waiting", "placeable", "no pods", "running", "finished")


class _Verdicts:
    """What the scheduler last said of the pending pods or, where none runs, what it would say."""

    def __init__(self, session: Session, waiting: Mapping[str, Waiting] | None) -> None:
        self._session, self._waiting, self.lent = session, waiting, session.lent
        self.nodes: dict[str, str] = {}

    def work_out(self) -> Generator[None, None, None]:
        if self._waiting is None:
            fork = self._session.fork()
            placed, refused = yield from place_pending(fork)
            self._waiting, self.lent = {waiting.pod.uid: waiting for waiting in refused}, fork.lent
            self.nodes = {pod.uid: pod.node for pod in placed}
        for placeholder in self.lent.placeholders if self.lent else ():
            self.nodes[placeholder.reserved_for] = placeholder.node

    def refusal_of(self, pending: list[Pod]) -> Refusal | None:
        return next((found.refusal for pod in pending if (found := (self._waiting or {}).get(pod.uid))), None)


def _gang(session: Session, name: GroupName) -> Gang:
    """Return the gang, or an empty one if its pods name a PodGroup that does not exist."""
    return gang_named(session, name) or Gang(name, PodGroup(name[1], min_member=1), [])


def _row(session: Session, name: GroupName, gang: Gang, verdicts: _Verdicts) -> PodGroupRow:
    group, pending, members, lent = gang.group, gang.pending(session), list(gang.observed(session)), verdicts.lent
    refusal = verdicts.refusal_of(pending)
    is_reserved = lent is not None and bool(pending) and is_beneficiary(session, lent, pending[0])
    if gang.placed and gang.is_complete(session):
        state = "running"
    elif pending and refusal is None and not is_reserved:
        state = "placeable"
    elif gang.placed:
        state = "broken"
    elif any(pod.uid in session.snapshot.reservations for pod in pending):
        state = "preempting"
    elif pending:
        state = "reserved" if is_reserved else "waiting"
    elif members and all(pod.finished for pod in members):
        state = "finished"
    else:
        state = "waiting" if members else "no pods"
    why = str(refusal) if refusal else group.status.unschedulable if state in ("no pods", "waiting") else ""
    if state == "broken" and not why:
        why = f"it needs {group.members_short(gang.counted(session))} more members, and none is pending"
    queues = membership(session)
    queue = queues.of(members[0]) if members else queues.of_group(group) if name[0] is VOLCANO_GROUPS else None
    return PodGroupRow(
        name[1],
        name[0].id,
        state,
        group.phase,
        0 if isinstance(refusal, NoPodGroup) else group.min_member,
        len(gang.placed),
        len(pending),
        queue.path if queue else None,
        time_or_none(group.created_at),
        why,
        time_or_none(lent.starts_at) if lent and is_reserved else None,
    )


def list_pod_groups(
    session: Session, waiting: Mapping[str, Waiting] | None, query: Query, limit: int | None = None
) -> Generator[None, None, PodGroupList]:
    """`waiting` has the scheduler's refusals by uid; without it they are worked out."""
    verdicts, rows = _Verdicts(session, waiting), []
    yield from verdicts.work_out()
    for name in gang_names(session):
        if query.wants_key(name[1]):
            rows.append(_row(session, name, _gang(session, name), verdicts))
        yield
    rows.sort(key=lambda row: (_STATES.index(row.state), row.name, row.kind))
    return PodGroupList(rows[:limit], len(rows))


def explain_pod_group(
    session: Session, waiting: Mapping[str, Waiting] | None, key: str
) -> Generator[None, None, PodGroupExplanation]:
    """Explain the gang of that `namespace/name`. Of several kinds with that name, the one with most pods is meant."""
    names = gang_names(session)
    matching = sorted((name for name in names if name[1] == key), key=lambda name: name[0].id)
    if not matching:
        raise not_found("PodGroup", key, (name[1] for name in names))
    name, verdicts = max(matching, key=lambda name: len(observed_members(session, name))), _Verdicts(session, waiting)
    yield from verdicts.work_out()
    gang = _gang(session, name)
    row, pending, lent = _row(session, name, gang, verdicts), gang.pending(session), verdicts.lent
    refusal = verdicts.refusal_of(pending)
    no_fit = refusal if isinstance(refusal, GangDoesNotFit) else None
    is_reserved = lent is not None and bool(pending) and is_beneficiary(session, lent, pending[0])
    earliest_start = None
    if no_fit and no_fit.resolvable_by_preemption and not is_reserved:
        transaction = yield from plan_reservation(session, pending[0], Patience.DEADLINES, 0)
        earliest_start = loan_of(transaction).starts_at if transaction else None
    members = sorted(gang.observed(session), key=lambda pod: (bool(pod.node), len(pod.key), pod.key))
    placed_on = verdicts.nodes | {pod.uid: pod.node for pod in gang.placed}
    return PodGroupExplanation(
        row,
        dict(gang.group.min_resources),
        *_topology(session, gang, [*pending, *gang.placed]),
        [_member(gang.group, pod, placed_on) for pod in members],
        [DomainRow(domain.domain, domain.fitting, domain.lacks) for domain in no_fit.domains] if no_fit else [],
        no_fit.domain_count if no_fit else 0,
        no_fit is not None and no_fit.never_fits,
        reservation_entry(lent) if lent and is_reserved else None,
        time_or_none(earliest_start),
    )


def _member(group: PodGroup, pod: Pod, placed_on: Mapping[str, str]) -> MemberRow:
    node = pod.node or placed_on.get(pod.uid) or pod.nominated_node
    state = "Terminating" if pod.terminating else pod.phase
    return MemberRow(pod.key, group.task_of(pod), state, node, requests_of(pod))


def _topology(session: Session, gang: Gang, members: list[Pod]) -> tuple[str, str]:
    """Return the gang's topology rule in words, and the narrowest domain that has all its placed members."""
    rule = demand_for_one(session, gang, members[0]).topology if members else gang.group.topology
    levels, table = levels_for(session, rule), session.table
    words = [f"requires one {levels.widest.name}"] if levels.is_required else []
    words += [f"prefers one {level.name}" for level in levels.preferred[:1]]
    words += [f"subgroups {policy.name} of {policy.size}" for policy in gang.group.subgroup_policies]
    rows = [table.rows[pod.node] for pod in gang.placed]
    for level in (*levels.preferred, levels.widest) if rows and rule else ():
        if (code := occupied_domain(table, level, gang.placed)) and (level.codes[rows] == code).all():
            return ", ".join(words), level.domain_names[code]
    return ", ".join(words), ""
