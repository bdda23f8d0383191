"""The record of one run of a rescheduling policy, and what it says about a pod."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from berthd.explain.moves import why_pod_stays
from berthd.model.pod import Pod
from berthd.model.replies.plans import PolicyPlan


class Run(Struct, frozen=True, rename="camel"):
    number: int
    """Rises with each run of this process."""
    policy: str
    trigger: str
    started_at: str
    state: Literal["planning", "moving", "done", "stopped", "dry run"] = "planning"
    message: str = ""
    finished_at: str | None = None
    results: dict[str, int] = {}
    """Its finished Movements, by phase."""
    waiting: dict[str, str] = {}
    """By pod: why its move does not start yet."""
    dropped: dict[str, str] = {}
    """By pod: why its move was given up before anything was done."""
    plan: PolicyPlan | None = None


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
