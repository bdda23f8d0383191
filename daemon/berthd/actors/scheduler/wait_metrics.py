"""Measures how long pods and gangs waited before they were placed."""

from collections.abc import Sequence

from prometheus_client import Histogram

from berthd.actors.health import QueueSeries
from berthd.actors.hub import Hub
from berthd.actors.messages import Outcome
from berthd.actors.scheduler.decisions import Decisions
from berthd.decide.gangs.members import gang_named
from berthd.decide.queues.membership import membership
from berthd.decide.steps import Bind
from berthd.model.groups import GroupName, group_named_by
from berthd.model.pausing import checkpoint
from berthd.model.pod import Pod
from berthd.state.session import Session

_BUCKETS_SECONDS = (2, 10, 30, 120, 600, 1800, 7200, 28800, 86400)
"""A pod's creation time is in whole seconds, so there is no shorter one."""


class WaitMetrics:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._pods, self._gangs = (
            QueueSeries(Histogram(name, meaning, ["queue"], buckets=_BUCKETS_SECONDS, registry=hub.registry))
            for name, meaning in (
                ("berthd_queue_wait_seconds", "From a pod's creation until it was placed."),
                ("berthd_queue_gang_wait_seconds", "From a gang's oldest pending pod until the gang could run."),
            )
        )

    def record(self, session: Session, made: Decisions, outcomes: Sequence[Outcome]) -> None:
        """`session` is the one that made the decisions, and has their pods on nodes."""
        if self._hub.gate.dry_run:
            return
        members, failed_before = membership(session), session.snapshot.bind_failures
        granted = {
            step.uid
            for transaction, outcome in zip(made.transactions, outcomes, strict=True)
            for step in transaction
            if isinstance(step, Bind) and not outcome.refused
        }
        oldest_members: dict[GroupName, Pod] = {}
        for pod in made.placed:
            checkpoint()
            if pod.uid in granted and pod.created_at and pod.uid not in failed_before:
                self._pods.of(members.of(pod)).observe(max(0.0, session.now - pod.created_at))
                if (name := group_named_by(pod)) and pod.created_at <= oldest_members.get(name, pod).created_at:
                    oldest_members[name] = pod
        for name, pod in oldest_members.items():
            checkpoint()
            gang = gang_named(session, name)
            earlier = [member for member in gang.counted(session) if member.uid not in granted] if gang else []
            if gang and gang.name == name and gang.group.members_short(earlier) > 0 and gang.is_complete(session):
                self._gangs.of(members.of(pod)).observe(max(0.0, session.now - pod.created_at))
