"""Reads the four formats of node topology report into one `Report`."""

from berthd.model.kinds import Kind
from berthd.model.topology.katalyst import CUSTOM_NODE_RESOURCES
from berthd.model.topology.node_resource import NODE_RESOURCE_TOPOLOGIES
from berthd.model.topology.node_topology import NODE_TOPOLOGIES
from berthd.model.topology.report import Report
from berthd.model.topology.volcano import NUMATOPOLOGIES

REPORT_KINDS: tuple[Kind[Report], ...] = (
    NODE_TOPOLOGIES,
    NUMATOPOLOGIES,
    NODE_RESOURCE_TOPOLOGIES,
    CUSTOM_NODE_RESOURCES,
)

__all__ = [
    "CUSTOM_NODE_RESOURCES",
    "NODE_RESOURCE_TOPOLOGIES",
    "NODE_TOPOLOGIES",
    "NUMATOPOLOGIES",
    "REPORT_KINDS",
    "Report",
]
