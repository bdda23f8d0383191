"""Reports nodes that other schedulers share or over-fill, and pod features that berthd does not enforce.

It evicts nobody. A kubelet rejects the pods that come after its node is full, and their controllers replace them; an
eviction from here would take a second pod for the same fault.
"""

import time
from collections.abc import Generator, Iterable, Mapping
from itertools import islice

import anyio
from msgspec import Struct
from prometheus_client import Gauge

from berthd.actors.hub import Hub
from berthd.actors.messages import SHARED_NODES, WRITER, KubeEvent, StatusPart, Subject, Write, about, first_few
from berthd.actors.pacing import DutyCycle
from berthd.cluster.port import Verb, request
from berthd.decide.shared_nodes import Excess, other_schedulers, overfill, shared_with
from berthd.decide.unenforced import NOT_ENFORCED, not_enforced
from berthd.model.node import Node
from berthd.model.pod import PODS, Pod
from berthd.state.node_state import NodeState
from berthd.state.session import Session
from berthd.state.views import Memo

_REST_PER_WORKING_SECOND = 200
_SHORTEST_REST_SECONDS, _LONGEST_REST_SECONDS = 0.5, 10.0
_TICK_SECONDS = 1.0
_PODS_TOLD_PER_PASS = 200
_WRITE_AGAIN_SECONDS = 60.0
_PENDING_PODS_PER_STEP = 100

_UnenforcedPod = tuple[Pod, tuple[str, ...]]
_Unenforced = list[_UnenforcedPod]
"""Pods of berthd's, each with the features that it uses and berthd does not enforce."""


class _NodeFindings(Struct, frozen=True, gc=False):
    node: Node
    pods: Mapping[str, Pod]
    other_schedulers: dict[str, int]
    excesses: tuple[Excess, ...]
    unenforced: tuple[_UnenforcedPod, ...]


class _SharingStatus(Struct, frozen=True):
    nodes: Mapping[str, _NodeFindings]

    def render(self) -> StatusPart:
        nodes = self.nodes.items()
        overfilled = {name: "; ".join(map(str, found.excesses)) for name, found in nodes if found.excesses}
        shared = {name: found.other_schedulers for name, found in nodes if found.other_schedulers}
        problems = [f"node {name} is over-filled ({excess})" for name, excess in overfilled.items()]
        details = {"sharedNodes": shared, "overfilledNodes": overfilled}
        return StatusPart(details, first_few(problems, "over-filled nodes"))


class _UnenforcedStatus(Struct, frozen=True):
    pods: _Unenforced

    def render(self) -> StatusPart:
        users: dict[str, list[str]] = {}
        for pod, features in self.pods:
            for feature in features:
                users.setdefault(feature, []).append(pod.key)
        details = {feature: {"pods": len(keys), "example": min(keys)} for feature, keys in sorted(users.items())}
        problems = [
            f"berthd does not enforce {feature} (pods that ask: {use['pods']}, such as {use['example']})"
            for feature, use in details.items()
        ]
        return StatusPart(details, first_few(problems, "what is not enforced"))


async def run_shared_nodes(hub: Hub) -> None:
    survey, is_outdated = _Survey(hub), True
    passes = DutyCycle(_REST_PER_WORKING_SECOND, _LONGEST_REST_SECONDS, _SHORTEST_REST_SECONDS)
    await hub.synced.wait()
    async for messages in hub.inbox(SHARED_NODES).batches(_TICK_SECONDS):
        is_outdated = is_outdated or bool(messages)
        if is_outdated and not hub.in_burst:
            is_outdated = False
            await hub.pacer.run(passes.round(survey.reconcile(hub.session(survey.memo))))
        if hub.leading:
            await survey.tell_pods(time.time())
        await anyio.sleep(passes.rest_seconds)


def _unenforced(pods: Iterable[Pod], session: Session) -> _Unenforced:
    ours = (pod for pod in pods if session.policy.schedules(pod) and not pod.reserved_for)
    return [(pod, features) for pod in ours if (features := not_enforced(session, pod))]


class _Survey:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._policy, self.memo = hub, hub.policy, Memo()
        self._nodes: dict[str, _NodeFindings] = {}
        self._unenforced: _Unenforced = []
        self._told_at: dict[str, float] = {}
        """By uid, until the pod shows the annotation."""
        self._publish_sharing, self._publish_unenforced = hub.own_status("neighbours"), hub.own_status("notEnforced")
        self._shared = Gauge("berthd_shared_nodes", "Nodes with other schedulers' pods.", registry=hub.registry)
        self._overfilled = Gauge(
            "berthd_overfilled_nodes", "Nodes whose pods ask more than they have.", registry=hub.registry
        )
        self._publish()

    def reconcile(self, session: Session) -> Generator[None, None, None]:
        snapshot, policy = session.snapshot, session.policy
        has_same_policy, self._policy = policy is self._policy, policy
        nodes = {}
        for state in snapshot.states:
            known = self._nodes.get(state.node.name)
            if known and known.pods is state.pods and known.node is state.node and has_same_policy:
                nodes[state.node.name] = known
            elif policy.manages(state.node):
                nodes[state.node.name] = self._examine(state, known, session)
                yield
        unenforced: _Unenforced = []
        pending = snapshot.unplaced.values()
        while pods := list(islice(pending, _PENDING_PODS_PER_STEP)):
            unenforced += _unenforced(pods, session)
            yield
        self._nodes = nodes
        self._unenforced = unenforced + [use for found in nodes.values() for use in found.unenforced]
        self._publish()

    def _publish(self) -> None:
        self._publish_sharing(_SharingStatus(self._nodes))
        self._publish_unenforced(_UnenforcedStatus(self._unenforced))
        self._shared.set(sum(1 for found in self._nodes.values() if found.other_schedulers))
        self._overfilled.set(sum(1 for found in self._nodes.values() if found.excesses))

    def _examine(self, state: NodeState, known: _NodeFindings | None, session: Session) -> _NodeFindings:
        node, excesses = state.node, overfill(state)
        if excesses and not (known and known.excesses) and self._hub.leading:
            note = (
                f"Its pods ask for more than it has ({'; '.join(map(str, excesses))})."
                f"{shared_with(state, session.policy)} "
                "berthd evicts nobody for this: the kubelet rejects the pods that came last."
            )
            self._hub.send_event(KubeEvent(Subject("Node", node.name, node.uid), "Overfilled", note, warning=True))
        unenforced = _unenforced(state.pods.values(), session)
        return _NodeFindings(
            node, state.pods, dict(other_schedulers(state, session.policy)), tuple(excesses), tuple(unenforced)
        )

    async def tell_pods(self, now: float) -> None:
        """Send each pod an Event about what is not enforced, and annotate it so that no later leader repeats that."""
        hub = self._hub
        if not hub.gate.dry_run:
            self._told_at = {uid: at for uid, at in self._told_at.items() if now - at < _WRITE_AGAIN_SECONDS}
        elif len(self._told_at) >= _PODS_TOLD_PER_PASS:
            return
        untold = (
            (pod, named)
            for pod, features in self._unenforced
            if pod.uid not in self._told_at and pod.annotations.get(NOT_ENFORCED) != (named := ", ".join(features))
        )
        for pod, named in list(islice(untold, _PODS_TOLD_PER_PASS)):
            self._told_at[pod.uid] = now
            note = f"berthd schedules this pod as {pod.shape.scheduler}, and does not enforce {named}"
            hub.send_event(KubeEvent(about(pod), "NotEnforced", note, warning=True))
            patch = {"metadata": {"uid": pod.uid, "annotations": {NOT_ENFORCED: named}}}
            await hub.inbox(WRITER).send(
                Write("not-enforced", request(Verb.MERGE_PATCH, PODS, pod.key, patch, "status"))
            )
