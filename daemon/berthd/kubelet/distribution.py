"""Models the CPU manager's option `distribute-cpus-across-numa`.

It splits a request evenly over the fewest zones that allow it, choosing the zones that leave the rest most alike.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from math import sqrt

from berthd.kubelet.hints import TooManyZones
from berthd.kubelet.layout import Layout, pick, zones_fullest_first
from berthd.model.formats.quantity import ceil_div

_MAX_SPLITS = 10_000


def pick_distributed(layout: Layout, pool: int, count: int, step: int) -> int:
    """Return the CPUs that the kubelet takes, in multiples of `step`. They are packed if no even split exists."""
    if count % step or not 0 < count < pool.bit_count():
        return pick(layout, pool, count)
    zones = zones_fullest_first(layout, pool)
    free = [(zone & pool).bit_count() for zone in zones]
    steps_per_zone = ceil_div(ceil_div(layout.cpus.bit_count(), step), len(layout.zone_cpus))
    budget = iter(range(_MAX_SPLITS))
    for width in range(ceil_div(count // step, steps_per_zone), min(count // step, len(zones)) + 1):
        share = count // width // step * step
        splits = _splits(free, width, share, count - share * width, step, budget)
        if best := min(splits, key=lambda extras: _imbalance(free, share, extras), default=None):
            taken = 0
            for at, extra in best.items():
                for amount in (share, *[step] * (extra // step)):
                    taken |= pick(layout, zones[at] & pool & ~taken, amount)
            return taken
    return pick(layout, pool, count)


def _splits(
    free: Sequence[int], width: int, share: int, remainder: int, step: int, budget: Iterator[int]
) -> Iterator[dict[int, int]]:
    """Yield each way to take `share` from `width` zones and deal out the remainder, as extra amounts by zone."""
    for chosen in combinations([at for at, amount in enumerate(free) if amount >= share], width):
        roomy = [at for at in chosen if free[at] - share >= step] if remainder else []
        subsets = (subset for size in range(len(roomy), -1, -1) for subset in combinations(roomy, size))
        for subset in subsets:
            if next(budget, None) is None:
                raise TooManyZones
            if sum((free[at] - share) // step * step for at in subset) < remainder:
                continue
            extras, left = dict.fromkeys(chosen, 0), remainder
            while left:
                for at in subset:
                    if left and free[at] - share - extras[at] >= step:
                        extras[at] += step
                        left -= step
            yield extras


def _imbalance(free: Sequence[int], share: int, extras: dict[int, int]) -> int:
    """Return the standard deviation of what stays free, to the kubelet's three decimals."""
    left = [amount - share - extras[at] if at in extras else amount for at, amount in enumerate(free)]
    mean = int(sum(left) / len(left) * 1000 + 0.5) / 1000
    return int(sqrt(sum((amount - mean) ** 2 for amount in left) / len(left)) * 1000 + 0.5)
