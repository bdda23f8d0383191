"""A leader and a standby under made-up churn on a real control plane. Linux only.

Pods come and go all the time. Every round also replaces a node and provokes preemptions up to a disruption budget, then
pauses to check that every pool is exactly full and that no hold is left. Exits 1 if a check fails or memory grows.
"""

import argparse
import statistics
import sys
import time
from tempfile import TemporaryDirectory

from tests.support.churn import FILES, POLICY, Churn, holds_of
from tests.support.control_plane import ControlPlane, why_unavailable
from tests.support.daemon import Berthd
from tests.support.kubelet import Kubelet
from tests.support.waiting import eventually

_ROUNDS = 30
_SHORTEST_ROUND_SECONDS = 10
_ALLOWED_GROWTH = 0.05
"""Over the second half. Rings and caches of fixed size fill during the first."""


def soak(cluster, churn, minutes):
    """Each round's resident megabytes, by role."""
    leader = Berthd(cluster, POLICY, files=FILES)
    eventually(lambda: leader.status()["leader"], "a leader")
    daemons = {"leader": leader, "standby": Berthd(cluster, POLICY, files=FILES)}
    megabytes = {role: [] for role in daemons}
    began_at = time.monotonic()
    print("minute    binds  evictions  leader MB  standby MB  holds left")
    churn.start()
    while True:
        churn.replace_node()
        churn.claim()
        time.sleep(max(minutes * 60 / _ROUNDS, _SHORTEST_ROUND_SECONDS))
        churn.check(leader)
        for role, daemon in daemons.items():
            megabytes[role].append(daemon.memory_bytes() / 1e6)
        minute, evictions = (time.monotonic() - began_at) / 60, leader.metric("berthd_evictions_total")
        memory = f"{megabytes['leader'][-1]:9.1f}  {megabytes['standby'][-1]:10.1f}"
        holds = sum(holds_of(leader).values())
        print(f"{minute:6.1f}  {churn.binds:7,}  {evictions:9,.0f}  {memory}  {holds:10}", flush=True)
        if minute >= minutes:
            return megabytes
        churn.withdraw_claim()
        churn.resume()


def is_flat(role, megabytes):
    late = megabytes[len(megabytes) // 2 :]
    if len(late) < 3:
        print(f"{role}: too few rounds to judge memory")
        return True
    growth = statistics.linear_regression(range(len(late)), late).slope * (len(late) - 1)
    flat = growth <= _ALLOWED_GROWTH * late[0]
    print(f"{role}: {growth:+.1f} MB ({growth / late[0]:+.1%}) over the second half: {'flat' if flat else 'GROWING'}")
    return flat


def main():
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="how long to run; by default 30")
    minutes = parser.parse_args().minutes
    if reason := why_unavailable():
        parser.exit(2, reason + "\n")
    with (
        TemporaryDirectory() as directory,
        ControlPlane(directory) as cluster,
        Kubelet(cluster) as kubelet,
        Churn(cluster, kubelet, pods_per_second=40) as churn,
    ):
        try:
            megabytes = soak(cluster, churn, minutes)
        except AssertionError as failure:
            for process in cluster.processes:
                print(f"end of {process.log_path.name}:\n{process.log[-3000:]}", file=sys.stderr)
            parser.exit(1, f"failed: {failure}\n")
    verdicts = [is_flat(role, samples) for role, samples in megabytes.items()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
