"""Draws the rows of `sample`."""

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

ROWS_AT_ONCE = 1 << 20


def draw_rows(row_count: int, size: int, seed: int) -> NDArray[np.int64]:
    """In ascending order. Each row has a lot of its own, and the lowest lots are drawn.

    So a larger sample holds a smaller one, and rows that are appended displace only a few.
    """
    source = blake3(str(seed).encode())
    rows = np.empty(0, np.int64)
    lots = np.empty(0, np.uint64)
    for start in range(0, row_count, ROWS_AT_ONCE):
        stop = min(start + ROWS_AT_ONCE, row_count)
        rows = np.concatenate([rows, np.arange(start, stop)])
        own = np.frombuffer(source.digest(8 * (stop - start), seek=8 * start), "<u8")
        lots = np.concatenate([lots, own])
        if len(rows) > size:
            lowest = np.argpartition(lots, size)[:size]
            rows, lots = rows[lowest], lots[lowest]
    return np.sort(rows)
