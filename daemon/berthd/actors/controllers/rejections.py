"""Publishes what the NUMA ledger learns: kubelets' rejections, what nodes align, and uncertain predictions."""

import time
from collections.abc import Generator, Sequence

from msgspec import Struct
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import REJECTIONS, WRITER, KubeEvent, StatusPart, Write, about, first_few
from berthd.cluster.port import Request, Verb, request
from berthd.decide.numa.annotations import aligns_patch, uncertainty_patches
from berthd.decide.numa.description import problem_of
from berthd.kubelet.demand import demand_of
from berthd.kubelet.verdicts import REJECTION_REASONS
from berthd.model.formats.times import format_duration
from berthd.model.node import NODES
from berthd.model.pod import PODS, Pod
from berthd.model.policy.numa import NumaSection
from berthd.model.topology import REPORT_KINDS
from berthd.model.topology.prediction import prediction_of
from berthd.state.changes import changed_rows
from berthd.state.node_state import NodeState
from berthd.state.numa.ledger import was_rejected
from berthd.state.snapshot import Snapshot
from berthd.state.store import Version

_RETRY_SECONDS = 10.0


async def run_rejections(hub: Hub) -> None:
    rejections = Counter(
        "berthd_kubelet_rejections", "Pods that a kubelet refused to align.", ["reason"], registry=hub.registry
    )
    for reason in REJECTION_REASONS:
        rejections.labels(reason)
    publish_status = hub.own_status("numa")
    publish_status(_NumaStatus((), hub.policy.numa))
    await hub.synced.wait()
    seen: Version[Pod] = hub.snapshot.objects(PODS)  # what had failed before the start is not news
    annotator = _Annotator(hub)
    async for _ in hub.inbox(REJECTIONS).batches(_RETRY_SECONDS):
        await hub.pacer.run(annotator.reconcile())
        publish_status(_NumaStatus(hub.snapshot.states, hub.policy.numa))
        before, seen = seen, hub.snapshot.objects(PODS)
        for key in seen.changed_since(before):
            pod = seen.get(key)
            if pod and was_rejected(pod) and demand_of(pod.shape):
                old = before.get(key)
                if not (old and old.uid == pod.uid and was_rejected(old)):
                    rejections.labels(pod.status_reason).inc()
                    hub.send_event(KubeEvent(about(pod), "KubeletRejected", _note(hub, pod), warning=True))


def _note(hub: Hub, pod: Pod) -> str:
    state, demand = hub.snapshot.state(pod.node), demand_of(pod.shape)
    known = state.ledger.rejections if state and state.ledger else ()
    count = next((rejection.count for rejection in known if rejection.demand == demand), 1)
    backoff = format_duration(hub.policy.numa.backoff_seconds(count))
    although = ", although berthd predicted its admission" if prediction_of(pod) else ""
    return (
        f"The kubelet on {pod.node} rejected the pod with {pod.status_reason}{although}. Pods of this shape stay off "
        f"that node until its topology report changes, or for {backoff}."
    )


class _NumaStatus(Struct, frozen=True):
    states: Sequence[NodeState]
    section: NumaSection

    def render(self) -> StatusPart:
        unusable = {state.node.name: problem for state in self.states if (problem := problem_of(state, self.section))}
        problems = [f"node {name} takes no aligned pods: {problem}" for name, problem in unusable.items()]
        reporting = sum(1 for state in self.states if state.ledger and state.ledger.merged)
        details = {"reportingNodes": reporting, "unusableNodes": unusable}
        return StatusPart(details, first_few(problems, "topology reports"))


class _Annotator:
    """Annotates Nodes and pods. It sends a patch again every `_RETRY_SECONDS`, until the watch shows its effect."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._seen = Snapshot()
        self._sent_at: dict[str, dict[Request, float]] = {}
        """By node, the patches that are still needed."""
        self._checked: dict[str, tuple[object, ...]] = {}
        """By node, what its own annotation was last found right for."""

    def reconcile(self) -> Generator[None, None, None]:
        snapshot = self._hub.snapshot if self._hub.leading and not self._hub.gate.dry_run else Snapshot()
        before, self._seen = self._seen, snapshot
        waiting, self._sent_at = self._sent_at, {}
        rows = snapshot.table.rows
        if snapshot.table is not before.table:
            self._checked = {}
        for row in {*changed_rows(before, snapshot), *(rows[name] for name in waiting if name in rows)}:
            state = snapshot.states[row]
            if state.ledger is None or not self._hub.policy.manages(state.node):
                continue
            name, now = state.node.name, time.monotonic()
            for patch in self._patches(snapshot, state):
                sent_at = waiting.get(name, {}).get(patch, -_RETRY_SECONDS)
                if now >= sent_at + _RETRY_SECONDS and self._hub.inbox(WRITER).offer(Write("numa", patch)):
                    sent_at = now
                self._sent_at.setdefault(name, {})[patch] = sent_at
            yield

    def _patches(self, snapshot: Snapshot, state: NodeState) -> list[Request]:
        patches = [request(Verb.MERGE_PATCH, PODS, pod.key, body, "status") for pod, body in uncertainty_patches(state)]
        name = state.node.name
        is_stored = any(snapshot.objects(kind).get(name) for kind in REPORT_KINDS)
        inputs = (state.node, state.ledger and state.ledger.basis, is_stored)
        if self._checked.get(name) != inputs:
            if body := aligns_patch(state, self._hub.policy.numa, is_stored):
                patches.append(request(Verb.MERGE_PATCH, NODES, name, body, "status"))
            else:
                self._checked[name] = inputs
        return patches
