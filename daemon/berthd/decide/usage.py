"""Works out what a node is expected to use, from its last report and the pods that have come or gone since.

Load-aware placement and rescheduling both judge nodes by it. Batch figures do not: they follow Koordinator's sums.
"""

from collections.abc import Iterable

from msgspec import Struct

from berthd.model.batch.colocation_node import batch_requests, is_batch_pod
from berthd.model.batch.usage import amounts_of, summed
from berthd.model.formats.quantity import BATCH_CPU, CPU, MAX_AMOUNT, MEMORY, NANOS
from berthd.model.pod import Pod
from berthd.model.policy.batch import LoadSection
from berthd.state.node_state import NodeState

Amounts = tuple[int, int]
"""Millicores and bytes."""

MEASURED = (CPU, MEMORY)
"""The resources that reports measure, in the order of `Amounts`."""

_GUESS_WITHOUT_REQUEST = (250, 200 << 20)
"""Koordinator's figures."""


class ExpectedUse(Struct, frozen=True, gc=False):
    recent_until: float
    """The time after which the report is too old to judge by."""
    measured: Amounts
    """The report's total, less the pool of huge pages, which is no part of allocatable memory either."""
    departed: Amounts
    """The part of `measured` that belongs to pods that have left or are leaving."""
    unmeasured: Amounts
    """An estimate for held room, and for the pods that the report does not show yet."""
    batch_measured: Amounts
    """The part of `measured` that belongs to batch pods that stay. It has nothing in common with `departed`.

    On a node that runs batch work it includes what the total's mean still holds of pods that are no longer listed.
    """
    batch_departed: Amounts
    """The part of `departed` that belongs to batch pods."""
    batch_unmeasured: Amounts
    """The part of `unmeasured` that is for batch pods."""


def estimate(pod: Pod, section: LoadSection) -> Amounts:
    """Return what a pod is taken to use until it has been measured."""
    requests = pod.shape.requests
    cpu, memory = summed([(requests.get(CPU, 0), requests.get(MEMORY, 0)), batch_requests(pod)])
    return (
        min(cpu * section.cpu_estimate_percent // 100, MAX_AMOUNT) if cpu else _GUESS_WITHOUT_REQUEST[0],
        min(memory * section.memory_estimate_percent // 100, MAX_AMOUNT) if memory else _GUESS_WITHOUT_REQUEST[1],
    )


def expected_use(state: NodeState, section: LoadSection) -> ExpectedUse | None:
    """Return the parts of a node's expected use, or None if it has no report with totals."""
    usage = state.usage
    if usage is None or usage.updated_at is None or usage.total is None:
        return None
    departed, batch_measured, unmeasured = dict(usage.pods), [], []
    batch_keys = set(usage.batch_pods)
    for pod in state.pods.values():
        # An entry under the name of a pod that is not bound yet belongs to its predecessor.
        if pod.reserved_for or pod.binding or pod.key not in usage.pods:
            unmeasured.append(pod)
        elif pod.leaving:
            if is_batch_pod(pod):
                batch_keys.add(pod.key)
        else:
            departed.pop(pod.key, None)
            if is_batch_pod(pod):
                batch_measured.append(usage.pods[pod.key])
    if usage.outside_pods and (batch_measured or BATCH_CPU in state.node.allocatable):
        listed = summed([usage.outside_pods, *usage.pods.values()])
        batch_measured.append((max(usage.total[0] - listed[0], 0), max(usage.total[1] - listed[1], 0)))
    total = usage.total[0], max(usage.total[1] - usage.huge_pages_counted(state.node) * NANOS, 0)

    def estimated(pods: Iterable[Pod]) -> Amounts:
        return summed(estimate(pod, section) for pod in pods if pod.reserved_for or not pod.leaving)

    return ExpectedUse(
        recent_until=usage.updated_at + section.max_report_age,
        measured=amounts_of(total),
        departed=amounts_of(summed(departed.values())),
        unmeasured=estimated(unmeasured),
        batch_measured=amounts_of(summed(batch_measured)),
        batch_departed=amounts_of(summed(use for key, use in departed.items() if key in batch_keys)),
        batch_unmeasured=estimated(filter(is_batch_pod, unmeasured)),
    )


def measured_use(state: NodeState, resource: str, section: LoadSection, now: float) -> int | None:
    """Return the node's use of CPU or memory, if a recent report gives it."""
    use = expected_use(state, section) if resource in MEASURED else None
    return use.measured[MEASURED.index(resource)] if use and now <= use.recent_until else None
