"""A simulated day of services and batch work on 200 nodes. It counts outcomes, and fails if a service is harmed."""

from tests.support.colocation_day import GENEROUS_POLICY, POLICY, TRACE, Day


def run(quick: bool) -> None:
    if not TRACE.exists():
        print(f"skipped: the trace of services' use is not at {TRACE}")
        return
    nodes, minutes = (20, 240) if quick else (200, 24 * 60)
    for title, policy in (("default thresholds", POLICY), ("an offer above relief's thresholds", GENEROUS_POLICY)):
        counts = Day(nodes, seed=1, policy=policy).run(minutes)
        print(f"{nodes} nodes for {minutes // 60} hours, {title}:")
        for name, count in sorted(counts.items()):
            print(f"{round(count):>12,}  {name}")
        if any(name.startswith("harm") for name in counts):
            raise SystemExit("a service paid for batch work, or placement and eviction looped")
        print(f"{0:>12}  harm of any kind", flush=True)
