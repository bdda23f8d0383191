"""Sends an event when a pod starts to wait on a queue's maximum, and another when it stops."""

from berthd.actors.hub import Hub
from berthd.actors.messages import allocation_event
from berthd.actors.pacing import Allowance
from berthd.decide.gangs.refusals import GangDoesNotFit
from berthd.decide.placement.cycle import Waiting
from berthd.decide.queues.quota import OverMaximum
from berthd.model.pod import Pod
from berthd.state.session import Session

_RECORDS_PER_MINUTE = 1200


class QueueWaits:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._allowance = hub, Allowance()
        self._told: dict[str, str] = {}
        """From a pod's uid to the full queue's path."""

    def record_waiting(self, waiting: Waiting, session: Session) -> None:
        """Tell a pod that it waits. One that the rate limit leaves out is told at a later retry."""
        pod, refusal, unplaced = waiting.pod, waiting.refusal, session.snapshot.unplaced
        refusal = refusal.refusal if isinstance(refusal, GangDoesNotFit) else refusal
        is_news = isinstance(refusal, OverMaximum) and pod.uid not in self._told
        if isinstance(refusal, OverMaximum) and is_news and self._allowance.take(1, _RECORDS_PER_MINUTE, session.now):
            if len(self._told) > 2 * len(unplaced):
                self._told = {uid: path for uid, path in self._told.items() if uid in unplaced}
            self._told[pod.uid] = refusal.queue
            self._hub.send_event(allocation_event(pod, f"Request {pod.uid} waits: {refusal}"))

    def record_placed(self, pods: list[Pod]) -> None:
        for pod in pods if self._told else ():
            if path := self._told.pop(pod.uid, None):
                self._hub.send_event(allocation_event(pod, f"Request {pod.uid} fits queue {path} again"))
