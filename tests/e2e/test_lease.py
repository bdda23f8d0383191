"""Two candidates for one Lease on a real API server."""

import anyio
import pytest

from berthd.cluster.kubernetes import connect
from berthd.cluster.lease import LeaseCandidate
from berthd.model.policy.cluster import ClusterSection, ElectionSection

KEY = "kube-system/berthd"
PATIENT = ElectionSection(lease_duration=600, renew_deadline=300)
HASTY = ElectionSection(lease_duration=2, renew_deadline=1.5, retry_period=0.1)


@pytest.fixture
async def candidate(cluster, proxy):
    async with connect(ClusterSection(kubeconfig=str(proxy.kubeconfig(cluster.token)))) as adapter:
        yield lambda identity, timing=PATIENT: LeaseCandidate(adapter.send, KEY, identity, timing)


async def win(contender):
    with anyio.fail_after(60):
        while not contender.holds:
            await contender.contend()
            await anyio.sleep(0.02)


async def test_of_several_at_once_one_wins_and_a_release_passes_it_on(cluster, candidate):
    candidates = [candidate(name) for name in "abc"]
    async with anyio.create_task_group() as tasks:
        for contender in candidates:
            tasks.start_soon(contender.contend)
    (leader,) = [contender for contender in candidates if contender.holds]
    standby = next(contender for contender in candidates if contender is not leader)

    await standby.release()
    assert cluster.get("leases", KEY)["spec"]["holderIdentity"] == leader.identity
    await leader.release()
    await standby.contend()

    assert (leader.holds, standby.holds) == (False, True)
    assert cluster.get("leases", KEY)["spec"]["leaseTransitions"] == 1


async def test_a_silent_holder_has_stopped_when_its_lease_passes_on_and_then_only_reads(candidate, proxy):
    old, new = candidate("old", HASTY), candidate("new")
    await win(old)
    await win(new)
    assert not old.holds
    del proxy.calls[:]
    await old.contend()
    assert (old.holds, old.holder, [call.line[:3] for call in proxy.calls]) == (False, "new", ["GET"])


async def test_the_holders_wall_clock_does_not_matter(cluster, candidate):
    spec = {"holderIdentity": "slow", "leaseDurationSeconds": 600, "renewTime": "1999-01-01T00:00:00.000000Z"}
    metadata = {"namespace": "kube-system", "name": "berthd"}
    cluster.create({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec})
    standby = candidate("standby")
    await standby.contend()
    assert (standby.holds, standby.holder) == (False, "slow")


async def test_a_deleted_lease_goes_back_to_its_holder(cluster, candidate):
    leader, standby = candidate("leader"), candidate("standby")
    await leader.contend()
    await standby.contend()
    cluster.delete("leases", KEY)
    await standby.contend()
    await leader.contend()
    assert (standby.holds, cluster.get("leases", KEY)["spec"]["holderIdentity"]) == (False, "leader")


async def test_a_renewal_survives_a_lost_reply_and_keeps_labels(cluster, candidate, proxy):
    leader = candidate("leader")
    await leader.contend()
    cluster.patch("leases", KEY, {"metadata": {"labels": {"team": "platform"}}})
    await leader.contend()
    held_until = leader.held_until
    lost = proxy.lose_reply("PUT", times=1)
    await leader.contend()
    assert lost.hits == 1 and leader.held_until > held_until
    assert cluster.get("leases", KEY)["metadata"]["labels"] == {"team": "platform"}


async def test_a_holder_that_is_overwritten_stops_at_its_next_renewal(cluster, candidate):
    leader = candidate("leader")
    await leader.contend()
    cluster.patch("leases", KEY, {"spec": {"holderIdentity": "operator"}})
    await leader.contend()
    assert (leader.holds, leader.holder) == (False, "operator")


async def test_a_refusal_is_explained(candidate, proxy):
    proxy.refuse("leases", 403, body="leases are forbidden")
    contender = candidate("a")
    await contender.contend()
    assert (contender.holds, contender.problem) == (False, "403: leases are forbidden")
