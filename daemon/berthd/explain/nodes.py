"""The node list: a row of figures for each node, and their totals."""

from collections import Counter
from collections.abc import Generator
from math import inf

from msgspec.structs import replace

from berthd.decide.batch.calculator import Degraded, fresh_until, why_degraded
from berthd.explain.claims import device_counts
from berthd.explain.query import Query
from berthd.model.batch.usage import amounts_of
from berthd.model.formats.quantity import BATCH_CPU, BATCH_MEMORY, CPU, MEMORY, POD_COUNT
from berthd.model.policy.root import Policy
from berthd.model.replies.nodes import Amounts, NodeList, NodeRow, ResourceRoom, Totals
from berthd.state.node_state import NodeState
from berthd.state.session import Session

_ROWS_PER_STEP = 32


def _usage_expires_at(state: NodeState, policy: Policy) -> float:
    if state.usage is None or state.usage.updated_at is None:
        return -inf
    return fresh_until(state.usage.updated_at, policy.colocation.for_node(state.node).strategy)


def node_row(state: NodeState, policy: Policy, now: float) -> NodeRow:
    node, usage = state.node, state.usage
    is_fresh = now <= _usage_expires_at(state, policy)
    used = amounts_of(usage.total) if usage and usage.total and is_fresh else (None, None)
    cause: Degraded | None = why_degraded(usage, policy.colocation.for_node(node).strategy, now)
    faults = {"Unmanaged": not policy.manages(node), "NotReady": not node.ready, "Cordoned": node.unschedulable}
    merged = state.ledger.merged if state.ledger else None

    def amounts(resource: str, batch: str, measured: int | None) -> Amounts:
        offered, asked = node.allocatable, state.requested
        return Amounts(
            offered.get(resource, 0), asked.get(resource, 0), measured, offered.get(batch), asked.get(batch, 0)
        )

    return NodeRow(
        node.name,
        next((status for status, applies in faults.items() if applies), "Ready"),
        state.requested.get(POD_COUNT, 0),
        amounts(CPU, BATCH_CPU, used[0]),
        amounts(MEMORY, BATCH_MEMORY, used[1]),
        cause.value if cause else "offered",
        merged.figures.zones.bit_count() if merged and not merged.problem else 0,
        devices=device_counts(state),
    )


def node_rows(session: Session) -> Generator[None, None, list[NodeRow]]:
    """Return the figures of every node, in table order. A row is kept until its node changes or its report expires."""
    policy, now = session.policy, session.now
    known: dict[int, tuple[NodeRow, float]] = session.memo.get((node_rows, policy), dict)
    current = {}
    for count, state in enumerate(session.states):
        entry = known.get(state.stamp)
        if entry is None or now > entry[1]:
            expires_at = _usage_expires_at(state, policy)
            entry = node_row(state, policy, now), expires_at if now <= expires_at else inf
        current[state.stamp] = entry
        if count % _ROWS_PER_STEP == 0:
            yield
    known.clear()
    known.update(current)
    return [row for row, _ in current.values()]


def list_nodes(session: Session, query: Query, group_by: str = "") -> Generator[None, None, NodeList]:
    rows = yield from node_rows(session)
    if group_by:
        labels = (state.node.labels for state in session.states)
        rows = [
            replace(row, group=node_labels.get(group_by, "")) for row, node_labels in zip(rows, labels, strict=True)
        ]
        yield
    if query.selector.requirements:
        rows = [
            row for row, state in zip(rows, session.states, strict=True) if query.selector.matches(state.node.labels)
        ]
    return NodeList(sorted(rows, key=lambda row: row.name))


def _summed(amounts: list[Amounts]) -> Amounts:
    used = [node.used for node in amounts if node.used is not None]
    offered = [node.batch_offered for node in amounts if node.batch_offered is not None]
    return Amounts(
        sum([node.allocatable for node in amounts]),
        sum([node.requested for node in amounts]),
        sum(used) if used else None,
        sum(offered) if offered else None,
        sum([node.batch_requested for node in amounts]),
    )


def totals(session: Session) -> Generator[None, None, Totals]:
    """Sum the figures of the nodes that this berthd manages."""
    rows = [row for row in (yield from node_rows(session)) if row.status != "Unmanaged"]
    cpu = _summed([row.cpu_milli for row in rows])
    yield
    return Totals(
        len(rows),
        dict(Counter([row.status for row in rows])),
        dict(Counter([row.batch for row in rows])),
        len([row for row in rows if row.cpu_milli.used is not None]),
        sum([row.pods for row in rows]),
        cpu,
        _summed([row.memory_bytes for row in rows]),
        _summed_devices(rows),
    )


def _summed_devices(rows: list[NodeRow]) -> dict[str, ResourceRoom]:
    allocatable, requested = Counter[str](), Counter[str]()
    for row in rows:
        for name, room in row.devices.items():
            allocatable[name] += room.allocatable
            requested[name] += room.requested
    return {name: ResourceRoom(allocatable[name], requested[name]) for name in sorted(allocatable)}
