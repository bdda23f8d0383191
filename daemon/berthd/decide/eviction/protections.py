"""The table of protections: which pods each cause of eviction must leave alone."""

from enum import Enum


class Spared(Enum):
    OTHER_SCHEDULER = "another scheduler placed it"
    HELD = "it is room held for another pod"
    LEAVING = "it is leaving already"
    ARRIVING = "it is only now being bound"
    PINNED = "it is a DaemonSet's or a static pod"
    PRIORITY = "its priority is too high"
    SAME_QUEUE = "it is in the same queue"
    SAME_APPLICATION = "it belongs to the same application or gang"
    OUTSIDE_FENCE = "its queue is outside the fence"
    DISABLED = "its queue has preemption disabled"
    WITHIN_GUARANTEE = "its queue is not above its guarantee"
    GUARANTEE = "losing it would take a queue below its guarantee"
    BUDGET = "its disruption budget allows no more"
    GANG = "its gang needs it, and is taken only whole and last"
    COMPANION = "the pending pod's affinity needs it"
    REFUSED = "its eviction was refused a moment ago"
    OPTED_OUT = "it opted out, and others made enough room"
    NOT_NEEDED = "others made enough room"
    OTHER_NODE = "another node was the better choice"
    NOT_ENOUGH = "it may go, but that would not be enough"
