"""The checker that keeps the members of a PodGroup together."""

from berthd.decide.moves.checkers import Checker
from berthd.decide.moves.protection import group_of
from berthd.model.pod import Pod
from berthd.state.table import Mask


class SameTopology(Checker):
    """A member stays in its present domain for each of its group's topology keys, and within its node selector."""

    name = "same-topology"

    def _rules(self, pod: Pod) -> dict[str, Mask]:
        group, table = group_of(self.session, pod), self.session.table
        if group is None:
            return {}
        rules = {}
        for key in (*group.required_keys, *group.preferred_keys):
            codes = table.domains(key).codes
            rules[f"it is in another {key} than group {group.key}"] = codes == codes[table.rows[pod.node]]
        if group.node_rule:
            rules[f"it is outside the node selector of group {group.key}"] = table.matching(group.node_rule)
        return rules

    def targets(self, pod: Pod) -> Mask | None:
        passing = None
        for mask in self._rules(pod).values():
            passing = mask if passing is None else passing & mask
        return passing

    def why_not(self, pod: Pod, row: int) -> str:
        return next(why for why, mask in self._rules(pod).items() if not mask[row])
