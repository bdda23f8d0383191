"""The scheduler actor: places due pods in a session, and submits the placements as one plan."""

from collections import Counter as Tally
from collections.abc import Generator

from prometheus_client import Counter

from berthd.actors.backlog import Backlog
from berthd.actors.conditions import Conditions
from berthd.actors.hub import Board, Hub, StatusPart
from berthd.actors.mailbox import Address
from berthd.decide.scheduling import Placed, Waiting, schedule
from berthd.decide.steps import Bind, Group
from berthd.model.pod import Pod
from berthd.state.session import Session
from berthd.state.store import EMPTY, Version
from berthd.state.views import Memo

SCHEDULER: Address[None] = Address("scheduler")
WAITING: Board[Version[Waiting]] = Board(EMPTY)
"""By uid: berthd's pending pods that were tried, with the last refusal of each. Empty on a standby."""

_TICK_SECONDS = 0.1
_DECISIONS_PER_SESSION = 256
"""A more urgent pod that arrives in a burst waits for at most this many others."""


async def run_scheduler(hub: Hub) -> None:
    backlog, memo, conditions = Backlog(), Memo(), Conditions(hub)
    decisions = Counter("berthd_decisions", "Attempts to place a pod, by result.", ["result"], registry=hub.registry)
    hub.status["pending"] = lambda: _status(hub)
    inbox = hub.follow(SCHEDULER)
    async for _ in inbox.batches(_TICK_SECONDS):
        if not hub.leading:
            backlog = Backlog()
            hub.post(WAITING, EMPTY)
            continue
        session = hub.session(memo)
        backlog.follow(session.snapshot, session.policy, session.now)
        groups: list[Group] = []
        if due := backlog.due():
            groups, refused = await hub.pacer.run(_decide(session, due), placement=True)
            for waiting in refused:
                backlog.park(waiting)
                conditions.note(waiting)
            decisions.labels("placed").inc(sum(map(len, groups)))
            decisions.labels("refused").inc(len(refused))
            inbox.wake()  # for the pods that this session did not reach, and those that the allocator refuses
        hub.post(WAITING, backlog.waiting.publish())
        if groups:
            outcomes = await hub.submit(groups)
            for group, outcome in zip(groups, outcomes, strict=True):
                backlog.note_outcome([step.uid for step in group if isinstance(step, Bind)], outcome.refused)
        await conditions.write_due(hub.read(WAITING), session.now)


def _decide(session: Session, due: list[Pod]) -> Generator[None, None, tuple[list[Group], list[Waiting]]]:
    groups: list[Group] = []
    refused: list[Waiting] = []
    for decision in schedule(session, due):
        if isinstance(decision, Placed):
            groups.append(tuple(Bind(pod.key, pod.uid, pod.node) for pod in decision.pods))
        else:
            refused.append(decision)
        if len(groups) + len(refused) >= _DECISIONS_PER_SESSION:
            break
        yield
    return groups, refused


def _status(hub: Hub) -> StatusPart:
    waiting = hub.read(WAITING)
    reasons = Tally(each.refusal.summary() for each in waiting.values())
    return StatusPart({"pods": len(waiting), "reasons": dict(reasons.most_common(20))})
