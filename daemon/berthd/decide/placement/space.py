"""Describes the room open to a gang. Placement, preemption and reservations each run the search in their own."""

from collections.abc import Iterator, Sequence

import numpy as np

from berthd.decide.filters.nodes import node_filters, pool_filter
from berthd.decide.filters.reserved import spare_room
from berthd.decide.filters.room import room
from berthd.decide.fit import fit_for
from berthd.decide.gangs.packing import Counts, slots
from berthd.decide.placement.domains import Floats
from berthd.decide.placement.pod import charge
from berthd.decide.queues.quota import quota_refusal
from berthd.decide.refusal import Refusal
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.table import Mask


def allocatable(session: Session, resource: str) -> Counts:
    return session.column((allocatable, resource), lambda state: state.node.allocatable.get(resource, 0))


class Space:
    """The room that is free now."""

    is_free = True
    """Whether members can be placed by the fit check's ranking, with nobody making way."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.held_rows: dict[str, int] = {}
        """By uid: the node on which room was held for a member."""
        self.windfalls = 0
        """Rises when placing a member frees room on other nodes too, which makes a new packing worthwhile."""

    def layers(self, resources: Sequence[str], pods: Sequence[Pod]) -> list[Counts]:
        """Return growing amounts of room by node and resource, the cheapest first. `pods` stand for the members."""
        return [np.column_stack([self.free(resource, pods) for resource in resources])]

    def free(self, resource: str, pods: Sequence[Pod]) -> Counts:
        free, spare = room(self.session, resource).free, spare_room(self.session, pods, resource)
        return free if spare is None else np.minimum(free, spare)

    def eligible(self, pod: Pod) -> Mask:
        """Return the nodes on which the pod may fit."""
        return fit_for(self.session, pod).candidates()

    def costs(self, pod: Pod, count: int, among: Mask) -> Floats:
        """Return for each node how unwelcome it is for `count` pods like this one. There is at least one `among`."""
        return -sum(fit_for(self.session, pod).scores(among).values(), np.zeros(len(among)))

    def choices(self, pod: Pod, within: Mask) -> Iterator[int]:
        """Yield the nodes to try for one member, best first."""
        return fit_for(self.session, pod).ranked(within)

    def admit(self, pods: Sequence[Pod]) -> Refusal | None:
        """Return why the queues do not take these members."""
        return quota_refusal(self.session, pods)

    def put(self, pod: Pod, row: int) -> Pod | None:
        """Charge the node for the member if the fit check allows it; otherwise change nothing."""
        fit = fit_for(self.session, pod)
        return None if fit.check(row) else charge(self.session, pod, row, fit)

    def mark(self) -> int:
        return self.session.mark()

    def undo(self, mark: int) -> None:
        self.session.undo(mark)


class VacatedSpace(Space):
    """The base of the spaces in which pods that run now make way."""

    is_free = False

    def eligible(self, pod: Pod) -> Mask:
        session = self.session
        mask = session.table.everywhere()
        for rule in filter(None, (pool_filter(session, pod), *node_filters(session, pod))):
            mask &= rule.mask()
        return mask & (fit_for(session, pod).blocked is None)

    def choices(self, pod: Pod, within: Mask) -> Iterator[int]:
        requests = pod.shape.requests
        size = np.array(list(requests.values()))
        among = within & self.eligible(pod) & (slots(self.layers(list(requests), [pod])[-1], size) > 0)
        rows = among.nonzero()[0]
        return iter(rows[np.argsort(self.costs(pod, 1, among)[rows], kind="stable")].tolist() if len(rows) else ())


class EmptySpace(VacatedSpace):
    """The nodes with nothing on them, judged by arithmetic alone. A gang that does not fit here can never run."""

    def free(self, resource: str, pods: Sequence[Pod]) -> Counts:
        return allocatable(self.session, resource)

    def costs(self, pod: Pod, count: int, among: Mask) -> Floats:
        return np.zeros(len(among))

    def admit(self, pods: Sequence[Pod]) -> Refusal | None:
        return None

    def put(self, pod: Pod, row: int) -> Pod | None:
        return pod
