"""Explains one queue: how its share comes about, what it lends or borrows, and who would be reclaimed first."""

import heapq
from collections import Counter
from collections.abc import Generator, Iterator
from math import isnan

import numpy as np
from msgspec.structs import replace

from berthd.decide.eviction.protections import why_protected
from berthd.decide.eviction.victim_index import victim_index_of
from berthd.decide.preemption.candidates import opts_out
from berthd.decide.queues.membership import membership
from berthd.decide.queues.order import in_turn, lanes_of, urgency
from berthd.decide.queues.shares import LimitKind, Shares, history_of, shares_of
from berthd.decide.queues.usage import QueueAmounts, usage_of
from berthd.decide.steps import Cause
from berthd.explain.answer import not_found
from berthd.explain.preemptions import explain_preemption
from berthd.explain.queues import QueueSurvey
from berthd.model.formats.quantity import CPU, MEMORY, POD_COUNT, format_amount
from berthd.model.pausing import checkpoint
from berthd.model.pod import Pod
from berthd.model.queues.objects import ObjectTree
from berthd.model.queues.tree import Queue, QueueTree
from berthd.model.replies.pods import VictimReport
from berthd.model.replies.queues import QueueExplanation, QueueLoan, ResourceShare
from berthd.state.session import Session

_VICTIMS_LISTED = 5


def explain_queue(session: Session, name: str) -> Generator[None, None, QueueExplanation]:
    """`name` is a path, the key of the queue's object, or the last part of a path if only one queue has it."""
    survey, tree = QueueSurvey(session), session.queues
    if tree is None:
        raise not_found("queue", name, ())
    queue, shares = _find(tree, survey.queues, name), shares_of(session)
    report = survey.report(queue)
    named = {*report.demand, *queue.entitlement, *queue.settings.maximum}
    if POD_COUNT not in {*queue.entitlement, *queue.settings.maximum}:
        named.discard(POD_COUNT)
    resources = sorted(named or {CPU, MEMORY}, key=lambda resource: (resource not in (CPU, MEMORY), resource))
    yield
    loans = [
        (resource, lender, borrower, amount)
        for resource in resources
        for lender, borrower, amount in _loans(session, survey.queues, resource)
        if (queue in lender.lineage) != (queue in borrower.lineage)
    ]
    borrowers = {borrower for _, _, borrower, _ in loans}
    next_pod = _next_pod(session, queue)
    preemption = (yield from explain_preemption(session, next_pod)) if next_pod else None
    if preemption and preemption.spared and not preemption.victims:
        reasons = Counter(spared.why for spared in preemption.spared).most_common(2)
        figures = "; ".join(f"{count} spared: {why}" for why, count in reasons)
        preemption = replace(preemption, why=f"{preemption.why} ({figures})")
    return QueueExplanation(
        report,
        rules=list(_rules(session, tree, queue)),
        resources=[_resource_share(session, shares, queue, resource, report.demand) for resource in resources],
        loans=[QueueLoan(resource, amount, lender.path, borrower.path) for resource, lender, borrower, amount in loans],
        first_victims=(yield from _first_victims(session, tree, borrowers)),
        next_pod=next_pod.key if next_pod else "",
        preemption=preemption,
    )


def _find(tree: QueueTree, queues: dict[str, Queue], name: str) -> Queue:
    if found := queues.get(name.lower()) or (tree.by_key.get(name) if isinstance(tree, ObjectTree) else None):
        return found
    ending = [path for path in queues if path.endswith(f".{name.lower()}")]
    if len(ending) != 1:
        raise not_found("queue", name if name.startswith("root") else f"root.{name}", queues)
    return queues[ending[0]]


def _rules(session: Session, tree: QueueTree, queue: Queue) -> Iterator[str]:
    settings = queue.settings
    if queue.closed_by:
        yield f"It takes no new pods: queue {queue.closed_by.path} {queue.closed_by.settings.closed}."
    if settings.rank:
        yield f"It has the priority {settings.rank} among queues: higher ones are served first and reclaimed last."
    if settings.capped:
        yield "Its pods are not placed above its share."
    if not settings.lends:
        yield "Its guarantee is not lent while it is idle."
    if queue.is_outside_shares:
        yield "What it uses is deducted from the cluster before the other queues divide it."
    if not (tree.preempts and session.policy.preemption.enable):
        yield "Preemption is switched off, so shares are reached only as pods end."
        return
    if not tree.reclaims:
        yield "No queue reclaims from another, so shares are reached only as pods end."
    elif queue.guarantor:
        victims = "whatever their priority" if settings.reclaims_any_priority else "up to its own pod's priority"
        yield f"It reclaims pods of queues above their share, {victims}."
    if settings.preempts_within:
        yield "Its pods may preempt its own pods of lower priority."
    if queue.is_shielded or not queue.is_reclaimable:
        yield "Its pods are never victims." if queue.is_shielded else "Other queues may not reclaim from it."


def _resource_share(
    session: Session, shares: Shares, queue: Queue, resource: str, demand: dict[str, int]
) -> ResourceShare:
    settings, history = queue.settings, history_of(session)
    is_weighted = resource in shares.weighted(queue)
    pool = _pool(shares, queue.parent, resource) if queue.parent else shares.total.get(resource, 0)
    own_limits = [limit for limit in shares.limits(queue) if (limit.queue, limit.resource) == (queue, resource)]
    past_use = history.average_use.get(queue.path, {}).get(resource, 0) if history else None
    return ResourceShare(
        resource,
        used=usage_of(session).charged.of(queue, resource),
        demand=demand.get(resource, 0),
        guaranteed=settings.guaranteed.get(resource),
        base=settings.base.get(resource),
        weight=settings.weight_in(resource) if is_weighted else None,
        past_use=None if past_use is None else round(past_use),
        maximum=settings.maximum.get(resource),
        ceiling=next((limit.amount for limit in own_limits if limit.kind is LimitKind.CEILING), None),
        pool=pool,
        share=shares.of(queue).get(resource) if queue.parent else pool,
        why=_why_weighted(shares, queue, resource) if is_weighted else _why_fixed(queue, resource),
    )


def _pool(shares: Shares, parent: Queue, resource: str) -> int | None:
    return shares.of(parent).get(resource) if parent.parent else shares.total.get(resource, 0)


def _why_fixed(queue: Queue, resource: str) -> str:
    if queue.parent is None:
        return "the nodes' allocatable, less what pods outside the queues use"
    if resource not in queue.entitlement:
        guarantor = queue.guarantor
        shared = guarantor is not None and guarantor is not queue
        return f"it has none of its own, and draws on {guarantor.path}" if guarantor and shared else "it has none"
    is_guarantee = queue.entitlement[resource] == queue.settings.guaranteed.get(resource)
    return "its guarantee" if is_guarantee else "what it deserves"


def _why_weighted(shares: Shares, queue: Queue, resource: str) -> str:
    """Name the bound that decides the share, or show the sum in which its weight does."""
    table, division = shares.table, shares.division
    assert table and division and queue.parent
    row, column, share = table.rows[queue.path], table.columns[resource], shares.of(queue)[resource]
    demand, wanted, weight = (figures[row, column] for figures in (division.demand, division.wanted, division.weight))
    if share >= wanted:
        if wanted == demand:
            return "all that it demands"
        if wanted > demand:
            return "a guarantee that is kept while it is idle"
        return "its maximum" if wanted == queue.settings.maximum.get(resource) else "all that its children may use"
    floor, base = queue.settings.guaranteed.get(resource, 0), queue.settings.base.get(resource, 0)
    if floor and share == floor:
        return "its guarantee, which is no less than its weight would give it"
    siblings = (table.terms.parents == table.rows[queue.parent.path]) & (np.arange(len(table.queues)) > 0)
    promised = np.maximum(table.terms.floor, table.terms.base)[siblings, column].sum()
    pool = _pool(shares, queue.parent, resource) or 0
    if promised > pool:
        given, room = format_amount(resource, int(promised)), format_amount(resource, pool)
        return f"guarantees shrink in proportion, since it and its siblings have {given} of them and {room} to divide"
    got = division.share[:, column]
    is_rising = siblings & (got < division.wanted[:, column]) & (got > table.terms.floor[:, column])
    if isnan(weight) or not weight or not is_rising[row]:
        return "its weight gives it nothing" if not weight else "nothing is left beside its siblings' guarantees"
    divided = format_amount(resource, round((got - table.terms.base[:, column])[is_rising].sum()))
    part = f"{weight / division.weight[is_rising, column].sum():.1%}".replace(".0%", "%")
    given_weight = queue.settings.weight_in(resource) or 1
    lowered = f" (which past use lowers by {1 - weight / given_weight:.0%})" if weight < 0.995 * given_weight else ""
    start = f"its guarantee of {format_amount(resource, base)}, and " if base else ""
    count = int(is_rising.sum())
    if count == 1:
        return f"{start}the {divided} that its siblings leave"
    return f"{start}by its weight{lowered} {part} of the {divided} left for the {count} queues that want more"


def _loans(session: Session, queues: dict[str, Queue], resource: str) -> Iterator[tuple[Queue, Queue, int]]:
    """Match unused shares and guarantees that are not free with the use of others above theirs, largest first.

    Room is interchangeable, so this is bookkeeping: a lender may reclaim from any queue that is above its share.
    """
    shares, used = shares_of(session), usage_of(session).staying
    holders = _holders(shares, queues, resource)
    unused, above_share, above_fixed = [], [], []
    for queue in holders:
        checkpoint()
        in_use, fixed = used.of(queue, resource), queue.entitlement.get(resource, 0)
        share = shares.of(queue).get(resource, 0)
        unused.append((max(share, fixed) - in_use, queue))
        above_share.append((in_use - max(share, fixed), queue))
        above_fixed.append((min(in_use, share) - fixed if in_use >= share else 0, queue))
    borrowed = _largest_first(above_share) + _largest_first(above_fixed)
    lendable = _largest_first(unused)
    outstanding = sum(amount for amount, _ in lendable) - max(0, _free(shares, used, holders, resource))
    loans: dict[tuple[Queue, Queue], int] = {}
    borrowers, owed, borrower = iter(borrowed), 0, None
    for amount, lender in lendable:
        while amount > 0 and outstanding > 0:
            owed, borrower = (owed, borrower) if owed else next(borrowers, (0, None))
            if borrower is None:
                break
            lent = min(amount, owed, outstanding)
            loans[lender, borrower] = loans.get((lender, borrower), 0) + lent
            amount, owed, outstanding = amount - lent, owed - lent, outstanding - lent
    return ((lender, borrower, amount) for (lender, borrower), amount in loans.items())


def _holders(shares: Shares, queues: dict[str, Queue], resource: str) -> list[Queue]:
    """Return the lowest queues that have a share of the resource, and the leaves that lie under none of them."""
    sharing = {queue for queue in queues.values() if resource in shares.of(queue)}
    lowest = sharing - {ancestor for queue in sharing for ancestor in queue.lineage[1:]}
    others = (queue for queue in queues.values() if queue.is_leaf and lowest.isdisjoint(queue.lineage))
    return [queue for queue in (*lowest, *others) if not queue.is_outside_shares]


def _free(shares: Shares, used: QueueAmounts, holders: list[Queue], resource: str) -> int:
    in_use = sum(used.of(queue, resource) for queue in holders)
    return shares.total.get(resource, 0) - in_use


def _largest_first(amounts: list[tuple[int, Queue]]) -> list[tuple[int, Queue]]:
    return sorted((pair for pair in amounts if pair[0] > 0), key=lambda pair: (-pair[0], pair[1].path))


def _next_pod(session: Session, queue: Queue) -> Pod | None:
    members, pending = membership(session), []
    for pod in session.snapshot.unplaced.values():
        checkpoint()
        if (leaf := members.of(pod)) and queue in leaf.lineage and not pod.shape.gates:
            pending.append(pod)
    return next(in_turn(session, lanes_of(session, sorted(pending, key=urgency))), None)


def _first_victims(
    session: Session, tree: QueueTree, borrowers: set[Queue]
) -> Generator[None, None, list[VictimReport]]:
    """List the borrowers' unprotected pods in the order of victims, whatever node a preemptor would need."""
    if not (borrowers and tree.preempts and tree.reclaims and session.policy.preemption.enable):
        return []
    index = yield from victim_index_of(session)
    # Where any queue has these rules, victims go by priority first; otherwise by age alone.
    by_priority = any(
        queue.settings.reclaims_any_priority or queue.settings.preempts_within for queue in tree.queues.values()
    )
    is_borrowing = [leaf.is_reclaimable and not borrowers.isdisjoint(leaf.lineage) for leaf in index.leaves]
    ranked = []
    for slot in np.array([*is_borrowing, False])[index.class_leaves[index.codes >> 1]].nonzero()[0].tolist():
        checkpoint()
        pod, code = index.pods[slot], int(index.codes[slot])
        if pod and not why_protected(session, Cause.QUEUE, pod):
            _, leaf, priority, priority_class, allows_preemption, *_ = index.class_of_number[code // 2]
            assert leaf
            is_opted_out = opts_out(session, allows_preemption, priority_class)
            rank = leaf.settings.rank, priority if by_priority else 0, is_opted_out, code % 2
            ranked.append(((rank, -pod.created_at), VictimReport(pod.key, pod.node, leaf.path, priority)))
    ranked.sort(key=lambda entry: entry[1].pod, reverse=True)  # as the search breaks ties
    return [victim for _, victim in heapq.nsmallest(_VICTIMS_LISTED, ranked, key=lambda entry: entry[0])]
