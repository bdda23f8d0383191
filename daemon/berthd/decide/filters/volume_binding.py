"""Finds a PersistentVolume for each of a pod's unbound claims on a node, or checks that one can be provisioned."""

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
    """Return the volume whose `claimRef` already names the claim."""
    taken = volume_index.volumes(session).taken.get(claim.key, {})
    return next(
        (volume for _, volume in sorted(taken.items()) if volume.is_for(claim) and volume.could_hold(claim.need)), None
    )


def _tracks_capacity(session: Session, storage_class: StorageClass) -> bool:
    driver = session.snapshot.objects(DRIVERS).get(storage_class.provisioner)
    return driver is not None and driver.publishes_capacity


def _may_be_served(session: Session, need: Need, storage_class: StorageClass) -> Mask:
    """Return a mask with at least the nodes that have a free volume for the need, or can have one provisioned."""
    key, table = (_may_be_served, need), session.table
    if key not in session.scratch:
        mask = volume_index.volumes(session).free[storage_class.name].may_reach(table, need)
        if storage_class.provisioner:
            can_provision = table.matching(storage_class.reach)
            if _tracks_capacity(session, storage_class):
                capacities = volume_index.capacities(session).by_class[storage_class.name]
                can_provision = can_provision & capacities.may_reach(table, need)
            mask |= can_provision
        session.scratch[key] = mask
    served: Mask = session.scratch[key]
    return served


class VolumesFound(Filter):
    exact = False

    def __init__(self, session: Session, pod: Pod, unbound: list[Unbound]) -> None:
        self._session, self._pod = session, pod
        # Smallest first, each taking the smallest volume that suits it.
        self._unbound = sorted(unbound, key=lambda waiting: waiting.claim.need.size_bytes)
        self._reserved = {waiting.claim.key: reserved_volume(session, waiting.claim) for waiting in unbound}

    def hopeless(self) -> Refusal | None:
        """Refuse the pod if one of its claims has no suitable volume anywhere, and no provisioner."""
        for waiting in self._unbound:
            if not (
                waiting.storage_class.provisioner or self._reserved[waiting.claim.key] or self._served(waiting).any()
            ):
                return NoVolume(waiting.claim.name, waiting.claim.need)
        return None

    def mask(self) -> Mask:
        mask, claim_uses = self._session.table.everywhere(), uses(self._session)
        for waiting in self._unbound:
            if not (self._reserved[waiting.claim.key] or claim_uses.assumed_binding(waiting.claim.key, self._pod)):
                mask &= self._served(waiting)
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
        for waiting in self._unbound:
            choice = self._choose_for(waiting, node, choices)
            if isinstance(choice, Refusal):
                return choice
            choices[waiting.claim.name] = choice
        return choices

    def _choose_for(self, unbound: Unbound, node: Node, so_far: Choices) -> str | Refusal:
        """Return the chosen volume's name, nothing if one is to be provisioned, or why neither is possible."""
        claim, claim_uses = unbound.claim, uses(self._session)
        assumed = claim_uses.assumed_binding(claim.key, self._pod)
        selected_node = assumed.node if assumed and not assumed.volume else claim.selected_node
        if selected_node is not None:
            if selected_node != node.name:
                return SelectedElsewhere(claim.name, selected_node)
            return self._provisioning_refusal(unbound, node) or ""
        assumed_volume = self._session.snapshot.objects(VOLUMES).get(assumed.volume) if assumed else None
        if reserved := assumed_volume or self._reserved[claim.key]:
            if reserved.reach.matches(node.name, node.labels):
                return reserved.name
            can_have_another = not assumed and not self._provisioning_refusal(unbound, node)
            return "" if can_have_another else OutOfReach(reserved.name, reserved.reach)
        free = volume_index.volumes(self._session).free[unbound.storage_class.name].reached_from(node)
        suitable = (
            (volume.size_bytes, volume.name)
            for volume in free
            if volume.suits(claim.need) and volume.name not in so_far.values()
            if not claim_uses.is_assumed(volume.name, self._pod)
        )
        smallest = min(suitable, default=None)
        return smallest[1] if smallest else self._provisioning_refusal(unbound, node) or ""

    def _provisioning_refusal(self, unbound: Unbound, node: Node) -> Refusal | None:
        claim, storage_class = unbound.claim, unbound.storage_class
        if not storage_class.provisioner:
            return NoVolume(claim.name, claim.need)
        if not storage_class.reach.matches(node.name, node.labels):
            return TopologyNotAllowed(storage_class.name, storage_class.reach)
        if _tracks_capacity(self._session, storage_class):
            pools = volume_index.capacities(self._session).by_class[storage_class.name].reached_from(node)
            largest_bytes = max((pool.size_bytes for pool in pools), default=-1)
            if largest_bytes < claim.need.size_bytes:
                return NoCapacity(claim.name, claim.need, largest_bytes)
        return None
