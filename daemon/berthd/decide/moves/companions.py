"""Keeps a move from breaking the required pod affinity of a pod that stays."""

from berthd.decide.filters.counting import holding, in_domain, matching_all, terms_aimed_at
from berthd.decide.filters.terms import TermGroup, term_matches
from berthd.decide.moves.checkers import Checker
from berthd.model.node import NAMESPACES
from berthd.model.pod import Pod
from berthd.model.shape import PodTerm
from berthd.state.table import Mask


class KeepsCompanions(Checker):
    """A pod stays in its topology domain while it is the last one there that another pod's required affinity names.

    Kubernetes does not check affinity again once a pod runs, so nothing else would notice.
    """

    name = "companions"
    dependants_move_too = False
    """Whether all pods leave the source, so that those on it need nobody to stay."""

    def _needed_for(self, pod: Pod) -> list[PodTerm]:
        """Return the required terms of other pods that nobody in the source's domain meets once this pod has gone."""
        session, needed = self.session, []
        source, namespaces = session.table.rows[pod.node], session.snapshot.objects(NAMESPACES)
        for term in (term for group in terms_aimed_at(session, pod) if not group.forbids for term in group.terms):
            key = term.topology_key
            if (
                term.weight
                or not term_matches(term, pod, namespaces)
                or not session.table.domains(key).labelled[source]
            ):
                continue
            if in_domain(session, key, matching_all(session, (term,))())[source]:
                continue
            holders = holding(session, TermGroup((term,)))
            if in_domain(session, key, holders)[source] > (holders[source] if self.dependants_move_too else 0):
                needed.append(term)
        return needed

    def _same_domain(self, pod: Pod, term: PodTerm) -> Mask:
        codes = self.session.table.domains(term.topology_key).codes
        same: Mask = codes == codes[self.session.table.rows[pod.node]]
        return same

    def targets(self, pod: Pod) -> Mask | None:
        passing = None
        for term in self._needed_for(pod):
            same = self._same_domain(pod, term)
            passing = same if passing is None else passing & same
        return passing

    def why_not(self, pod: Pod, row: int) -> str:
        term = next(term for term in self._needed_for(pod) if not self._same_domain(pod, term)[row])
        return f"a pod in its present {term.topology_key} requires affinity to {term.selector}, and it is the last one"


class KeepsOutsideCompanions(KeepsCompanions):
    """For a strategy that empties the source."""

    dependants_move_too = True
