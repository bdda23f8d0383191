"""Faults under load, on the real daemon. `Churn.check` judges each afterwards from what the API server recorded."""

import os
import signal
import sys
import time

import pytest

from tests.support.churn import FILES, POLICY, Churn
from tests.support.waiting import eventually, stays

SHORT_LEASE = '[election]\nlease_duration = "4s"\nrenew_deadline = "3s"\nretry_period = "200ms"\n'
WRITES = r"^(POST|PUT|PATCH|DELETE) "
BINDS = r"^POST .*/binding"

# Loaded by Python before berthd. From SIGUSR2 on, the allocator raises.
SABOTAGE = """
import signal

def sabotage(*_):
    from berthd.state.holds import Holds
    Holds.publish = lambda *_: 1 / 0

signal.signal(signal.SIGUSR2, sabotage)
"""


@pytest.fixture
def churn(cluster, kubelet):
    with Churn(cluster, kubelet) as load:
        yield load


@pytest.fixture
def start(berthd):
    return lambda election="", **options: berthd(POLICY + election, files=FILES, **options)


def leads(daemon):
    return daemon.status()["leader"]


def until_it_leads(daemon):
    eventually(lambda: leads(daemon), "it to lead")
    return daemon


def under_load(churn):
    churn.start()
    churn.wait_for_binds(30)
    churn.claim()


def test_the_leader_is_killed(churn, start):
    leader = until_it_leads(start(SHORT_LEASE))
    standby = start()
    under_load(churn)
    leader.kill()
    churn.check(standby)


def test_the_leader_is_stopped_and_nobody_waits_for_its_lease(churn, start):
    leader = until_it_leads(start('[election]\nlease_duration = "1h"\nrenew_deadline = "30m"\n'))
    standby = start()
    under_load(churn)
    assert not leads(standby) and standby.metric("berthd_binds_total") == 0
    assert leader.stop() == 0
    churn.check(standby)


def test_a_lone_berthd_is_killed_in_the_middle_of_a_burst(churn, start, proxy):
    daemon = until_it_leads(start(kubeconfig=proxy.kubeconfig()))
    jam = proxy.delay(BINDS, 600, every=2)
    under_load(churn)
    daemon.kill()
    jam.end()
    eventually(lambda: all(call.status for call in proxy.seen(BINDS)), "the binds in flight to land")
    daemon.restart()
    churn.check(daemon)


def test_a_leader_frozen_past_its_lease_writes_nothing_when_it_wakes(churn, start, proxy):
    frozen = until_it_leads(start(SHORT_LEASE, kubeconfig=proxy.kubeconfig()))
    jam = proxy.delay(BINDS, 600)
    churn.start()
    churn.claim()
    eventually(lambda: frozen.status()["writer"]["queuedGroups"], "granted binds to queue up behind the jam")

    frozen.freeze()
    jam.end()
    standby = until_it_leads(start())
    churn.wait_for_binds()
    writes = len(proxy.seen(WRITES))
    frozen.thaw()

    successor = standby.status()["election"]["identity"]
    eventually(lambda: frozen.status()["election"]["holder"] == successor)
    churn.check(standby)
    assert [call.line for call in proxy.seen(WRITES)[writes:]] == []
    assert not leads(frozen)


def test_a_leader_cut_off_from_its_lease_stops_and_later_leads_again(churn, start, proxy):
    daemon = until_it_leads(start(SHORT_LEASE, kubeconfig=proxy.kubeconfig()))
    under_load(churn)
    outage = proxy.refuse("/leases", 500)
    eventually(lambda: not leads(daemon) and not any(daemon.status()["writer"].values()))
    assert any("cannot use the Lease" in problem for problem in daemon.status()["problems"])
    time.sleep(0.5)  # For what had already left.
    writes = len(proxy.seen(WRITES))
    stays(lambda: len(proxy.seen(WRITES)) == writes, "its silence")
    outage.end()
    churn.check(daemon)


def test_the_api_server_is_restarted(cluster, churn, start):
    daemon = until_it_leads(start())
    under_load(churn)
    cluster.restart_api_server()
    churn.wait_for_binds()
    churn.check(daemon)


def test_watches_are_cut_expired_and_garbled(churn, start, proxy):
    daemon = until_it_leads(start(kubeconfig=proxy.kubeconfig()))
    under_load(churn)
    for fault in (proxy.cut_watches, proxy.expire_watches, proxy.garble_watches):
        watches = len(proxy.seen(r"/pods\?watch"))
        fault()
        eventually(lambda watches=watches: len(proxy.seen(r"/pods\?watch")) > watches, "a new watch")
        churn.wait_for_binds()
    churn.check(daemon)


def test_replies_are_lost(churn, start, proxy):
    daemon = until_it_leads(start(kubeconfig=proxy.kubeconfig()))
    faults = [
        proxy.lose_reply(BINDS, every=3),
        proxy.lose_reply(BINDS, every=3, status=504),
        proxy.lose_reply("/eviction", every=2),
    ]
    under_load(churn)
    eventually(lambda: all(fault.hits for fault in faults), "every fault to strike")
    churn.check(daemon)


def test_calls_are_refused_with_429_and_500(churn, start, proxy):
    faults = [proxy.refuse("", 429, retry_after=1, every=7), proxy.refuse("", 500, every=5)]
    daemon = until_it_leads(start(kubeconfig=proxy.kubeconfig()))
    under_load(churn)
    churn.wait_for_binds(60)
    for fault in faults:
        assert fault.hits > 10
        fault.end()
    churn.check(daemon)


def test_an_actor_that_raises_ends_the_process_and_a_standby_takes_over(churn, start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    search_path = os.pathsep.join([str(tmp_path), *sys.path])
    leader = until_it_leads(start(SHORT_LEASE, environment={"PYTHONPATH": search_path}))
    standby = start()
    under_load(churn)
    leader.signal(signal.SIGUSR2)
    assert leader.child.wait(60) not in (0, 2)
    assert "ZeroDivisionError" in leader.log
    churn.check(standby)
