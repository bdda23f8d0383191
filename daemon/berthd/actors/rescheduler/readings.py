"""The last few usage reports of each node, for `hot-nodes`. A standby keeps them too."""

from berthd.actors.hub import Hub
from berthd.actors.messages import USAGE_READINGS
from berthd.decide.moves.utilization import reading_of
from berthd.decide.moves.values import Reading
from berthd.state.node_state import NodeState
from berthd.state.store import EMPTY, Store, Version


class Readings:
    def __init__(self, hub: Hub) -> None:
        self._hub, self._publish = hub, hub.own(USAGE_READINGS)
        self._series: Store[tuple[Reading, ...]] = Store()
        self._seen: Version[NodeState] = EMPTY

    def sync(self) -> None:
        policy, nodes = self._hub.policy, self._hub.snapshot.facts.nodes
        kept = max((each.reports for each in policy.rescheduling.policies if each.strategy == "hot-nodes"), default=0)
        if not kept:
            return
        for name in nodes.changed_since(self._seen):
            state, series = nodes.get(name), self._series.get(name) or ()
            reading = reading_of(state) if state else None
            if reading is None:
                self._series.put(name, None)
            elif not series or reading[0] > series[-1][0] + policy.load_aware.max_report_age:
                self._series.put(name, (reading,))  # nothing is known of the time between
            elif reading[0] > series[-1][0]:
                self._series.put(name, (*series, reading)[-kept:])
        self._seen = nodes
        self._publish(self._series.publish())
