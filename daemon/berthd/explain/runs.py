"""The record of one run of a rescheduling policy, and what it says about a pod."""

from collections.abc import Iterable

from berthd.explain.moves import why_pod_stays
from berthd.model.pod import Pod
from berthd.model.replies.plans import Run


def why_not_moved(runs: Iterable[Run], pod: Pod) -> list[str]:
    """Return what each policy's last run has to say about a running pod."""
    lines = []
    for run in runs:
        if pod.key in run.dropped:
            lines.append(f"{run.policy}: its move was given up ({run.dropped[pod.key]})")
        elif pod.key in run.waiting:
            lines.append(f"{run.policy}: its move waits ({run.waiting[pod.key]})")
        elif run.plan:
            lines += why_pod_stays([run.plan], pod)
    return lines
