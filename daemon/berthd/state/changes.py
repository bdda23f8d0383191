"""Finds the nodes that differ between two snapshots."""

import numpy as np

from berthd.state.snapshot import Snapshot


def changed_rows(older: Snapshot, newer: Snapshot) -> list[int]:
    """Return the rows of `newer` whose state `older` does not have."""
    changed = newer.stamps != older.stamps if newer.table is older.table else ~np.isin(newer.stamps, older.stamps)
    rows: list[int] = changed.nonzero()[0].tolist()
    return rows
