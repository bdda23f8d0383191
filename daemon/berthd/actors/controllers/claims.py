"""Gives back the devices of a ResourceClaim that ties its pending pod to nodes where the pod does not fit.

A crash or a change of leader between allocating a claim and binding its pod leaves such a claim behind.
"""

import time

from berthd.actors.hub import Hub
from berthd.actors.messages import CLAIMS, WAITING, WRITER, KubeEvent, Write, about
from berthd.cluster.port import Verb, request
from berthd.decide.devices.release import claims_to_release
from berthd.decide.fit import NoFit
from berthd.decide.gangs.refusals import GangDoesNotFit
from berthd.model.devices.claims import RESOURCE_CLAIMS

_RETRY_SECONDS = 5.0
_CLEARED = {"allocation": None, "reservedFor": None, "devices": None}


async def run_claims(hub: Hub) -> None:
    sent_at: dict[tuple[str, str], float] = {}  # by a claim's key and version
    async for _ in hub.inbox(CLAIMS).batches(_RETRY_SECONDS):
        snapshot, now = hub.snapshot, time.monotonic()
        sent_at = {version: at for version, at in sent_at.items() if now - at < _RETRY_SECONDS}
        if not hub.leading or hub.gate.dry_run or not snapshot.facts.loose_claims:
            continue
        refusals = hub.read(WAITING)
        for pod, claim in await hub.pacer.call(claims_to_release, snapshot):
            waiting, version = refusals.get(pod.uid), (claim.key, claim.resource_version)
            if waiting is None or not isinstance(waiting.refusal, NoFit | GangDoesNotFit) or version in sent_at:
                continue
            metadata = {"resourceVersion": claim.resource_version} if claim.resource_version else {}
            patch = request(
                Verb.MERGE_PATCH, RESOURCE_CLAIMS, claim.key, {"metadata": metadata, "status": _CLEARED}, "status"
            )
            if hub.inbox(WRITER).offer(Write("claims", patch)):
                sent_at[version] = now
                note = f"Deallocating ResourceClaim {claim.key}, since the pod fits no node that has its devices"
                hub.send_event(KubeEvent(about(pod), "ClaimDeallocated", note))
