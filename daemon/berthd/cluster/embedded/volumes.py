"""Simulates the PersistentVolume controller in the embedded cluster. Nothing there provisions volumes."""

from berthd.cluster.embedded.objects import Objects, merged
from berthd.model.storage import BIND_COMPLETED, CLAIMS, VOLUMES


def bind_claim_of(objects: Objects, volume_name: str) -> None:
    """Complete the binding of a volume that was just given a claim."""
    claim_key = VOLUMES.read(objects.raw[VOLUMES.id][volume_name]).claim_key
    if claim := objects.get(CLAIMS.id, claim_key):
        bound = {"status": {"phase": "Bound"}}
        names_volume = {"metadata": {"annotations": {BIND_COMPLETED: "yes"}}, "spec": {"volumeName": volume_name}}
        objects.put(VOLUMES.id, volume_name, merged(objects.get(VOLUMES.id, volume_name), bound))
        objects.put(CLAIMS.id, claim_key, merged(claim, names_volume | bound))
