"""Judges PodDisruptionBudgets as the Eviction API will."""

from collections import Counter, defaultdict
from typing import ClassVar

from berthd.decide.refusal import Refusal
from berthd.model.formats.selectors import Labels
from berthd.model.kinds import Change
from berthd.model.pod import IS_EVICTING, Pod
from berthd.model.workloads import BUDGETS, Budget
from berthd.state.session import Session
from berthd.state.store import Version
from berthd.state.views import PodIndex


class BudgetSpent(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.BUDGETS
    budget: str
    allowed: int
    spent: int

    def summary(self) -> str:
        return f"PodDisruptionBudget {self.budget} allows no more disruptions"

    def figures(self) -> str:
        return f"{self.allowed} allowed, {self.spent} under way or planned"


class SeveralBudgets(Refusal, frozen=True):
    requeue_events: ClassVar[Change] = Change.BUDGETS
    budgets: tuple[str, ...]

    def summary(self) -> str:
        return "the Eviction API refuses a pod with several PodDisruptionBudgets"

    def figures(self) -> str:
        return ", ".join(self.budgets)


class BudgetIndex:
    """Finds the budgets that cover a pod, from its namespace and labels."""

    def __init__(self, budgets: Version[Budget]) -> None:
        self._by_namespace: dict[str, dict[tuple[str, str] | None, list[Budget]]] = defaultdict(dict)
        self._found: dict[tuple[str, Labels], tuple[Budget, ...]] = {}
        for budget in budgets.values():
            pair = min(budget.selector.pairs, default=None)
            self._by_namespace[budget.namespace].setdefault(pair, []).append(budget)

    def covering(self, namespace: str, labels: Labels) -> tuple[Budget, ...]:
        budgets = self._by_namespace.get(namespace)
        if not budgets:
            return ()
        if (namespace, labels) not in self._found:
            if len(self._found) > 65536:
                self._found.clear()
            near = (budget for pair in (None, *labels.items()) for budget in budgets.get(pair, ()))
            matching = (budget for budget in near if budget.selector.matches(labels))
            self._found[namespace, labels] = tuple(sorted(matching, key=lambda budget: budget.key))
        return self._found[namespace, labels]


class _Evicting(PodIndex):
    signature = IS_EVICTING

    def __init__(self) -> None:
        super().__init__()
        self.pods: dict[str, Pod] = {}

    def count(self, pod: Pod, times: int) -> None:
        if pod.evicting and times > 0:
            self.pods[pod.uid] = pod
        elif pod.evicting:
            del self.pods[pod.uid]


class Disruptions:
    """Counts what the budgets still allow, after the session's `evicting` pods and each pod given to `spend`."""

    def __init__(self, session: Session) -> None:
        self._index = session.derived(BUDGETS, BudgetIndex)
        self._spent: Counter[str] = Counter()
        self._uncounted = list(session.view(_Evicting, _Evicting).pods.values())

    def charged_budgets(self, pod: Pod) -> tuple[Budget, ...]:
        """Return the budgets that evicting the pod draws on."""
        if pod.phase != "Running" or pod.terminating:
            return ()
        budgets = self._index.covering(pod.namespace, pod.labels)
        if len(budgets) != 1:
            return budgets
        is_free = pod.name in budgets[0].disrupted_pods or (not pod.ready and budgets[0].unready_pods_are_free)
        return () if is_free else budgets

    def refusal(self, pod: Pod) -> Refusal | None:
        """Return why the pod cannot be evicted now."""
        budgets = self.charged_budgets(pod)
        while budgets and self._uncounted:  # only now, since most pods have no budget
            self.spend(self._uncounted.pop())
        if len(budgets) > 1:
            return SeveralBudgets(tuple(budget.key for budget in budgets))
        if budgets and self._spent[budgets[0].key] >= budgets[0].disruptions_allowed:
            return BudgetSpent(budgets[0].key, budgets[0].disruptions_allowed, self._spent[budgets[0].key])
        return None

    def spend(self, pod: Pod, times: int = 1) -> None:
        """Count an eviction, or with -1 take one back."""
        for budget in self.charged_budgets(pod):
            self._spent[budget.key] += times
