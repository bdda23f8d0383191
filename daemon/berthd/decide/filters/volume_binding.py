"""Finding a volume for each of a pod's unbound claims on a node, or the right to have one made there."""

from collections.abc import Mapping

from msgspec import Struct

from berthd.decide.filters.base import Filter
from berthd.decide.refusal import Refusal
from berthd.decide.volumes import index as volume_index
from berthd.decide.volumes.assume_cache import CHOICES, Choices, uses, write_choices
from berthd.decide.volumes.refusals import NoCapacity, NoVolume, OutOfReach, SelectedElsewhere, TopologyNotAllowed
from berthd.model.node import Node
from berthd.model.pod import Pod
from berthd.model.storage import DRIVERS, VOLUMES, Need, StorageClass, Volume, VolumeClaim
from berthd.state.session import Session
from berthd.state.table import Mask


class Unbound(Struct, frozen=True, gc=False):
    """A claim that waits for its first pod."""

    claim: VolumeClaim
    storage_class: StorageClass


def reserved_volume(session: Session, claim: VolumeClaim) -> Volume | None:
    """The volume whose `claimRef` names the claim already."""
    taken = volume_index.volumes(session).taken.get(claim.key, {})
    return next((each for _, each in sorted(taken.items()) if each.is_for(claim) and each.could_hold(claim.need)), None)


def _tracks_capacity(session: Session, storage_class: StorageClass) -> bool:
    driver = session.snapshot.objects(DRIVERS).get(storage_class.provisioner)
    return driver is not None and driver.publishes_capacity


def _may_be_served(session: Session, need: Need, storage_class: StorageClass) -> Mask:
    """At least the nodes that reach a free volume for the need, or on which one could be made."""
    key, table = (_may_be_served, need), session.table
    if key not in session.scratch:
        mask = volume_index.volumes(session).free[storage_class.name].may_reach(table, need)
        if storage_class.provisioner:
            can_be_made = table.matching(storage_class.reach)
            if _tracks_capacity(session, storage_class):
                shelf = volume_index.capacities(session).by_class[storage_class.name]
                can_be_made = can_be_made & shelf.may_reach(table, need)
            mask |= can_be_made
        session.scratch[key] = mask
    served: Mask = session.scratch[key]
    return served


class VolumesFound(Filter):
    exact = False

    def __init__(self, session: Session, pod: Pod, unbound: list[Unbound]) -> None:
        self._session, self._pod = session, pod
        # Smallest first, each taking the smallest volume that suits it.
        self._unbound = sorted(unbound, key=lambda each: each.claim.need.size_bytes)
        self._reserved = {each.claim.key: reserved_volume(session, each.claim) for each in unbound}

    def hopeless(self) -> Refusal | None:
        """A claim that no volume anywhere satisfies, and for which none can be made."""
        for each in self._unbound:
            if not (each.storage_class.provisioner or self._reserved[each.claim.key] or self._served(each).any()):
                return NoVolume(each.claim.name, each.claim.need)
        return None

    def mask(self) -> Mask:
        mask, promised = self._session.table.everywhere(), uses(self._session)
        for each in self._unbound:
            if not (self._reserved[each.claim.key] or promised.promise_to(each.claim.key, self._pod)):
                mask &= self._served(each)
        return mask

    def check(self, row: int) -> Refusal | None:
        choices = self._choose(self._session.states[row].node)
        return choices if isinstance(choices, Refusal) else None

    def annotations(self, row: int) -> Mapping[str, str]:
        choices = self._choose(self._session.states[row].node)
        return {CHOICES: "" if isinstance(choices, Refusal) else write_choices(choices)}

    def _served(self, unbound: Unbound) -> Mask:
        return _may_be_served(self._session, unbound.claim.need, unbound.storage_class)

    def _choose(self, node: Node) -> Choices | Refusal:
        choices: Choices = {}
        for each in self._unbound:
            choice = self._choose_for(each, node, choices)
            if isinstance(choice, Refusal):
                return choice
            choices[each.claim.name] = choice
        return choices

    def _choose_for(self, unbound: Unbound, node: Node, so_far: Choices) -> str | Refusal:
        """A volume's name, or nothing if one is to be made."""
        claim, promised = unbound.claim, uses(self._session)
        promise = promised.promise_to(claim.key, self._pod)
        selected_node = promise.node if promise and not promise.volume else claim.selected_node
        if selected_node is not None:
            if selected_node != node.name:
                return SelectedElsewhere(claim.name, selected_node)
            return self._why_none_can_be_made(unbound, node) or ""
        promised_volume = self._session.snapshot.objects(VOLUMES).get(promise.volume) if promise else None
        if reserved := promised_volume or self._reserved[claim.key]:
            if reserved.reach.matches(node.name, node.labels):
                return reserved.name
            can_have_another = not promise and not self._why_none_can_be_made(unbound, node)
            return "" if can_have_another else OutOfReach(reserved.name, reserved.reach)
        free = volume_index.volumes(self._session).free[unbound.storage_class.name].reached_from(node)
        suitable = (
            (each.size_bytes, each.name)
            for each in free
            if each.suits(claim.need) and each.name not in so_far.values()
            if not promised.is_promised(each.name, self._pod)
        )
        smallest = min(suitable, default=None)
        return smallest[1] if smallest else self._why_none_can_be_made(unbound, node) or ""

    def _why_none_can_be_made(self, unbound: Unbound, node: Node) -> Refusal | None:
        claim, storage_class = unbound.claim, unbound.storage_class
        if not storage_class.provisioner:
            return NoVolume(claim.name, claim.need)
        if not storage_class.reach.matches(node.name, node.labels):
            return TopologyNotAllowed(storage_class.name, storage_class.reach)
        if _tracks_capacity(self._session, storage_class):
            pools = volume_index.capacities(self._session).by_class[storage_class.name].reached_from(node)
            largest_bytes = max((each.size_bytes for each in pools), default=-1)
            if largest_bytes < claim.need.size_bytes:
                return NoCapacity(claim.name, claim.need, largest_bytes)
        return None
