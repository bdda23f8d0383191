"""Checks a pod's volumes, as kube-scheduler's VolumeBinding, VolumeZone, VolumeRestrictions and NodeVolumeLimits do.

Unlike kube-scheduler, it counts a victim's attachments as freed by its eviction.
"""

from zlib import crc32

import numpy as np
from msgspec.structs import replace

from berthd.decide.filters.base import TOP_SCORE, Filter, Scorer
from berthd.decide.filters.volume_binding import Unbound, VolumesFound, reserved_volume
from berthd.decide.filters.volume_limits import SlotsLeft, attachables_of
from berthd.decide.refusal import Refusal
from berthd.decide.volumes.assume_cache import uses
from berthd.decide.volumes.refusals import AttachedElsewhere, ClaimInUse, ClaimUnusable, DiskInUse, Fault, OutOfReach
from berthd.model.formats.selectors import EVERYTHING, NodeTerm, Requirement, Selector
from berthd.model.pausing import checkpoint
from berthd.model.pod import Pod, PodVolumeClaim
from berthd.model.shape import NodeRule
from berthd.model.storage import (
    ATTACH_LIMITS,
    CLAIMS,
    DRIVERS,
    STORAGE_CLASSES,
    VOLUMES,
    ZONE_LABELS,
    Volume,
    VolumeClaim,
)
from berthd.state.session import Session
from berthd.state.table import Mask, NodeTable

_RETRY_WEIGHT = 100
"""Above all other scores together: they are what chose the node that failed."""
_UNZONED = Selector(tuple(Requirement(label, "DoesNotExist") for label in ZONE_LABELS))


class _Reaches(Filter):
    def __init__(self, passing: Mask, refusal: Refusal) -> None:
        self._passing, self._refusal = passing, refusal

    def mask(self) -> Mask:
        return self._passing

    def check(self, row: int) -> Refusal | None:
        return None if self._passing[row] else self._refusal


class _SoleUser(Filter):
    """Refuses every node while another pod has a ReadWriteOncePod claim."""

    def __init__(self, session: Session, pod: Pod, claim: VolumeClaim) -> None:
        self._session, self._pod, self._claim = session, pod, claim

    def _users(self) -> list[Pod]:
        return uses(self._session).other_users(self._claim.key, self._pod)

    def mask(self) -> Mask:
        return np.full(len(self._session.table), not self._users())

    def check(self, row: int) -> Refusal | None:
        users, node = self._users(), self._session.table.names[row]
        if not users:
            return None
        return ClaimInUse(self._claim.name, min(user.key for user in users), all(user.node == node for user in users))

    def nearest(self, refused: Mask) -> int:
        rows = (self._session.table.rows[user.node] for user in self._users())
        return min((row for row in rows if refused[row]), default=super().nearest(refused))


class _BesideOtherUsers(Filter):
    """Keeps the users of a ReadWriteOnce disk on one node. kube-scheduler does not, and such a pod never starts."""

    def __init__(self, session: Session, pod: Pod, claim: VolumeClaim) -> None:
        self._session, self._pod, self._claim = session, pod, claim

    def _users(self) -> list[Pod]:
        return [user for user in uses(self._session).other_users(self._claim.key, self._pod) if not user.leaving]

    def mask(self) -> Mask:
        table, users = self._session.table, self._users()
        passing = np.full(len(table), not users)
        passing[[table.rows[user.node] for user in users]] = True
        return passing

    def check(self, row: int) -> Refusal | None:
        users = self._users()
        if not users or any(user.node == self._session.table.names[row] for user in users):
            return None
        first = min(users, key=lambda user: user.key)
        return AttachedElsewhere(self._claim.name, first.key, first.node)


def _attaches_to_one_node(session: Session, volume: Volume) -> bool:
    if volume.attachable is None or volume.access_modes != {"ReadWriteOnce"}:
        return False
    driver = session.snapshot.objects(DRIVERS).get(volume.attachable.driver)
    return driver is None or driver.attaches


class _DisksFree(Filter):
    exact = False

    def __init__(self, session: Session, pod: Pod) -> None:
        self._session, self._pod = session, pod

    def mask(self) -> Mask:
        return self._session.table.everywhere()

    def check(self, row: int) -> Refusal | None:
        for other in self._session.states[row].pods.values():
            for disk in other.disks:
                checkpoint()
                if other.uid != self._pod.uid and any(map(disk.collides_with, self._pod.disks)):
                    return DiskInUse(disk.name, other.key)
        return None


def _in_zone(table: NodeTable, zone: Requirement) -> Mask:
    """Return the nodes in the zone. One with no zone or region label is in all; the new label stands for the old."""
    by_new_label = Selector((Requirement(zone.key, "DoesNotExist"), replace(zone, key=ZONE_LABELS[zone.key])))
    return table.selected(Selector((zone,))) | table.selected(by_new_label) | table.selected(_UNZONED)


def _reach_filters(table: NodeTable, volume: Volume, named: PodVolumeClaim) -> list[Filter]:
    filters: list[Filter] = []
    if volume.reach.terms is not None:
        filters.append(_Reaches(table.matching(volume.reach), OutOfReach(volume.name, volume.reach)))
    for zone in [] if named.ephemeral else volume.zones():
        rule = NodeRule(EVERYTHING, (NodeTerm((zone,)),))
        filters.append(_Reaches(_in_zone(table, zone), OutOfReach(volume.name, rule)))
    return filters


def _is_placeholder_for_replacement(pod: Pod) -> bool:
    return pod.reserved_for not in ("", pod.uid)


def _claim_of(session: Session, pod: Pod, named: PodVolumeClaim) -> VolumeClaim | Refusal:
    claim = session.snapshot.objects(CLAIMS).get(f"{pod.namespace}/{named.name}")
    if claim is None:
        return ClaimUnusable(Fault.NOT_CREATED_YET if named.ephemeral else Fault.MISSING, named.name)
    if claim.terminating:
        return ClaimUnusable(Fault.TERMINATING, named.name)
    if claim.lost:
        return ClaimUnusable(Fault.VOLUME_MISSING, named.name, f"volume {claim.volume}")
    if named.ephemeral and _is_placeholder_for_replacement(pod):
        storage_class = session.snapshot.objects(STORAGE_CLASSES).get(claim.need.storage_class)
        if storage_class and storage_class.waits_for_pod:  # the replacement will have a new claim like this one
            return replace(claim, key=f"{claim.key}+next", volume="", bound=False, selected_node=None)
    elif named.ephemeral and claim.owner_uid not in (pod.uid, pod.key):
        return ClaimUnusable(Fault.NOT_OWNED, named.name)
    return claim


def _unbound(session: Session, pod: Pod, claim: VolumeClaim) -> Unbound | Refusal:
    class_name = claim.need.storage_class
    storage_class = session.snapshot.objects(STORAGE_CLASSES).get(class_name)
    if storage_class is None and class_name and not claim.volume:
        return ClaimUnusable(Fault.CLASS_MISSING, claim.name, f"class {class_name}")
    if storage_class is None or not storage_class.waits_for_pod or claim.volume:
        return ClaimUnusable(Fault.NOT_BOUND, claim.name)
    # Placing it again would take back at once the room that the failed attempt gave up.
    if pod.uid in session.snapshot.bind_failures:
        if claim.selected_node is not None:
            asked = f"asked of {storage_class.provisioner} for {claim.selected_node}"
            return ClaimUnusable(Fault.STILL_BINDING, claim.name, asked)
        if volume := reserved_volume(session, claim):
            return ClaimUnusable(Fault.STILL_BINDING, claim.name, f"given volume {volume.name}")
    return Unbound(claim, storage_class)


def volume_filter(session: Session, pod: Pod) -> list[Filter] | Refusal | None:
    if not (pod.claims or pod.disks):
        return None
    snapshot, table = session.snapshot, session.table
    filters: list[Filter] = []
    unbound: list[Unbound] = []
    for named in dict.fromkeys(pod.claims):
        checkpoint()
        claim = _claim_of(session, pod, named)
        if isinstance(claim, Refusal):
            return claim
        if "ReadWriteOncePod" in claim.need.access_modes and not named.ephemeral:
            filters.insert(0, _SoleUser(session, pod, claim))
        if not claim.bound:
            if isinstance(waiting := _unbound(session, pod, claim), Refusal):
                return waiting
            unbound.append(waiting)
        elif volume := snapshot.objects(VOLUMES).get(claim.volume):
            filters += _reach_filters(table, volume, named)
            if not named.ephemeral and _attaches_to_one_node(session, volume):
                filters.append(_BesideOtherUsers(session, pod, claim))
        else:
            return ClaimUnusable(Fault.VOLUME_MISSING, claim.name, f"volume {claim.volume}")
    if unbound:
        found = VolumesFound(session, pod, unbound)
        if refusal := found.hopeless():
            return refusal
        filters.append(found)
    if pod.disks:
        filters.append(_DisksFree(session, pod))
    has_csi = len(snapshot.objects(ATTACH_LIMITS)) + len(snapshot.objects(DRIVERS)) > 0
    if has_csi and (wanted := attachables_of(snapshot, pod)):
        filters.append(SlotsLeft(session, wanted))
    return filters


def has_unbound_claims(session: Session, pod: Pod) -> bool:
    """Return whether any of the pod's claims is unbound, or has not been seen yet."""
    claims = (session.snapshot.objects(CLAIMS).get(f"{pod.namespace}/{named.name}") for named in pod.claims)
    return any(claim is None or not claim.bound for claim in claims)


def volume_score(session: Session, pod: Pod) -> Scorer | None:
    """After a failed bind, shuffle the nodes differently for each attempt, and put the node that failed last.

    A provisioner does not say whether the node, its zone or chance was at fault.
    """
    failure = session.snapshot.bind_failures.get(pod.uid)
    if failure is None or not has_unbound_claims(session, pod):
        return None
    shuffled = np.random.default_rng([crc32(pod.uid.encode()), failure.attempts]).random(len(session.table))
    points = (1 + shuffled) * (TOP_SCORE * _RETRY_WEIGHT)
    if (row := session.table.rows.get(failure.node)) is not None:
        points[row] = 0
    return lambda candidates: points
