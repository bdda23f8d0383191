"""Placing the members that a gang still needs: all of them, or none."""

from collections.abc import Generator, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from berthd.decide.filters.room import room
from berthd.decide.fit import fit_for
from berthd.decide.gangs.members import Gang
from berthd.decide.gangs.refusals import GangDoesNotFit, OutsideGangTopology, TooFewMembers
from berthd.decide.placeholders import reservations_for
from berthd.decide.placement.pod import place
from berthd.decide.queues.quota import quota_refusal
from berthd.decide.refusal import Refusal, Unsupported
from berthd.model.formats.quantity import POD_COUNT
from berthd.model.groups import PodGroup, task_of
from berthd.model.kinds import Change
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.table import Mask


class UnsupportedGroup(Unsupported, frozen=True):
    def retry_on(self) -> Change:
        return Change.GROUPS


class Quorum:
    """What a gang still lacks, as members are added."""

    def __init__(self, group: PodGroup, members: list[Pod]) -> None:
        self._count, self._tasks = group.min_member - len(members), group.tasks_short(members)

    @property
    def missing(self) -> int:
        return max(self._count, sum(self._tasks.values()))

    def wants(self, pod: Pod) -> bool:
        return self._tasks.get(task_of(pod), 0) > 0 or self._count > sum(self._tasks.values())

    def add(self, pod: Pod) -> None:
        self._count -= 1
        if self._tasks.get(task := task_of(pod)):
            self._tasks[task] -= 1


def unplaceable(session: Session, gang: Gang, pending: list[Pod]) -> Refusal | None:
    """What stops the gang however much room there is."""
    group = gang.group
    if group.unsupported:
        return UnsupportedGroup(f"the {group.unsupported} of PodGroup {group.key}")
    members = gang.counted(session) + pending
    if (missing := group.members_short(members)) > 0:
        return TooFewMembers(group.key, len(members), missing, tuple(sorted(group.tasks_short(members))))
    return None


def largest_first(session: Session, pods: Sequence[Pod], reverse: bool = False) -> list[Pod]:
    """Those that have room held come before all others."""
    per_unit = {
        resource: float(room(session, resource).share_per_unit.max(initial=0.0))
        for resource in {resource for pod in pods for resource in pod.shape.requests} - {POD_COUNT}
    }

    def key(pod: Pod) -> tuple[bool, float]:
        size = sum(amount * per_unit.get(resource, 0.0) for resource, amount in pod.shape.requests.items())
        return not reservations_for(session, pod), size if reverse else -size

    return sorted(pods, key=key)


def domains(session: Session, gang: Gang, pending: Sequence[Pod], to_preempt: bool = False) -> Iterator[Mask | None]:
    """The sets of nodes to try the gang in, best first. None stands for all nodes."""
    group, table = gang.group, session.table
    selected = table.matching(group.node_rule) if group.node_rule else None
    placed = [table.rows[pod.node] for pod in gang.placed]
    held = [table.rows[each.node] for pod in pending for each in reservations_for(session, pod)]
    preferred_keys = () if to_preempt else group.preferred_keys  # a preference is worth nobody's eviction
    for keys in dict.fromkeys((group.required_keys + preferred_keys, group.required_keys)):
        if not keys:
            yield selected
            continue
        usable, codes = table.everywhere() if selected is None else selected, np.zeros(len(table), np.intp)
        for each in map(table.domains, keys):
            usable = usable & each.labelled
            codes = np.unique(codes * len(each.values) + each.codes, return_inverse=True)[1]
        if placed:
            order = [int(codes[placed[0]])]
        else:
            by_room = _by_room(session, codes, usable, pending, 0 if to_preempt else group.min_member)
            order = [*(int(codes[row]) for row in held[:1]), *by_room]
        for code in dict.fromkeys(order):
            yield usable & (codes == code)


def _by_room(session: Session, codes: NDArray[np.intp], usable: Mask, pods: Sequence[Pod], members: int) -> list[int]:
    """The domains that may hold that many members, fullest first; or for no members all, emptiest first."""
    places = np.full(len(codes), np.inf)
    for resource in pods[0].shape.requests:
        if least := min(pod.shape.requests.get(resource, 0) for pod in pods):
            places = np.minimum(places, np.maximum(room(session, resource).free, 0) // least)
    totals = np.bincount(codes, places * usable)
    found = ((np.bincount(codes, usable) > 0) & (totals >= min(members, len(pods)))).nonzero()[0]
    order: list[int] = found[np.argsort(totals[found] if members else -totals[found], kind="stable")].tolist()
    return order


def place_member(session: Session, group: PodGroup, pod: Pod, within: Mask | None) -> Pod | Refusal:
    verdict = quota_refusal(session, [pod])
    if verdict:
        return verdict
    placed = place(session, pod, within)
    if isinstance(placed, Refusal) and within is not None and next(fit_for(session, pod).ranked(), None) is not None:
        return OutsideGangTopology(group.key, group.required_keys)
    return placed


def place_extra(session: Session, gang: Gang, pod: Pod) -> Pod | Refusal:
    """A member that the gang can do without."""
    verdict: Pod | Refusal = OutsideGangTopology(gang.group.key, gang.group.required_keys)
    for within in domains(session, gang, [pod]):
        if isinstance(verdict := place_member(session, gang.group, pod, within), Pod):
            break
    return verdict


def place_gang(session: Session, gang: Gang, pending: list[Pod]) -> Generator[None, None, list[Pod] | Refusal]:
    """Charge the session for the members that the gang needs, or change nothing and say why they do not fit."""
    if refusal := unplaceable(session, gang, pending):
        return refusal
    ways = [(largest_first(session, pending), False)]
    if any(pod.shape.requests != pending[0].shape.requests for pod in pending):
        # Among unequal members the scores can scatter what would fit if packed, and the small ones may be enough.
        ways += [(ways[0][0], True), (largest_first(session, pending, reverse=True), True)]
    nearest: GangDoesNotFit | None = None
    counted, mark = gang.counted(session), session.mark()
    for within in domains(session, gang, pending):
        for members, packs in ways:
            verdict = yield from _attempt(session, gang.group, counted, members, within, packs)
            if isinstance(verdict, list):
                return verdict
            session.undo(mark)
            if nearest is None or verdict.fitting > nearest.fitting:
                nearest = verdict
    return nearest or OutsideGangTopology(gang.group.key, gang.group.required_keys)


def _attempt(
    session: Session, group: PodGroup, counted: list[Pod], members: list[Pod], within: Mask | None, packs: bool
) -> Generator[None, None, list[Pod] | GangDoesNotFit]:
    quorum = Quorum(group, counted)
    needed, placed = quorum.missing, list[Pod]()
    # A member may need another beside it first.
    order_matters = any(pod.shape.pod_terms or pod.shape.spreads for pod in members)
    while True:
        refused: list[tuple[Pod, Refusal]] = []
        placed_before = len(placed)
        for position, pod in enumerate(members):
            if refused and not order_matters and len(members) - position < quorum.missing:
                break
            if not quorum.wants(pod):
                continue
            verdict = place_member(session, group, pod, _tightest(session, pod, within) if packs else within)
            if isinstance(verdict, Pod):
                placed.append(verdict)
                quorum.add(pod)
            else:
                refused.append((pod, verdict))
            yield
        if quorum.missing <= 0:
            return placed
        if not order_matters or len(placed) == placed_before:
            return GangDoesNotFit(group.key, len(placed), needed, refused[0][0].key, refused[0][1])
        members = [pod for pod, _ in refused]


def _tightest(session: Session, pod: Pod, within: Mask | None) -> Mask | None:
    """Only the node that the pod leaves least room on, if it fits any."""
    if reservations_for(session, pod):
        return within
    fit = fit_for(session, pod)
    rows = (fit.candidates() if within is None else fit.candidates() & within).nonzero()[0]
    resources = [each for each in pod.shape.requests if each != POD_COUNT] or [POD_COUNT]
    places = np.min([room(session, each).free[rows] / pod.shape.requests[each] for each in resources], axis=0)
    row = next((row for row in rows[np.argsort(places, kind="stable")].tolist() if fit.check(row) is None), None)
    return within if row is None else np.arange(len(session.table)) == row
