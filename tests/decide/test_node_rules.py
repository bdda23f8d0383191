"""Rules of newer Kubernetes releases and of Koordinator that decide which nodes a pod may use."""

import pytest

from tests.support.objects import node, pod
from tests.support.planning import fitting_nodes, session_of


@pytest.mark.parametrize(
    ("operator", "value", "nodes"),
    [("Gt", "900", ["950"]), ("Gt", "950", []), ("Lt", "950", ["-5", "900"]), ("Gt", "090", []), ("Gt", "", [])],
)
def test_a_toleration_compares_whole_numbers(operator, value, nodes):
    levels = ("-5", "900", "950", "0999", "1e9", "9223372036854775808", "gold")
    cluster = [node(level, taints=[{"key": "sla", "value": level, "effect": "NoSchedule"}]) for level in levels]
    tolerant = pod("p", tolerations=[{"key": "sla", "operator": operator, "value": value}])
    assert fitting_nodes(session_of([*cluster, tolerant]), "default/p") == nodes
