"""Records for pods that wait on a queue's maximum: one when the wait starts, and one when it ends."""

from berthd.actors.messages import EventRecorder
from berthd.actors.pacing import Allowance
from berthd.decide.gangs.refusals import GangDoesNotFit
from berthd.decide.placement.cycle import Waiting
from berthd.decide.queues.quota import OverMaximum
from berthd.model.pod import Pod
from berthd.state.session import Session

_RECORDS_PER_MINUTE = 1200


class QueueWaits:
    def __init__(self, events: EventRecorder) -> None:
        self._events, self._allowance = events, Allowance()
        self._told: dict[str, str] = {}
        """From a pod's uid to the full queue's path."""

    def record_waiting(self, waiting: Waiting, session: Session) -> None:
        """A pod that the rate leaves out is told at a later retry."""
        pod, refusal, unplaced = waiting.pod, waiting.refusal, session.snapshot.unplaced
        refusal = refusal.refusal if isinstance(refusal, GangDoesNotFit) else refusal
        is_news = isinstance(refusal, OverMaximum) and pod.uid not in self._told
        if isinstance(refusal, OverMaximum) and is_news and self._allowance.take(1, _RECORDS_PER_MINUTE, session.now):
            if len(self._told) > 2 * len(unplaced):
                self._told = {uid: path for uid, path in self._told.items() if uid in unplaced}
            self._told[pod.uid] = refusal.queue
            self._events.send_over_maximum(pod, refusal)

    def record_placed(self, pods: list[Pod]) -> None:
        for pod in pods if self._told else ():
            if path := self._told.pop(pod.uid, None):
                self._events.send_within_maximum(pod, path)
