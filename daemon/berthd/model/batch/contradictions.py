"""Finds the pools in which `[batch]` offers capacity that `[relief]` would take away again."""

from collections.abc import Iterator, Mapping
from itertools import islice, product

from berthd.model.batch.colocation import Colocation, ColocationStrategy
from berthd.model.batch.relief_rules import ReliefPools, ReliefRules
from berthd.model.formats.errors import printable
from berthd.model.formats.selectors import Selector

_LABEL_SETS_TRIED = 2000


def _examples(selector: Selector) -> Iterator[dict[str, str]]:
    """Yield the smallest label sets that have what the selector requires."""
    required = [rule for rule in selector.requirements if rule.operator in ("In", "Exists")]
    for values in product(*(rule.values or ("any",) for rule in required)):
        yield {rule.key: value for rule, value in zip(required, values, strict=True)}


def _label_sets(colocation: Colocation, relief: ReliefPools) -> Iterator[Mapping[str, str]]:
    """Yield the labels of a node in no pool, in each pool, and in each pair of a batch pool and a relief pool."""
    of_batch = [pool.selector for pool in colocation.pools]
    of_relief = [entry.selector for entry in relief.entries if entry.selector.requirements]
    yield {}
    for selector in (*of_batch, *of_relief):
        yield from _examples(selector)
    for one, other in product(of_batch, of_relief):
        yield from _examples(one & other)


def _undone_by_eviction(strategy: ColocationStrategy, rules: ReliefRules) -> Iterator[str]:
    offers = [("memory", strategy.memory_reclaim_threshold_percent, rules.memory_threshold_percent)]
    if not rules.suppression_prevents_cpu_pressure:
        offers.append(("cpu", strategy.cpu_reclaim_threshold_percent, rules.cpu_threshold_percent))
    for resource, offered_percent, threshold_percent in offers:
        if offered_percent > threshold_percent:
            yield (
                f"{resource}_reclaim_threshold_percent ({offered_percent}) is above relief's "
                f"{resource}_threshold_percent ({threshold_percent}), so relief would evict what batch capacity admits"
            )


def _undone_by_suppression(strategy: ColocationStrategy, rules: ReliefRules) -> Iterator[str]:
    if rules.evicts_starved_pods and strategy.cpu_reclaim_threshold_percent > (rules.suppress_cpu_percent or 0):
        yield (
            f"cpu_reclaim_threshold_percent ({strategy.cpu_reclaim_threshold_percent}) is above relief's "
            f"suppress_cpu_percent ({rules.suppress_cpu_percent}), so batch pods get less CPU than they are offered"
        )


def compare_thresholds(colocation: Colocation, relief: ReliefPools) -> tuple[list[str], list[str]]:
    """Return the contradictions between the two, and the lesser warnings. Each names an example of a node's labels."""
    contradictions: dict[str, str] = {}
    warnings: dict[str, str] = {}
    if not (colocation.top.enable and relief.evicts_anywhere):
        return [], []
    for labels in islice(_label_sets(colocation, relief), _LABEL_SETS_TRIED):
        pool, rules = colocation.pool_of(labels), relief.for_labels(labels)
        strategy = pool.strategy if pool else colocation.top
        if not (strategy.enable and rules.enable):
            continue
        listed = ", ".join(f"{key}={value}" for key, value in labels.items())
        where = f"on nodes with {printable(listed)}, " if labels else ""
        for sentence in _undone_by_eviction(strategy, rules):
            contradictions.setdefault(sentence, where + sentence)
        for sentence in _undone_by_suppression(strategy, rules):
            warnings.setdefault(sentence, where + sentence)
    return list(contradictions.values()), list(warnings.values())
