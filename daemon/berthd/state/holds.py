"""The allocator's book of holds, and the snapshots made from it and the facts."""

from collections import Counter

import numpy as np
from msgspec.structs import replace

from berthd.model.backoff import backoff
from berthd.model.kinds import Change
from berthd.model.pod import IS_TERMINATING, Pod
from berthd.state.assumed_claims import AssumedClaims
from berthd.state.cache import Facts
from berthd.state.node_state import NodeState
from berthd.state.snapshot import LENT_ROOM, BindFailure, Hold, LentRoom, Snapshot
from berthd.state.store import Store
from berthd.state.table import NodeTable, same_row

_FIRST_RETRY_SECONDS = 0.25
_LONGEST_RETRY_SECONDS = 30.0
_DENIAL_SECONDS = 600.0
"""How long after a namespace's last denied bind the nodes concerned are avoided."""
_OVERDUE_SECONDS = 300.0
"""A pod that is still there this long after its grace period ended is no longer expected to leave."""


class Holds:
    """A hold is ended in the same snapshot that shows its result, so its pod is never charged not at all."""

    def __init__(self) -> None:
        self._snapshot = Snapshot()
        self._holds: dict[str, Hold] = {}
        self._timed: dict[str, Hold] = {}
        """Those that are no binds: they expire, and they are few even in a burst."""
        self._lent: list[Hold] = []
        self._lent_to: set[str] = set()
        self._has_new_loans = False
        self._by_node: dict[str, dict[str, Hold]] = {}
        self._failures: dict[str, BindFailure] = {}
        self._denied_binds: dict[str, dict[str, float]] = {}
        self._unplaced: Store[Pod] = Store()
        self._assumed = AssumedClaims()
        self._epochs: Counter[Change] = Counter()
        self._dirty_nodes: set[str] = set()
        self._dirty_pods: set[str] = set()
        self._overdue_at: dict[str, float] = {}
        """By node: when the next of its terminating pods becomes overdue."""

    def take(self, hold: Hold) -> None:
        """Add a hold, in place of the one for the same uid and of the reservation that it uses."""
        pod = hold.pod
        if hold.loan:
            self._lent.append(hold)
            self._lent_to.add(pod.reserved_for)
            self._has_new_loans = True
            return
        if pod.uid in self._lent_to:
            self._end_loans()  # the pod is being bound, or has room of its own
        self.release(pod.uid)
        if hold.uses:
            self.release(hold.uses.pod.uid)
        if hold.leaves:
            self.take(hold.leaves)
        self._holds[pod.uid] = self._by_node.setdefault(pod.node, {})[pod.uid] = hold
        if not pod.binding:
            self._timed[pod.uid] = hold
        self._changed(pod, Change.POD_ARRIVED)

    def release(self, uid: str) -> None:
        if hold := self._end(uid):
            self._epochs[Change.BUDGETS if hold.pod.evicting else Change.POD_LEFT] += 1

    def release_reservation(self, hold_id: str) -> None:
        if hold_id == LENT_ROOM:
            self._end_loans()
        elif (hold := self._holds.get(hold_id)) and hold.pod.reserved_for:
            self.release(hold_id)

    def _end_loans(self) -> None:
        if self._lent:
            self._lent, self._lent_to, self._has_new_loans = [], set(), True
            self._epochs[Change.POD_LEFT] += 1

    def release_all(self) -> None:
        self._end_loans()
        for uid in list(self._holds):
            self.release(uid)

    def fail(self, uid: str, message: str, now: float, is_denial: bool = False, keeps_devices: bool = False) -> None:
        """End the hold of a bind or an eviction that certainly did not happen. The pod's next bind waits a little."""
        hold = self._holds.get(uid)
        if hold is None or hold.pod.reserved_for:
            return
        self.release(uid)
        if hold.pod.evicting:
            return
        if keeps_devices:
            self._assumed.add(hold.pod)
        if is_denial:
            denied_at = dict(self._denied_binds.get(hold.pod.namespace, {}))
            denied_at.pop(hold.pod.node, None)
            self._denied_binds = {**self._denied_binds, hold.pod.namespace: {**denied_at, hold.pod.node: now}}
        elif hold.uses:
            self.take(hold.uses)
        attempts = self._failures[uid].attempts + 1 if uid in self._failures else 1
        pause = backoff(attempts, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
        self._failures[uid] = BindFailure(hold.pod.node, message, attempts, now + pause)

    def publish(self, facts: Facts, now: float) -> Snapshot:
        """End the holds that the facts or the time have settled, and make the next snapshot."""
        before = self._snapshot
        for uid in facts.pending.changed_since(before.facts.pending):
            self._dirty_pods.add(uid)
            if uid not in facts.pending:
                self._settle_pending(uid, facts)
        changed = self._dirty_nodes.union(facts.nodes.changed_since(before.facts.nodes) if self._timed else ())
        for hold in list(self._timed.values()):
            if hold.expires_at <= now:
                self.release(hold.pod.uid)
            elif hold.pod.evicting and hold.pod.node in changed and _has_left(hold.pod, facts):
                self._end(hold.pod.uid)
        for node in [node for node, due_at in self._overdue_at.items() if due_at <= now]:
            del self._overdue_at[node]
            self._dirty_nodes.add(node)
        self._forget_old_denials(now)
        if self._lent and self._lent[0].expires_at <= now:
            self._end_loans()
        assumed = self._assumed.publish(facts, now)
        if len(assumed) < len(before.assumed_claims):
            self._epochs[Change.DEVICES] += 1
        has_new_holds = self._dirty_nodes or self._has_new_loans or assumed != before.assumed_claims
        if facts is before.facts and not has_new_holds and self._denied_binds == before.denied_binds:
            return before
        for uid in self._dirty_pods:
            pod, hold_for_pod = facts.pending.get(uid), self._holds.get(uid)
            is_waiting = pod and not pod.terminating and not (hold_for_pod and hold_for_pod.pod.binding)
            self._unplaced.put(uid, pod if is_waiting else None)
        table, states, stamps = self._rows(facts, now)
        reservations: dict[str, tuple[Pod, ...]] = {}
        for held in (hold.pod for hold in self._timed.values() if hold.pod.reserved_for):
            reservations[held.reserved_for] = (*reservations.get(held.reserved_for, ()), held)
        epochs = {**facts.epochs, **{change: n + facts.epochs.get(change, 0) for change, n in self._epochs.items()}}
        self._dirty_nodes.clear()
        self._dirty_pods.clear()
        unplaced, holds, failures = self._unplaced.publish(), dict(self._holds), dict(self._failures)
        lent = (LentRoom(self._lent) if self._lent else None) if self._has_new_loans else before.lent
        self._has_new_loans = False
        self._snapshot = Snapshot(
            facts,
            table,
            states,
            stamps,
            unplaced,
            holds,
            reservations,
            failures,
            epochs,
            self._denied_binds,
            lent,
            assumed,
        )
        return self._snapshot

    def _forget_old_denials(self, now: float) -> None:
        """Forget a namespace's denials together. Its latest is last, so this does not read them all."""
        for namespace, denied_at in self._denied_binds.items():
            if now - next(reversed(denied_at.values())) > _DENIAL_SECONDS:
                self._denied_binds = {other: nodes for other, nodes in self._denied_binds.items() if other != namespace}

    def _settle_pending(self, uid: str, facts: Facts) -> None:
        self._failures.pop(uid, None)
        if uid in self._lent_to:
            self._end_loans()
        if hold := self._holds.get(uid):
            if hold.pod.binding:
                self._assumed.add(hold.pod)
            state = facts.nodes.get(hold.pod.node)
            if state and uid in state.pods:
                self._end(uid)
            else:
                self.release(uid)

    def _end(self, uid: str) -> Hold | None:
        hold = self._holds.pop(uid, None)
        if hold:
            self._timed.pop(uid, None)
            on_node = self._by_node[hold.pod.node]
            del on_node[uid]
            if not on_node:
                del self._by_node[hold.pod.node]
            self._changed(hold.pod, Change.NOTHING)
        return hold

    def _changed(self, pod: Pod, change: Change) -> None:
        self._dirty_nodes.add(pod.node)
        self._dirty_pods.add(pod.uid)
        self._epochs[change] += 1

    def _with_holds(self, state: NodeState) -> NodeState:
        for uid, hold in self._by_node.get(state.node.name, {}).items():
            state = state.with_pod(state.pods[uid].marked_evicting() if hold.pod.evicting else hold.pod)
        return state

    def _with_overdue(self, state: NodeState, now: float) -> NodeState:
        name = state.node.name
        self._overdue_at.pop(name, None)
        for pod in state.pods.values() if state.signature & IS_TERMINATING else ():
            if pod.deleted_at is None:
                continue
            if (due_at := pod.deleted_at + _OVERDUE_SECONDS) <= now:
                state = state.with_pod(replace(pod, overdue=True))
            else:
                self._overdue_at[name] = min(due_at, self._overdue_at.get(name, due_at))
        return state

    def _rows(self, facts: Facts, now: float) -> tuple[NodeTable, list[NodeState], np.ndarray]:
        before = self._snapshot
        changed = {name: facts.nodes.get(name) for name in facts.nodes.changed_since(before.facts.nodes)}
        changed |= {name: state for name in self._dirty_nodes if (state := facts.nodes.get(name))}
        fresh = {name: self._with_overdue(self._with_holds(state), now) for name, state in changed.items() if state}
        if len(fresh) == len(changed) and all(
            (old := before.state(name)) and same_row(old.node, state.node) for name, state in fresh.items()
        ):
            states, stamps = list(before.states), before.stamps.copy()
            for name, state in fresh.items():
                row = before.table.rows[name]
                states[row], stamps[row] = state, state.stamp
            return before.table, states, stamps
        by_name = {state.node.name: state for state in before.states if state.node.name not in changed} | fresh
        states = [by_name[name] for name in sorted(by_name)]
        stamps = np.array([state.stamp for state in states], np.int64)
        return NodeTable([state.node for state in states]), states, stamps


def _has_left(pod: Pod, facts: Facts) -> bool:
    state = facts.nodes.get(pod.node)
    observed = state.pods.get(pod.uid) if state else None
    return observed is None or observed.terminating
