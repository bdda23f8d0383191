"""Tells of pods that a kubelet refused, and of nodes that take no aligned pods. The ledger does the keeping off."""

from collections.abc import Sequence

from msgspec import Struct
from prometheus_client import Counter

from berthd.actors.hub import Hub
from berthd.actors.messages import REJECTIONS, KubeEvent, StatusPart, about, first_few
from berthd.decide.numa.description import problem_of
from berthd.kubelet.demand import demand_of
from berthd.kubelet.verdicts import REJECTION_REASONS
from berthd.model.formats.times import format_duration
from berthd.model.pod import PODS, Pod
from berthd.model.policy.numa import NumaSection
from berthd.model.topology.prediction import prediction_of
from berthd.state.node_state import NodeState
from berthd.state.numa.ledger import was_rejected
from berthd.state.store import Version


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
    async for _ in hub.inbox(REJECTIONS).batches():
        publish_status(_NumaStatus(hub.snapshot.states, hub.policy.numa))
        before, seen = seen, hub.snapshot.objects(PODS)
        for key in seen.changed_since(before):
            pod = seen.get(key)
            if pod and was_rejected(pod) and demand_of(pod.shape):
                old = before.get(key)
                if not (old and old.uid == pod.uid and was_rejected(old)):
                    rejections.labels(pod.status_reason).inc()
                    hub.events.send(KubeEvent(about(pod), "KubeletRejected", _note(hub, pod), warning=True))


def _note(hub: Hub, pod: Pod) -> str:
    state, demand = hub.snapshot.state(pod.node), demand_of(pod.shape)
    known = state.ledger.rejections if state and state.ledger else ()
    count = next((each.count for each in known if each.demand == demand), 1)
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
