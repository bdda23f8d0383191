"""Places the pods that are costly to evaluate beside the scheduler's main loop, so that they wait and others do not.

A pod comes here when one step of its decision has used up its limit. Each namespace has a task of its own, which runs
without a limit, at the pacer's low priority. The columns that it computes are handed back to the main loop, where the
pod's replicas are then usually cheap.
"""

from collections.abc import Generator, Hashable
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup

from berthd.actors.hub import Hub
from berthd.actors.messages import SCHEDULER, Outcome
from berthd.actors.pacing import DutyCycle, working_clock
from berthd.actors.scheduler.decisions import Decisions
from berthd.decide.placement.cycle import Placed, Waiting, schedule_lanes
from berthd.decide.queues.order import lanes_of, urgency
from berthd.model.groups import group_named_by
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.views import Memo

_MAX_PAUSES = 50
"""A step of about 150 ms. It is shared among a namespace's costly pods, so that finding them stays cheap."""
_MIN_PAUSES = 2
_MAX_NAMESPACES_AT_ONCE = 8
_DECISIONS_PER_ROUND, _SECONDS_PER_ROUND = 256, 1.0
_REST_PER_REFUSING_SECOND, _LONGEST_REST_SECONDS = 5, 30.0


@dataclass(slots=True)
class SlowRound:
    """What one round has decided, and what the allocator said to it."""

    session: Session
    decisions: Decisions = field(default_factory=Decisions)
    outcomes: tuple[Outcome, ...] = ()
    returned: list[str] = field(default_factory=list)
    """The uids of the pods that go back to the scheduling queue."""


def _workload_of(pod: Pod) -> Hashable:
    return group_named_by(pod) or pod.shape


class SlowLane:
    def __init__(self, hub: Hub, tasks: TaskGroup) -> None:
        self._hub, self._tasks = hub, tasks
        self._workloads: dict[str, dict[Hashable, dict[str, str]]] = {}
        """By namespace, then by gang or shape: from each pod's uid to its key."""
        self._scopes: set[anyio.CancelScope] = set()
        self._running = anyio.Semaphore(_MAX_NAMESPACES_AT_ONCE)
        self._finished: list[SlowRound] = []

    def pause_limit(self, pod: Pod) -> float | None:
        """Return how often the main loop may pause in one step for this pod, or None if the pod belongs here."""
        workloads = self._workloads.get(pod.namespace)
        if not workloads:
            return _MAX_PAUSES
        return None if _workload_of(pod) in workloads else max(_MAX_PAUSES // (1 + len(workloads)), _MIN_PAUSES)

    def add(self, pod: Pod) -> None:
        if pod.namespace not in self._workloads:
            self._workloads[pod.namespace] = {}
            self._scopes.add(scope := anyio.CancelScope())
            self._tasks.start_soon(self._run, pod.namespace, scope)
        self._workloads[pod.namespace].setdefault(_workload_of(pod), {})[pod.uid] = pod.key

    def examples(self) -> tuple[str, ...]:
        """Return the key of one pod here for each namespace."""
        firsts = (next(iter(workloads.values())) for workloads in self._workloads.values() if workloads)
        return tuple(next(iter(pods.values())) for pods in firsts)

    def take_finished(self) -> list[SlowRound]:
        finished, self._finished = self._finished, []
        return finished

    def stop(self) -> None:
        for scope in self._scopes:
            scope.cancel()

    async def _run(self, namespace: str, scope: anyio.CancelScope) -> None:
        hub, workloads = self._hub, self._workloads[namespace]
        rounds = DutyCycle(_REST_PER_REFUSING_SECOND, _LONGEST_REST_SECONDS)
        with scope:
            while workloads:
                async with self._running:
                    made = SlowRound(hub.session(Memo()))
                    done = await hub.pacer.run(rounds.round(_decide(made, workloads)))
                    if made.decisions.transactions:
                        made.outcomes = await hub.submit(made.decisions.transactions, is_costly=True)
                made.returned = [uid for workload in done for uid in workloads.pop(workload, ())]
                self._finished.append(made)
                hub.inbox(SCHEDULER).wake()
                if not made.decisions.placed:
                    await anyio.sleep(rounds.rest_seconds)
        self._scopes.discard(scope)
        del self._workloads[namespace]


def _decide(made: SlowRound, workloads: dict[Hashable, dict[str, str]]) -> Generator[None, None, set[Hashable]]:
    """Decide about the most urgent pods, and return the workloads that have had their turn or have changed."""
    session, started_at = made.session, working_clock()
    unplaced = session.snapshot.unplaced
    pods = sorted(filter(None, (unplaced.get(uid) for uids in workloads.values() for uid in uids)), key=urgency)
    done = workloads.keys() - set(map(_workload_of, pods))
    for decision in schedule_lanes(session, (), lanes_of(session, pods)):
        if isinstance(decision, Placed | Waiting):
            made.decisions.add(decision)
            pod = decision.pods[0] if isinstance(decision, Placed) else decision.pod
            done.add(_workload_of(pod))
            is_enough = len(made.decisions) >= _DECISIONS_PER_ROUND or working_clock() - started_at > _SECONDS_PER_ROUND
            if is_enough and (isinstance(decision, Placed) or not group_named_by(pod)):  # a gang is refused whole
                break
        yield
    return done
