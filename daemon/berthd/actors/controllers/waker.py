"""Wakes kube-scheduler's pods that berthd turned away, once they would fit.

kube-scheduler tries such a pod again when a pod or node changes, but knows nothing of topology reports, holds or
berthd's policy, and would wait five minutes. A change to the pod's annotations wakes it.
"""

import sys
from collections.abc import Generator

import anyio

from berthd.actors.hub import Hub
from berthd.actors.mailbox import Address
from berthd.actors.messages import WRITER, Message, Write
from berthd.cluster.port import Verb, request
from berthd.decide.placement.extender import guest_fit
from berthd.model.formats.times import format_micro_time
from berthd.model.pod import PODS
from berthd.state.session import Session
from berthd.state.views import Memo

WOKEN_AT = "berthd.io/woken-at"

_PAUSE_SECONDS = 0.5
_MOST_PODS = 5000
"""The others are left to kube-scheduler's own timer."""


class TurnedAway(Message, frozen=True):
    pod: str
    uid: str
    nodes: tuple[str, ...]


WAKER: Address[TurnedAway] = Address("waker", TurnedAway, 1024)


async def run_waker(hub: Hub) -> None:
    memo = Memo()
    turned_away: dict[str, TurnedAway] = {}
    async for waiting in hub.follow(WAKER).batches(tick_seconds=5):
        shared: dict[tuple[str, ...], tuple[str, ...]] = {}
        for each in waiting:
            if len(turned_away) < _MOST_PODS:
                nodes = shared.setdefault(each.nodes, tuple(map(sys.intern, each.nodes)))
                turned_away[each.uid] = TurnedAway(each.pod, each.uid, nodes)
        if not turned_away:
            continue
        session = hub.session(memo)
        for each in await hub.pacer.run(_take_those_that_fit(session, turned_away)):
            patch = {"metadata": {"uid": each.uid, "annotations": {WOKEN_AT: format_micro_time(session.now)}}}
            await hub.inbox(WRITER).send(Write("wake", request(Verb.MERGE_PATCH, PODS, each.pod, patch, "status")))
        await anyio.sleep(_PAUSE_SECONDS)


def _take_those_that_fit(
    session: Session, turned_away: dict[str, TurnedAway]
) -> Generator[None, None, list[TurnedAway]]:
    fitting = []
    verdicts: dict[object, bool] = {}
    for each in list(turned_away.values()):
        pod = session.snapshot.unplaced.get(each.uid)
        if pod and (key := (pod.equivalence_key, each.nodes)) not in verdicts:
            verdicts[key] = next(guest_fit(session, pod).ranked(session.table.named(each.nodes)), None) is not None
        if pod and verdicts[key]:
            fitting.append(each)
        if pod is None or verdicts[key]:
            del turned_away[each.uid]
        yield
    return fitting
