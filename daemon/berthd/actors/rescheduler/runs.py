"""What the rescheduler shows of its runs."""

from typing import Literal

from msgspec import Struct

from berthd.actors.hub import Hub, Published
from berthd.explain.moves import PolicyPlan, why_pod_stays
from berthd.model.pod import Pod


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


RUNS: Published[tuple[Run, ...]] = Published(())
"""The last run of each policy, oldest first."""
QUEUED: Published[tuple[str, ...]] = Published(())
"""The policies that wait for their turn."""


def post_run(hub: Hub, run: Run) -> Run:
    section = hub.policy.rescheduling
    hub.post(
        RUNS, (*(each for each in hub.read(RUNS) if each.policy != run.policy and section.named(each.policy)), run)
    )
    return run


def why_not_moved(hub: Hub, pod: Pod) -> list[str]:
    """What each policy's last run has to say about a running pod."""
    lines = []
    for run in hub.read(RUNS):
        if pod.key in run.dropped:
            lines.append(f"{run.policy}: its move was given up ({run.dropped[pod.key]})")
        elif pod.key in run.waiting:
            lines.append(f"{run.policy}: its move waits ({run.waiting[pod.key]})")
        elif run.plan:
            lines += why_pod_stays([run.plan], pod)
    return lines
