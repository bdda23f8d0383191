"""The `[queues]` and `[preemption]` sections."""

from typing import Annotated

from berthd.model.formats.documents import read_text
from berthd.model.formats.errors import BadInput
from berthd.model.policy.base import Duration, FilePath, Section, doc
from berthd.model.queues.tree import QueueTree
from berthd.model.queues.yunikorn import parse_queue_file

__all__ = ["PreemptionSection", "QueueTree", "QueuesSection", "load_queues"]


class QueuesSection(Section, frozen=True):
    """Queues with guarantees and maximums, gangs, and the order of pending pods."""

    file: Annotated[FilePath | None, doc("YuniKorn's queues.yaml, bare or inside its ConfigMap.")] = None
    starvation_after: Annotated[
        Duration,
        doc("A pod of this age that smaller, later pods keep overtaking gets room set aside as it comes free."),
    ] = Duration(30)
    starvation_hold: Annotated[
        Duration, doc("How long room is set aside for a starving pod the first time; `0` switches that off.")
    ] = Duration(300)
    admit_pod_groups: Annotated[
        bool, doc("Move Volcano PodGroups that have no pods yet to `Inqueue`. Switch it off where Volcano also runs.")
    ] = True
    gang_deadlock_after: Annotated[
        Duration, doc("How long two partly placed gangs may block each other before the later one is evicted.")
    ] = Duration(60)


class PreemptionSection(Section, frozen=True):
    """Making room for a pod by evicting others."""

    enable: Annotated[bool, doc("Whether berthd evicts pods to make room for others.")] = True
    spare_other_schedulers: Annotated[
        bool, doc("Never preempt a pod that another scheduler placed, even if its priority is lower.")
    ] = False
    hold: Annotated[Duration, doc("How long freed room is kept for its preemptor.")] = Duration(300)
    evictions_per_minute: Annotated[
        int, doc("The most victims in a minute. A larger plan waits until a whole minute's worth is unused.", ge=1)
    ] = 300
    attempts: Annotated[
        int, doc("A workload stops preempting once it has lost the room that it freed this many times in a row.", ge=1)
    ] = 2

    def __post_init__(self) -> None:
        if self.hold <= 0:
            raise BadInput("hold must be above 0, or a victim's replacement would take the room back")


def load_queues(section: QueuesSection) -> tuple[QueueTree | None, list[str]]:
    return parse_queue_file(read_text(section.file), section.file) if section.file else (None, [])
