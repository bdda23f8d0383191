"""Wakes kube-scheduler's pods that berthd turned away, once they would fit.

kube-scheduler tries such a pod again when a pod or node changes, but knows nothing of topology reports, holds or
berthd's policy, and would wait five minutes. A change to the pod's annotations wakes it.
"""

import sys
from collections.abc import Generator

import anyio

from berthd.actors.hub import Hub
from berthd.actors.messages import WAKER, WRITER, TurnedAway, Write
from berthd.cluster.port import Verb, request
from berthd.decide.placement.extender import extender_fit
from berthd.model.formats.times import format_micro_time
from berthd.model.pod import PODS
from berthd.state.session import Session
from berthd.state.views import Memo

WOKEN_AT = "berthd.io/woken-at"

_PAUSE_SECONDS = 0.5
_MOST_PODS = 5000
"""The others are left to kube-scheduler's own timer."""


async def run_waker(hub: Hub) -> None:
    memo = Memo()
    turned_away: dict[str, TurnedAway] = {}
    async for messages in hub.inbox(WAKER).batches(tick_seconds=5):
        shared: dict[tuple[str, ...], tuple[str, ...]] = {}
        for refused in messages:
            if isinstance(refused, TurnedAway) and len(turned_away) < _MOST_PODS:
                nodes = shared.setdefault(refused.nodes, tuple(map(sys.intern, refused.nodes)))
                turned_away[refused.uid] = TurnedAway(refused.pod, refused.uid, nodes)
        if not turned_away:
            continue
        session = hub.session(memo)
        for refused in await hub.pacer.run(_take_those_that_fit(session, turned_away)):
            patch = {"metadata": {"uid": refused.uid, "annotations": {WOKEN_AT: format_micro_time(session.now)}}}
            await hub.inbox(WRITER).send(Write("wake", request(Verb.MERGE_PATCH, PODS, refused.pod, patch, "status")))
        await anyio.sleep(_PAUSE_SECONDS)


def _take_those_that_fit(
    session: Session, turned_away: dict[str, TurnedAway]
) -> Generator[None, None, list[TurnedAway]]:
    fitting = []
    verdicts: dict[object, bool] = {}
    for refused in list(turned_away.values()):
        pod = session.snapshot.unplaced.get(refused.uid)
        if pod and (key := (pod.equivalence_key, refused.nodes)) not in verdicts:
            verdicts[key] = (
                next(extender_fit(session, pod).ranked(session.table.named(refused.nodes)), None) is not None
            )
        if pod and verdicts[key]:
            fitting.append(refused)
        if pod is None or verdicts[key]:
            del turned_away[refused.uid]
        yield
    return fitting
