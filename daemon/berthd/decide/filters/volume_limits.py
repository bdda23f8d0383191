"""Keeps a node within the number of volumes that each of its CSI drivers can attach."""

from collections.abc import Mapping

from berthd.decide.filters.base import Filter
from berthd.decide.refusal import Refusal
from berthd.decide.volumes import index as volume_index
from berthd.decide.volumes.refusals import DriverMissing, TooManyVolumes
from berthd.model.disks import MIGRATED_DRIVERS
from berthd.model.pod import Pod
from berthd.model.storage import ATTACH_LIMITS, CLAIMS, DRIVERS, STORAGE_CLASSES, VOLUMES, Attachable
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.snapshot import Snapshot
from berthd.state.table import Mask


def _attachable(snapshot: Snapshot, claim_key: str) -> Attachable | None:
    claim = snapshot.objects(CLAIMS).get(claim_key)
    if claim is None:
        return None
    if volume := snapshot.objects(VOLUMES).get(claim.volume):
        return volume.attachable
    storage_class = snapshot.objects(STORAGE_CLASSES).get(claim.need.storage_class)
    if storage_class is None or not storage_class.provisioner:
        return None
    return Attachable(MIGRATED_DRIVERS.get(storage_class.provisioner, storage_class.provisioner), f"claim {claim_key}")


def attachables_of(snapshot: Snapshot, pod: Pod) -> set[Attachable]:
    claimed = (_attachable(snapshot, f"{pod.namespace}/{claim.name}") for claim in pod.claims)
    inline = (Attachable(MIGRATED_DRIVERS[d.plugin], d.name) for d in pod.disks if d.plugin in MIGRATED_DRIVERS)
    return {volume for volume in (*claimed, *inline) if volume}


class _InUse:
    """What the pods of each node have attached, remembered for as long as no claim, volume or class changes."""

    def __init__(self) -> None:
        self._sources: list[object] = [None] * 3
        self._known: dict[tuple[str, bool], tuple[Mapping[str, Pod], set[Attachable]]] = {}

    def on(self, snapshot: Snapshot, state: NodeState, observed: bool) -> set[Attachable]:
        sources: list[object] = [snapshot.objects(kind) for kind in (CLAIMS, VOLUMES, STORAGE_CLASSES)]
        if any(new is not old for new, old in zip(sources, self._sources, strict=True)):
            self._sources, self._known = sources, {}
        known = self._known.get((state.node.name, observed))
        if known is None or known[0] is not state.pods:
            users = (pod for pod in state.pods.values() if pod.claims or pod.disks)
            known = state.pods, {volume for pod in users for volume in attachables_of(snapshot, pod)}
            self._known[state.node.name, observed] = known
        return known[1]


class SlotsLeft(Filter):
    exact = False

    def __init__(self, session: Session, wanted: set[Attachable]) -> None:
        self._session, self._wanted = session, wanted
        self._drivers = sorted({volume.driver for volume in wanted})

    def mask(self) -> Mask:
        return self._session.table.everywhere()

    def check(self, row: int) -> Refusal | None:
        snapshot, state = self._session.snapshot, self._session.states[row]
        limits = snapshot.objects(ATTACH_LIMITS).get(state.node.name) or {}
        for driver in self._drivers:
            if driver not in limits and (known := snapshot.objects(DRIVERS).get(driver)) and known.required_on_node:
                return DriverMissing(driver)
            if driver in limits and self._at_most(state) > limits[driver]:
                in_use = self._session.memo.get(_InUse, _InUse).on(snapshot, state, observed=False)
                counted = (self._wanted - in_use, in_use, self._detaching(state.node.name) - in_use)
                wanted, used, detaching = (sum(volume.driver == driver for volume in some) for some in counted)
                if wanted and wanted + used + detaching > limits[driver]:
                    return TooManyVolumes(driver, wanted, used, detaching, limits[driver])
        return None

    def _at_most(self, state: NodeState) -> int:
        """Return an upper bound that needs no look-ups, and so settles every node that is far from its limit."""
        named = sum(len(pod.claims) + len(pod.disks) for pod in state.pods.values())
        return len(self._wanted) + named + len(volume_index.attachments(self._session).by_node.get(state.node.name, ()))

    def _detaching(self, node: str) -> set[Attachable]:
        """Return the attached volumes that no observed pod uses, so that removing a victim frees its slots."""
        snapshot, attached = self._session.snapshot, set()
        for attachment in volume_index.attachments(self._session).by_node.get(node, {}).values():
            volume = snapshot.objects(VOLUMES).get(attachment.volume)
            if volume and volume.attachable:
                attached.add(Attachable(attachment.driver, volume.attachable.handle))
        observed = snapshot.facts.nodes.get(node)
        if attached and observed:
            attached -= self._session.memo.get(_InUse, _InUse).on(snapshot, observed, observed=True)
        return attached
