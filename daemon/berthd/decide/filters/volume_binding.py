"""Finds a PersistentVolume for each of a pod's unbound claims on a node, or checks that one can be provisioned."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from berthd.decide.filters.base import Filter
from berthd.decide.refusal import Refusal
from berthd.decide.volumes import index as volume_index
from berthd.decide.volumes.assume_cache import Choices, uses
from berthd.decide.volumes.refusals import NoCapacity, NoVolume, OutOfReach, SelectedElsewhere, TopologyNotAllowed
from berthd.model.assignments import Assignment, VolumeAssignment
from berthd.model.node import Node
from berthd.model.pausing import checkpoint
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


class _Search:
    """What a session has learnt of the free volumes for one need. It holds until a chosen volume is given back.

    Without it each pod of a burst would again pass over all the volumes, and nodes, that earlier pods have used up.
    """

    def __init__(self, generation: object, nodes: int) -> None:
        self.generation = generation
        self.exhausted = np.zeros(nodes, np.bool_)
        """The nodes that have no volume left for the need, and can have none provisioned."""
        self.first_unused: dict[int, int] = {}
        """By the id of a list of the index: the position before which no volume is both suitable and unchosen."""


class VolumesFound(Filter):
    exact = False

    def __init__(self, session: Session, pod: Pod, unbound: list[Unbound]) -> None:
        self._session, self._pod = session, pod
        self._checked_version, self._has_own_choices = -1, False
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
            checkpoint()
            if not (self._reserved[waiting.claim.key] or claim_uses.assumed_binding(waiting.claim.key, self._pod)):
                mask &= self._served(waiting) & ~self._search(waiting).exhausted
        return mask

    def check(self, row: int) -> Refusal | None:
        choices = self._choose(self._session.states[row].node)
        return choices if isinstance(choices, Refusal) else None

    def assign(self, pod: Pod, row: int, earlier: Sequence[Assignment]) -> Assignment | None:
        choices = self._choose(self._session.states[row].node)
        return None if isinstance(choices, Refusal) else VolumeAssignment(choices)

    def _served(self, unbound: Unbound) -> Mask:
        return _may_be_served(self._session, unbound.claim.need, unbound.storage_class)

    def _search(self, unbound: Unbound) -> _Search:
        session, claim_uses = self._session, uses(self._session)
        # What was chosen for the pod's own held room is free for it, and for nobody else.
        if self._checked_version != session.version:
            self._has_own_choices = any(claim_uses.has_choice(waiting.claim.key) for waiting in self._unbound)
            self._checked_version = session.version
        key = _Search, unbound.claim.need, self._pod.uid if self._has_own_choices else None
        search: _Search | None = session.scratch.get(key)
        if search is None or search.generation is not claim_uses.generation:
            search = session.scratch[key] = _Search(claim_uses.generation, len(session.table))
        return search

    def _smallest_free(self, unbound: Unbound, volumes: list[Volume], taken: set[str]) -> Volume | None:
        need, claim_uses, first_unused = unbound.claim.need, uses(self._session), self._search(unbound).first_unused
        start = first_unused.get(id(volumes)) or bisect_left(volumes, (need.size_bytes, ""), key=volume_index.by_size)
        for position in range(start, len(volumes)):
            checkpoint()
            volume = volumes[position]
            if volume.suits(need) and not claim_uses.is_assumed(volume.name, self._pod):
                if volume.name not in taken:
                    return volume
            elif position == start:
                first_unused[id(volumes)] = start = position + 1
        return None

    def _choose(self, node: Node) -> Choices | Refusal:
        choices: Choices = {}
        taken: set[str] = set()
        for waiting in self._unbound:
            checkpoint()
            choice = self._choose_for(waiting, node, taken)
            if isinstance(choice, Refusal):
                return choice
            choices[waiting.claim.name] = choice
            taken.add(choice)
        return choices

    def _choose_for(self, unbound: Unbound, node: Node, taken: set[str]) -> str | Refusal:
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
        if found := [volume for volumes in free if (volume := self._smallest_free(unbound, volumes, taken))]:
            return min(found, key=volume_index.by_size).name
        refusal = self._provisioning_refusal(unbound, node)
        if refusal and not taken:
            self._search(unbound).exhausted[self._session.table.rows[node.name]] = True
        return refusal or ""

    def _provisioning_refusal(self, unbound: Unbound, node: Node) -> Refusal | None:
        claim, storage_class = unbound.claim, unbound.storage_class
        if not storage_class.provisioner:
            return NoVolume(claim.name, claim.need)
        if not storage_class.reach.matches(node.name, node.labels):
            return TopologyNotAllowed(storage_class.name, storage_class.reach)
        if _tracks_capacity(self._session, storage_class):
            pools = volume_index.capacities(self._session).by_class[storage_class.name].reached_from(node)
            largest_bytes = max((sorted_pools[-1].size_bytes for sorted_pools in pools), default=-1)
            if largest_bytes < claim.need.size_bytes:
                return NoCapacity(claim.name, claim.need, largest_bytes)
        return None
