"""Tells of life beside, or in the place of, another scheduler: shared and over-filled nodes, held room that was taken,
and what pods ask for that berthd does not enforce.

It evicts nobody. A kubelet rejects the pods that come after its node is full, and their controllers replace them; an
eviction from here would take a second pod for the same fault.
"""

import time
from collections import Counter as Tally
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import anyio
from prometheus_client import Gauge

from berthd.actors.controllers.held_room import watch_held_room
from berthd.actors.hub import Hub, StatusPart, first_few
from berthd.actors.messages import WRITER, Write
from berthd.actors.notices import KubeEvent, Subject, about
from berthd.cluster.port import Verb, request
from berthd.decide.shared_nodes import Excess, other_schedulers, overfill, shared_with
from berthd.decide.unenforced import NOT_ENFORCED, not_enforced
from berthd.model.node import Node
from berthd.model.pod import PODS, Pod
from berthd.model.policy.root import Policy
from berthd.state.node_state import NodeState
from berthd.state.snapshot import Snapshot

_SHORTEST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 10.0
_PAUSE_PER_SECOND_OF_WORK = 20
_PODS_TOLD_PER_PASS = 200
_WRITE_AGAIN_SECONDS = 60.0
_PENDING_PODS_PER_STEP = 100

_Asks = list[tuple[Pod, tuple[str, ...]]]
"""Pods of berthd's, each with what it asks for in vain."""


@dataclass(frozen=True, slots=True)
class _Findings:
    """About one node."""

    node: Node
    pods: Mapping[str, Pod]
    others: Tally[str]
    excesses: list[Excess]
    asks: _Asks


async def run_neighbours(hub: Hub) -> None:
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch_held_room, hub)
        await _survey(hub)


async def _survey(hub: Hub) -> None:
    watch = _Watch(hub)
    hub.status["neighbours"], hub.status["notEnforced"] = watch.sharing_status, watch.asks_status
    await hub.synced.wait()
    while True:
        started_at = anyio.current_time()
        if not hub.in_burst:
            await hub.pacer.run(watch.look(hub.snapshot, hub.policy))
        pause_seconds = (anyio.current_time() - started_at) * _PAUSE_PER_SECOND_OF_WORK
        if hub.leading:
            await watch.tell_pods(time.time())
        await anyio.sleep(min(max(pause_seconds, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))


def _asks_of(pods: Iterable[Pod], snapshot: Snapshot, policy: Policy) -> _Asks:
    ours = (pod for pod in pods if policy.schedules(pod) and not pod.reserved_for)
    return [(pod, features) for pod in ours if (features := not_enforced(snapshot, pod))]


class _Watch:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._seen: tuple[object, Policy] = None, hub.policy
        """The stamps stand for the snapshot, which would hold seconds of old reports, all to be freed in one step."""
        self._nodes: dict[str, _Findings] = {}
        self._pending: _Asks = []
        self._told_at: dict[str, float] = {}
        """By uid, until the pod shows the annotation."""
        shared = Gauge("berthd_shared_nodes", "Nodes with other schedulers' pods.", registry=hub.registry)
        shared.set_function(lambda: sum(bool(each.others) for each in self._nodes.values()))
        overfilled = Gauge(
            "berthd_overfilled_nodes", "Nodes whose pods ask more than they have.", registry=hub.registry
        )
        overfilled.set_function(lambda: sum(bool(each.excesses) for each in self._nodes.values()))

    def look(self, snapshot: Snapshot, policy: Policy) -> Generator[None, None, None]:
        (old_stamps, old_policy), self._seen = self._seen, (snapshot.stamps, policy)
        if snapshot.stamps is old_stamps and policy is old_policy:
            return
        nodes = {}
        for state in snapshot.states:
            known = self._nodes.get(state.node.name)
            if known and known.pods is state.pods and known.node is state.node and policy is old_policy:
                nodes[state.node.name] = known
            elif policy.manages(state.node):
                nodes[state.node.name] = self._examine(state, known, snapshot, policy)
                yield
        pending: _Asks = []
        waiting = snapshot.unplaced.values()
        while some := list(islice(waiting, _PENDING_PODS_PER_STEP)):
            pending += _asks_of(some, snapshot, policy)
            yield
        self._nodes, self._pending = nodes, pending

    def _examine(self, state: NodeState, known: _Findings | None, snapshot: Snapshot, policy: Policy) -> _Findings:
        node, others, excesses = state.node, other_schedulers(state, policy), overfill(state)
        if excesses and not (known and known.excesses) and self._hub.leading:
            note = (
                f"Its pods ask for more than it has ({'; '.join(map(str, excesses))}).{shared_with(state, policy)} "
                "berthd evicts nobody for this: the kubelet rejects the pods that came last."
            )
            self._hub.events.send(KubeEvent(Subject("Node", node.name, node.uid), "Overfilled", note, warning=True))
        return _Findings(node, state.pods, others, excesses, _asks_of(state.pods.values(), snapshot, policy))

    def _asks(self) -> Iterator[tuple[Pod, tuple[str, ...]]]:
        yield from self._pending
        for findings in self._nodes.values():
            yield from findings.asks

    async def tell_pods(self, now: float) -> None:
        """The annotation lasts as long as the pod, and keeps the next leader from sending the Event again."""
        hub = self._hub
        if not hub.gate.dry_run:
            self._told_at = {uid: at for uid, at in self._told_at.items() if now - at < _WRITE_AGAIN_SECONDS}
        elif len(self._told_at) >= _PODS_TOLD_PER_PASS:
            return
        untold = (
            (pod, named)
            for pod, features in self._asks()
            if pod.uid not in self._told_at and pod.annotations.get(NOT_ENFORCED) != (named := ", ".join(features))
        )
        for pod, named in list(islice(untold, _PODS_TOLD_PER_PASS)):
            self._told_at[pod.uid] = now
            note = f"berthd schedules this pod as {pod.shape.scheduler}, and does not enforce {named}"
            hub.events.send(KubeEvent(about(pod), "NotEnforced", note, warning=True))
            patch = {"metadata": {"uid": pod.uid, "annotations": {NOT_ENFORCED: named}}}
            await hub.inbox(WRITER).send(
                Write("not-enforced", request(Verb.MERGE_PATCH, PODS, pod.key, patch, "status"))
            )

    def sharing_status(self) -> StatusPart:
        nodes = self._nodes.items()
        overfilled = {name: "; ".join(map(str, each.excesses)) for name, each in nodes if each.excesses}
        shared = {name: dict(each.others) for name, each in nodes if each.others}
        problems = [f"node {name} is over-filled ({excess})" for name, excess in overfilled.items()]
        details = {"sharedNodes": shared, "overfilledNodes": overfilled}
        return StatusPart(details, first_few(problems, "over-filled nodes"))

    def asks_status(self) -> StatusPart:
        pods: dict[str, list[str]] = {}
        for pod, features in self._asks():
            for feature in features:
                pods.setdefault(feature, []).append(pod.key)
        details = {feature: {"pods": len(keys), "example": min(keys)} for feature, keys in sorted(pods.items())}
        problems = [
            f"berthd does not enforce {feature} (pods that ask: {each['pods']}, such as {each['example']})"
            for feature, each in details.items()
        ]
        return StatusPart(details, first_few(problems, "what is not enforced"))
