"""Joins the sections into the whole policy."""

from msgspec import field

from berthd.model.batch.colocation import Colocation
from berthd.model.batch.relief_rules import ReliefPools, ReliefRules
from berthd.model.node import Node
from berthd.model.pod import Pod
from berthd.model.policy.admission import AdmissionSection
from berthd.model.policy.base import Section
from berthd.model.policy.batch import BatchSection, LoadSection
from berthd.model.policy.cluster import ClusterSection, ElectionSection
from berthd.model.policy.devices import DevicesSection
from berthd.model.policy.extender import CrowdingSection, ExtenderSection
from berthd.model.policy.numa import NumaSection
from berthd.model.policy.queues import PreemptionSection, QueuesSection
from berthd.model.policy.relief import ReliefSection
from berthd.model.policy.rescheduling import ReschedulingSection
from berthd.model.policy.scheduler import EventsSection, SchedulerSection
from berthd.model.policy.server import ServerSection
from berthd.model.policy.volumes import VolumesSection
from berthd.model.queues.rules import RuleTree
from berthd.model.queues.volcano import VolcanoConfig


class PolicyFile(Section, frozen=True):
    """The TOML file, as it is written."""

    server: ServerSection = field(default_factory=ServerSection)
    cluster: ClusterSection = field(default_factory=ClusterSection)
    election: ElectionSection = field(default_factory=ElectionSection)
    scheduler: SchedulerSection = field(default_factory=SchedulerSection)
    numa: NumaSection = field(default_factory=NumaSection)
    batch: BatchSection = field(default_factory=BatchSection)
    relief: ReliefSection = field(default_factory=ReliefSection)
    load_aware: LoadSection = field(default_factory=LoadSection)
    queues: QueuesSection = field(default_factory=QueuesSection)
    preemption: PreemptionSection = field(default_factory=PreemptionSection)
    rescheduling: ReschedulingSection = field(default_factory=ReschedulingSection)
    volumes: VolumesSection = field(default_factory=VolumesSection)
    devices: DevicesSection = field(default_factory=DevicesSection)
    extender: ExtenderSection = field(default_factory=ExtenderSection)
    crowding: CrowdingSection = field(default_factory=CrowdingSection)
    admission: AdmissionSection = field(default_factory=AdmissionSection)
    events: EventsSection = field(default_factory=EventsSection)


class Policy(PolicyFile, frozen=True, kw_only=True, eq=False):
    """One version of the policy: the file, and the files that it names. Compared and hashed by identity."""

    path: str
    """Empty for the defaults."""
    colocation: Colocation
    relief_pools: ReliefPools
    queue_file: RuleTree | None
    """The queues of `queues.file`. Decisions read `Session.queues`, which may come from objects instead."""
    volcano: VolcanoConfig
    warnings: tuple[str, ...]
    contradictions: tuple[str, ...]
    """The warnings about settings that undo each other. The daemon runs with them, but `check-config` refuses."""

    __hash__ = object.__hash__

    def schedules(self, pod: Pod) -> bool:
        return pod.shape.scheduler in self.scheduler.names

    def relief_for(self, node: Node) -> ReliefRules:
        return self.relief_pools.for_labels(node.labels)

    def manages(self, node: Node) -> bool:
        """Return whether the node is in this berthd's pool. Pods on other nodes still count for affinity and queues."""
        return self.cluster.node_selector.items() <= node.labels.items()
