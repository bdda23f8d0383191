"""Defines `[queues]` and `[preemption]`."""

from typing import Annotated, Literal

from berthd.model.formats.documents import read_text
from berthd.model.formats.errors import BadInput
from berthd.model.policy.base import Duration, FilePath, Section, doc
from berthd.model.queues.rules import RuleTree
from berthd.model.queues.volcano import VolcanoConfig, parse_volcano_config
from berthd.model.queues.yunikorn import parse_queue_file


class QueuesSection(Section, frozen=True):
    """Queues and their shares, gangs, and the order of pending pods."""

    file: Annotated[FilePath | None, doc("YuniKorn's queues.yaml, bare or inside its ConfigMap.")] = None
    objects: Annotated[
        Literal["volcano", "koordinator", "scheduler-plugins", "ignore"] | None,
        doc(
            "Whose Queue or ElasticQuota objects define the queues, in place of `file`. A pod that falls under an"
            " object that is not read stays pending, unless this is `ignore`."
        ),
    ] = None
    volcano_config: Annotated[
        FilePath | None,
        doc("volcano-scheduler.conf, bare or inside its ConfigMap. Without it: `proportion`, and nobody is evicted."),
    ] = None
    trust_user_info: Annotated[
        bool,
        doc(
            "Let a pod's `yunikorn.apache.org/user.info` open ACLs. Set it only behind an admission controller that"
            " writes that annotation and fails closed."
        ),
    ] = False
    usage_half_life: Annotated[
        Duration, doc("Past use lowers a queue's weight, and counts half after this long; `0` switches that off.")
    ] = Duration(0)
    min_runtime: Annotated[
        Duration, doc("How long a pod runs before it can be preempted, unless its queue sets another time.")
    ] = Duration(0)
    starvation_after: Annotated[
        Duration,
        doc("The first blocked pod or gang of this age reserves the nodes that will be free soonest."),
    ] = Duration(30)
    starvation_hold: Annotated[
        Duration, doc("How long a reservation outlasts its expected start, or lasts with none; `0` makes none.")
    ] = Duration(300)
    admit_pod_groups: Annotated[
        bool | None,
        doc(
            "Move Volcano PodGroups that have no pods yet to `Inqueue`. If it is not set, a group that names a queue"
            " which berthd does not define is left to Volcano, unless `scheduler.names` has `volcano`."
        ),
    ] = None
    gang_deadlock_after: Annotated[
        Duration, doc("How long two partly placed gangs may block each other before the later one is evicted.")
    ] = Duration(60)

    def __post_init__(self) -> None:
        if self.file and self.objects not in (None, "ignore"):
            raise BadInput("queues come from one source: give either file or objects")
        if self.volcano_config and self.objects != "volcano":
            raise BadInput('volcano_config needs objects = "volcano"')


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


def load_queues(section: QueuesSection) -> tuple[RuleTree | None, VolcanoConfig, list[str]]:
    """Read the files that the section names, and return them with warnings."""
    tree, volcano, warnings = None, VolcanoConfig(), list[str]()
    if section.file:
        tree, warnings = parse_queue_file(read_text(section.file), section.file, section.trust_user_info)
    if section.volcano_config:
        volcano, warnings = parse_volcano_config(read_text(section.volcano_config), section.volcano_config)
    has_weighted_objects = section.objects == "koordinator" or (section.objects, volcano.plugin) == (
        "volcano",
        "proportion",
    )
    if section.usage_half_life and not (has_weighted_objects or (tree and tree.has_dynamic_shares)):
        warnings.append("queues.usage_half_life has no effect, because no queue has a weight")
    return tree, volcano, warnings
