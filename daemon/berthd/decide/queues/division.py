"""The share function: weighted max-min division of the cluster down the queue tree, in each resource separately.

Terms. A queue's *demand* is what its placed and pending pods request. It *wants* its demand cut to its maximum, and at
least its floor if it does not lend. A parent's *pool* is its own share, and root's is the cluster. A queue with a
weight gets

    min(wanted, max(floor, base + weight * level))

where `level` is the highest at which the siblings together fit their parent's pool. A queue without a weight takes
what it wants of its floor or base out of the pool, and no more. If the siblings' floors and bases exceed the pool,
they all shrink in proportion.

Invariant. Siblings never get more than their pool, and none gets less than it wants while some of the pool is left.

Example. Of 100 CPUs, queues with weights 1, 1 and 2 want 100, 10 and 100. At level 25 they would get 25, 10 and 50,
which leaves 15. At level 30 they get 30, 10 and 60.

Every array has a row for each queue, with root first, and a column for each resource.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]
Rows = NDArray[np.intp]


class QueueTerms(NamedTuple):
    """What the queues set."""

    parents: Rows
    levels: list[Rows]
    """The rows at each depth below root."""
    floor: Matrix
    base: Matrix
    weight: Matrix
    """NaN where the queue has none."""
    maximum: Matrix
    kept: Matrix
    """The floor of a queue that does not lend it, and otherwise 0."""
    has_fixed_share: NDArray[np.bool_]


class Division(NamedTuple):
    demand: Matrix
    """Summed up the tree."""
    wanted: Matrix
    weight: Matrix
    """After past use has lowered it."""
    share: Matrix
    """NaN where the queue has no weight, or its parent has no pool to divide."""
    ceiling: Matrix
    """The most that the queue may use, beside the floors that others do not lend; infinite if there are none."""


def divide(terms: QueueTerms, total: Matrix, leaf_demand: Matrix, past_use: Matrix | None = None) -> Division:
    """Compute every queue's share. `total` is one row: what the cluster has of each resource."""
    demand, wanted = leaf_demand.copy(), leaf_demand.copy()
    for rows in reversed(terms.levels):
        wanted[rows] = np.minimum(np.maximum(wanted[rows], terms.kept[rows]), terms.maximum[rows])
        demand += _sums_by_parent(terms, rows, demand[rows])
        wanted += _sums_by_parent(terms, rows, wanted[rows])
    weight, share = terms.weight.copy(), np.full_like(demand, np.nan)
    pool, reach, ceiling = share.copy(), share.copy(), np.full_like(demand, np.inf)
    pool[0] = reach[0] = total
    for rows in terms.levels:
        parents = terms.parents[rows]
        if past_use is not None:
            weight[rows] = _lowered(terms, rows, wanted[rows] > 0, past_use[rows], total)
        share[rows] = _shares_of_siblings(terms, rows, pool, wanted[rows], weight[rows])
        fixed = np.where(terms.has_fixed_share[rows], np.maximum(terms.floor[rows], terms.base[rows]), np.nan)
        pool[rows] = np.where(np.isnan(share[rows]), fixed, share[rows])
        withheld = _sums_by_parent(terms, rows, terms.kept[rows])[parents]
        room = np.maximum(reach[parents] - withheld, 0) + terms.kept[rows]
        ceiling[rows] = np.where(withheld > terms.kept[rows], room, np.inf)
        reach[rows] = np.minimum(room, terms.maximum[rows])
    return Division(demand, wanted, weight, share, ceiling)


def _sums_by_parent(terms: QueueTerms, rows: Rows, values: Matrix) -> Matrix:
    queue_count, resource_count = terms.floor.shape
    cells = terms.parents[rows, None] * resource_count + np.arange(resource_count)
    sums = np.bincount(cells.ravel(), values.ravel(), queue_count * resource_count)
    return sums.reshape(queue_count, resource_count).astype(np.float64, copy=False)


def _lowered(terms: QueueTerms, rows: Rows, is_active: NDArray[np.bool_], past_use: Matrix, total: Matrix) -> Matrix:
    """Divide each weight by 1 + u / w: u is the queue's past part of the cluster, w its part of the active weights.

    A weight falls more slowly than past use rises, so steady demand settles and queues do not take turns.
    """
    weight = terms.weight[rows]
    active_weight = _sums_by_parent(terms, rows, np.where(is_active, np.nan_to_num(weight), 0))[terms.parents[rows]]
    burden = past_use / np.maximum(total, 1) * active_weight
    return np.divide(weight * weight, weight + burden, out=weight.copy(), where=weight > 0)


def _shares_of_siblings(terms: QueueTerms, rows: Rows, pool: Matrix, wanted: Matrix, weight: Matrix) -> Matrix:
    parents = terms.parents[rows]
    is_divided = ~np.isnan(weight) & ~np.isnan(pool[parents])
    pool = np.nan_to_num(pool)
    promised = _sums_by_parent(terms, rows, np.maximum(terms.floor[rows], terms.base[rows]))
    scale = np.divide(pool, promised, out=np.ones_like(pool), where=promised > pool)[parents]
    floor, base, weight = terms.floor[rows] * scale, terms.base[rows] * scale, np.nan_to_num(weight)
    shares = np.where(weight > 0, wanted, np.minimum(wanted, np.maximum(floor, base)))
    is_short = (_sums_by_parent(terms, rows, shares) > pool)[parents] & (wanted > 0)
    if is_short.any():
        cells = (parents[:, None] * pool.shape[1] + np.arange(pool.shape[1]))[is_short]
        contested, groups = np.unique(cells, return_inverse=True)
        claims = floor[is_short], base[is_short], weight[is_short], wanted[is_short]
        shares[is_short] = _fill(groups, pool.ravel()[contested], *claims)
    return np.where(is_divided, shares, np.nan)


def _fill(groups: Rows, pools: Matrix, floor: Matrix, base: Matrix, weight: Matrix, wanted: Matrix) -> Matrix:
    """Find the level of each group of siblings, all groups at once. The arrays are flat, and `groups` indexes `pools`.

    Shares are linear in the level between bends, where a queue leaves its floor or has what it wants. So search the
    sorted bends for the two that enclose the pool, and interpolate.
    """
    rises = weight > 0
    reached = np.concatenate([(amount - base)[rises] / weight[rises] for amount in (floor, wanted)])
    bends = np.unique(np.append(np.maximum(reached, 0), 0))

    def shares_at(bend: Rows) -> tuple[Matrix, Matrix]:
        shares = np.minimum(wanted, np.maximum(floor, base + weight * bends[bend][groups]))
        return shares, np.bincount(groups, shares, len(pools)).astype(np.float64, copy=False)

    low, high = np.zeros(len(pools), np.intp), np.full(len(pools), len(bends) - 1, np.intp)
    while (high - low > 1).any():
        middle = (low + high) // 2
        fits = shares_at(middle)[1] <= pools
        low, high = np.where(fits, middle, low), np.where(fits, high, middle)
    (least, least_sum), (most, most_sum) = shares_at(low), shares_at(high)
    part = np.divide(pools - least_sum, most_sum - least_sum, out=np.zeros(len(pools)), where=most_sum > least_sum)
    filled: Matrix = least + (most - least) * np.clip(part, 0, 1)[groups]
    return filled
