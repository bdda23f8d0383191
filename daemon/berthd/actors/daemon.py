"""Starts and stops the actors. They share one task group, so one that fails ends them all, and the process."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

from berthd.actors.allocator.actor import run_allocator
from berthd.actors.batch.actor import run_batch_calculator
from berthd.actors.cache.actor import run_cache, run_watches
from berthd.actors.controllers.claims import run_claims
from berthd.actors.controllers.election import run_election
from berthd.actors.controllers.held_room import run_held_room
from berthd.actors.controllers.pod_groups import run_pod_groups
from berthd.actors.controllers.queues import run_queues
from berthd.actors.controllers.rejections import run_rejections
from berthd.actors.controllers.relief import run_relief
from berthd.actors.controllers.reservation_objects import run_reservation_objects
from berthd.actors.controllers.shared_nodes import run_shared_nodes
from berthd.actors.controllers.waker import run_waker
from berthd.actors.forecaster.actor import run_forecaster
from berthd.actors.hub import Hub
from berthd.actors.messages import DRAINING, PUBLISHER, WRITER
from berthd.actors.preemptor.actor import run_preemptor
from berthd.actors.publisher.actor import run_publisher
from berthd.actors.rescheduler.actor import run_rescheduler
from berthd.actors.scheduler.actor import run_scheduler
from berthd.actors.writer.actor import run_writer
from berthd.cluster.embedded.api import EmbeddedCluster
from berthd.cluster.port import Cluster
from berthd.model.policy.cluster import ClusterSection

Actor = Callable[[Hub], Awaitable[None]]

PLANNERS: tuple[Actor, ...] = (
    run_scheduler,
    run_batch_calculator,
    run_forecaster,
    run_relief,
    run_preemptor,
    run_pod_groups,
    run_rescheduler,
    run_queues,
    run_rejections,
    run_shared_nodes,
    run_held_room,
    run_reservation_objects,
    run_claims,
    run_waker,
)
"""They own nothing that the API server does not have, so stopping may cancel them anywhere."""

_DRAIN_SECONDS = 5.0


@asynccontextmanager
async def open_cluster(section: ClusterSection) -> AsyncIterator[Cluster]:
    if section.is_embedded:
        yield EmbeddedCluster()
        return
    from berthd.cluster.kubernetes import connect

    async with connect(section) as cluster:
        yield cluster


class _Stage:
    """Actors that stop together."""

    def __init__(self, tasks: TaskGroup, hub: Hub, *actors: Actor) -> None:
        self._running = [(anyio.CancelScope(), anyio.Event()) for _ in actors]
        for actor, (scope, ended) in zip(actors, self._running, strict=True):
            tasks.start_soon(self._run, actor, hub, scope, ended)

    @staticmethod
    async def _run(actor: Actor, hub: Hub, scope: anyio.CancelScope, ended: anyio.Event) -> None:
        with scope:
            await actor(hub)
        ended.set()

    async def stop(self, within_seconds: float = 0.0) -> None:
        for scope, _ in self._running:
            scope.deadline = anyio.current_time() + within_seconds
        for _, ended in self._running:
            await ended.wait()


@asynccontextmanager
async def running(hub: Hub) -> AsyncIterator[None]:
    """Run the actors. Leaving the block drains: planning stops, what was granted is written, the Lease goes last."""
    try:
        async with anyio.create_task_group() as tasks:
            state = _Stage(tasks, hub, run_watches, run_cache, run_allocator)
            publisher, writer = _Stage(tasks, hub, run_publisher), _Stage(tasks, hub, run_writer)
            election, planners = _Stage(tasks, hub, run_election), _Stage(tasks, hub, *PLANNERS)
            await anyio.lowlevel.checkpoint()  # each actor takes its write handles before anybody reads
            yield
            await planners.stop()
            hub.own(DRAINING)(True)
            hub.inbox(WRITER).close()
            await writer.stop(_DRAIN_SECONDS)
            hub.inbox(PUBLISHER).close()
            await publisher.stop(_DRAIN_SECONDS)
            await election.stop()
            await state.stop()
    finally:
        for mailbox in hub.mailboxes.values():
            mailbox.dispose()
