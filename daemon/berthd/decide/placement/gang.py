"""Places the members that a gang still needs, all of them or none, and says why when they do not fit."""

from collections.abc import Generator

import numpy as np
from msgspec import Struct

from berthd.decide.fit import fit_for
from berthd.decide.gangs.demand import Demand, Quorum, demand_for_one, demands_for, has_topology
from berthd.decide.gangs.members import Gang
from berthd.decide.gangs.packing import take_first
from berthd.decide.gangs.refusals import AboveQueueMaximum, DomainShortage, GangDoesNotFit, OutsideGangTopology
from berthd.decide.placeholders import held_room_of
from berthd.decide.placement.domains import domains, levels_for, occupied_domain
from berthd.decide.placement.gang_search import SEARCH_STEPS, GangSearch
from berthd.decide.placement.member_classes import MemberClasses
from berthd.decide.placement.min_resources import min_resources_refusal
from berthd.decide.placement.pod import place
from berthd.decide.placement.space import EmptySpace, Space
from berthd.decide.queues.quota import OverMaximum, quota_refusal
from berthd.decide.refusal import Refusal
from berthd.decide.steps import Reserve
from berthd.model.groups import PodGroup
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.table import Mask

SHORT_SEARCH_STEPS = SEARCH_STEPS // 10
"""For a search whose failure does not keep the gang waiting."""


class GangPlacement(Struct, frozen=True):
    members: list[Pod]
    """Each with its node. Those with `reserved_for` are slots for members that do not exist yet."""
    released: list[Pod]
    """The room that was held for the gang and that no member takes over."""


def give_up_held_room(space: Space, pods: list[Pod]) -> dict[str, Pod]:
    """Take the members' placeholders out of the session, so that the room counts as free. Returns them by member."""
    session, held = space.session, held_room_of(space.session, pods)
    for uid, placeholder in held.items():
        session.remove(placeholder)
        space.held_rows[uid] = session.table.rows[placeholder.node]
    return held


def reserve_step(group: PodGroup, member: Pod, expires_at: float, nominate: bool = False) -> Reserve:
    """Return the step that holds the member's room on its node: for the pod, or for its task group if it is a slot."""
    if not member.reserved_for:
        return Reserve(member.key, member.uid, member.node, expires_at, nominate=nominate)
    manifest = next(template.manifest for template in group.templates if template.task == group.task_of(member))
    return Reserve(member.key, member.uid, member.node, expires_at, manifest=manifest, beneficiary=member.reserved_for)


def place_gang(session: Session, gang: Gang, pending: list[Pod]) -> Generator[None, None, GangPlacement | Refusal]:
    """Charge the session for the members that the gang needs, or change nothing and say why they do not fit."""
    demands = demands_for(session, gang, pending)
    if isinstance(demands, Refusal):
        return demands
    space, mark = Space(session), session.mark()
    held = give_up_held_room(space, demands[0].flattened().pods)
    yield
    for demand in demands:
        search = GangSearch(space, gang.group, demand, SEARCH_STEPS if demand is demands[-1] else SHORT_SEARCH_STEPS)
        if (members := (yield from search.run())) is None:
            continue
        if short := min_resources_refusal(session, gang, members):
            session.undo(mark)
            return short
        nodes = {pod.uid: pod.node for pod in members if not pod.reserved_for}
        return GangPlacement(members, [room for uid, room in held.items() if nodes.get(uid) != room.node])
    refusal = yield from _why_not(space, gang, demands[-1], search)
    session.undo(mark)
    return refusal


def place_extra(session: Session, gang: Gang, pod: Pod) -> Pod | Refusal:
    """Place a member that its gang can do without, in the gang's domain and its subgroup's."""
    if refusal := quota_refusal(session, [pod]):
        return refusal
    if not has_topology(gang, pod):
        return place(session, pod)
    outer, table = demand_for_one(session, gang, pod), session.table
    inner = outer.subgroups[0] if outer.subgroups else Demand(outer.name, [pod], 1)
    outer_levels, inner_levels = (levels_for(session, demand.topology) for demand in (outer, inner))
    allowed = table.matching(gang.group.node_rule) if gang.group.node_rule else table.all_rows
    space = Space(session)
    with session.trial():
        give_up_held_room(space, [pod])
        classes = MemberClasses(space, gang.group, inner)
        candidates = [
            within
            for domain in domains(table, outer_levels, outer.placed, classes.ranking(allowed), allowed)
            for within in domains(table, inner_levels, inner.placed, classes.ranking(domain), domain)
        ]
    for within in candidates:
        if isinstance(placed := place(session, pod, within), Pod):
            return placed
    strictest = inner_levels if inner_levels.is_required else outer_levels
    return _refusal_of(session, gang, pod, strictest.widest.name if strictest.is_required else "")


def member_domains(session: Session, gang: Gang, pod: Pod) -> Mask:
    """Return all the nodes that the required topology leaves to a member that its gang can do without."""
    whole, table = demand_for_one(session, gang, pod), session.table
    mask = table.matching(gang.group.node_rule) if gang.group.node_rule else table.all_rows
    for demand in (whole, *whole.subgroups):
        level = levels_for(session, demand.topology).widest
        occupied = occupied_domain(table, level, demand.placed)
        mask = mask & (level.codes == occupied if occupied else level.codes > 0)
    return mask


def _refusal_of(session: Session, gang: Gang, pod: Pod, level_name: str) -> Refusal:
    """Say why a member fits no node that is open to it."""
    fit = fit_for(session, pod)
    if next(fit.ranked(), None) is None:
        return fit.why_not()
    return OutsideGangTopology(gang.group.key, f"one {level_name}" if level_name else "the nodes that it selects")


def _why_not(space: Space, gang: Gang, demand: Demand, search: GangSearch) -> Generator[None, None, Refusal]:
    """Fill the domain that comes nearest, and report the first member that is left over. Changes the session."""
    session, group, whole = space.session, gang.group, search.whole.demand
    if refusal := search.queue_refusal:
        if type(refusal) is OverMaximum and refusal.wanted > refusal.maximum:
            refusal = AboveQueueMaximum(refusal.queue, refusal.resource, refusal.wanted, refusal.maximum)
        never_fits = isinstance(refusal, AboveQueueMaximum)
        return GangDoesNotFit(group.key, 0, whole.count, "", refusal, never_fits=never_fits, has_timeout=group.is_soft)
    within, shortages, domain_count = _nearest_domain(session, search)
    never_fits = False
    if not gang.placed and not any(pod.shape.gates for pod in whole.pods):
        when_empty = GangSearch(EmptySpace(session), group, demand, SHORT_SEARCH_STEPS)
        never_fits = (yield from when_empty.run()) is None and not when_empty.gave_up_after
    quorum = Quorum(group, whole.count, whole.tasks)
    left_over = yield from _fill(space, search.whole, quorum, within)
    level_name = search.levels.widest.name if search.levels.is_required else ""
    if left_over:
        refusal = quota_refusal(session, [left_over]) or _refusal_of(session, gang, left_over, level_name)
    else:
        refusal = OutsideGangTopology(group.key, "one domain for each subgroup")
    return GangDoesNotFit(
        group.key,
        whole.count - max(1, quorum.missing),
        whole.count,
        (left_over or whole.pods[0]).key,
        refusal,
        shortages,
        domain_count,
        0 if never_fits else search.gave_up_after,
        never_fits,
        group.is_soft,
    )


def _nearest_domain(session: Session, search: GangSearch) -> tuple[Mask, tuple[DomainShortage, ...], int]:
    """Return the nodes of the domain that holds most members, what the nearest domains lack, and how many there are."""
    level = search.levels.widest
    if not search.levels.is_required:
        return search.allowed, (), 0
    codes = level.totals(search.allowed).nonzero()[0]
    if occupied := occupied_domain(session.table, level, search.whole.demand.placed):
        codes = np.array([occupied])
    shortages = search.whole.shortages(level, codes, search.allowed)
    within = search.allowed & (level.codes == (shortages[0][0] if shortages else -1))
    return within, tuple(shortage for _, shortage in shortages), len(codes)


def _fill(space: Space, classes: MemberClasses, quorum: Quorum, within: Mask) -> Generator[None, None, Pod | None]:
    """Place as many members as go in without a search. Returns the first that found no node."""
    left_over = None
    order = sorted(range(len(classes.classes)), key=lambda index: classes.classes[index].depends_on_order)
    for index in order:
        pods = classes.classes[index].pods
        room = classes.slots_of(index, classes.layers()[-1], within)
        counted_rows = iter(np.repeat(np.arange(len(room)), take_first(room, len(pods))).tolist())
        for pod in filter(quorum.wants, pods):
            row = next(counted_rows, None)
            placed = row is not None and space.put(pod, row)
            if not (placed or any(space.put(pod, other) for other in space.choices(pod, within))):
                left_over = left_over or pod
                break
            quorum.add([pod])
            yield
    return left_over if quorum.missing > 0 else None
