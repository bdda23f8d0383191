"""How the actors are connected: inboxes, announcements, and who may publish or write."""

import re
from functools import partial
from pathlib import Path

import pytest

import berthd
from berthd.actors.mailbox import Address, Mailbox
from berthd.actors.messages import (
    DECLINED,
    FACTS,
    HISTORIES,
    PREEMPTOR,
    RUNS,
    SNAPSHOT,
    TERM,
    WAITING,
    Barrier,
    PolicyChanged,
    TermChanged,
)
from berthd.model.backoff import backoff
from tests.support.embedded import embedded_daemon, until
from tests.support.objects import node, pod

SOURCE = Path(berthd.__file__).parent


async def test_each_actor_gets_its_work_as_messages():
    async with embedded_daemon() as daemon:
        await daemon.put(node("n", cpu=1), pod("low", on="n"), pod("urgent", priority=100))
        await until(lambda: daemon.bound() == {"default/urgent": "n"})
        for actor in daemon.hub.mailboxes:
            labels = {"actor": actor}
            await until(partial(daemon.hub.registry.get_sample_value, "berthd_inbox_messages_total", labels))
        assert {"cache", "allocator", "batch", "preemptor", "publisher"} <= daemon.hub.mailboxes.keys()


async def test_equal_announcements_are_merged_and_a_full_inbox_loses_none():
    inbox = Mailbox(Address("small", Barrier | TermChanged | PolicyChanged, capacity=2))
    inbox.announce(PolicyChanged())
    inbox.announce(PolicyChanged())
    assert [inbox.offer(Barrier(1)), inbox.offer(Barrier(2))] == [True, False]
    inbox.announce(TermChanged())
    inbox.close()
    assert [batch async for batch in inbox.batches()] == [[PolicyChanged(), Barrier(1), TermChanged()]]
    inbox.dispose()


@pytest.mark.parametrize("published", [SNAPSHOT, FACTS, TERM, WAITING, DECLINED, HISTORIES, RUNS])
async def test_a_published_value_has_one_owner(published):
    async with embedded_daemon() as daemon:
        with pytest.raises(RuntimeError, match="one owner"):
            daemon.hub.own(published)


def test_only_the_writer_the_publisher_and_the_election_reach_the_api_server():
    sends = re.compile(r"(gate|cluster)\.send\b|Candidate\(")
    senders = [path for path in (SOURCE / "actors").rglob("*.py") if sends.search(path.read_text())]
    actors = {path.stem if path.parent.name == "controllers" else path.parent.name for path in senders}
    assert actors == {"writer", "publisher", "election"}


async def test_the_periodic_review_finds_a_pod_whose_message_was_dropped(monkeypatch):
    async with embedded_daemon() as daemon:
        monkeypatch.setattr(daemon.hub.inbox(PREEMPTOR), "offer", lambda message: False)
        await daemon.put(node("n", cpu=1), pod("low", on="n"), pod("urgent", priority=100))
        await until(lambda: daemon.bound() == {"default/urgent": "n"})


@pytest.mark.parametrize(("failures", "seconds"), [(0, 1), (1, 1), (2, 2), (4, 8), (5, 10), (10**6, 10)])
def test_backoff(failures, seconds):
    assert backoff(failures, 1, 10) == seconds
