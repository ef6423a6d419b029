"""Finds pairs of rows that lie near each other, without comparing all pairs."""

import math
from collections.abc import Iterator

import faiss
import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
Pairs = tuple[Rows, Rows]
Stored = NDArray[np.float16]
"""All vectors, which may lie on disk."""

NEIGHBOURS = 16  # of each row. A larger group is joined through its members' neighbours
MOST_BITS_APART = 7  # one of a hash's four quarters then differs in at most one bit
LEAST_COPY_COSINE = 0.75
ALL_PAIRS_ROWS = 20_000  # so few are quicker without cells
CELLS_A_ROW = 3
TRAINING_ROWS_A_CELL = 32
ROWS_AT_ONCE = 16_384


def copies(vectors: Stored, rows: Rows, hashes: NDArray[np.uint8]) -> Iterator[Pairs]:
    """Their hashes nearly agree. Flat or plain pictures do so by chance, hence the cosine."""
    index = faiss.IndexBinaryMultiHash(64, 4, 16)
    index.nflip = 1
    index.add(hashes)
    for start in range(0, len(rows), ROWS_AT_ONCE):
        distances, found = index.search(hashes[start : start + ROWS_AT_ONCE], NEIGHBOURS)
        own = np.arange(start, start + len(found))[:, None]
        near, rank = np.nonzero((distances <= MOST_BITS_APART) & (found >= 0) & (found != own))
        first, second = rows[start + near], rows[found[near, rank]]
        for at in range(0, len(first), ROWS_AT_ONCE):
            one, other = first[at : at + ROWS_AT_ONCE], second[at : at + ROWS_AT_ONCE]
            cosines = np.einsum("ij,ij->i", _read(vectors, one), _read(vectors, other))
            yield one[cosines >= LEAST_COPY_COSINE], other[cosines >= LEAST_COPY_COSINE]


def look_alikes(vectors: Stored, rows: Rows, least_cosine: float) -> Iterator[Pairs]:
    for cell in _cells(vectors, rows):
        own = _read(vectors, cell)
        cosines, found = faiss.knn(own, own, min(NEIGHBOURS, len(cell)), faiss.METRIC_INNER_PRODUCT)
        is_other = found != np.arange(len(cell))[:, None]
        near, rank = np.nonzero((cosines >= least_cosine) & is_other)
        yield cell[near], cell[found[near, rank]]


def _cells(vectors: Stored, rows: Rows) -> Iterator[Rows]:
    """k-means cells. Each row is in its nearest few, so that a border seldom parts two."""
    if len(rows) <= ALL_PAIRS_ROWS:
        yield from [rows] if len(rows) else []
        return
    count = 2 * math.isqrt(len(rows))
    size = min(len(rows), TRAINING_ROWS_A_CELL * count)
    training = np.sort(np.random.default_rng(0).choice(rows, size, replace=False))
    means = faiss.Kmeans(
        vectors.shape[1], count, niter=8, spherical=True, min_points_per_centroid=1
    )
    means.train(_read(vectors, training))
    nearest = []
    for start in range(0, len(rows), ROWS_AT_ONCE):
        some = _read(vectors, rows[start : start + ROWS_AT_ONCE])
        nearest.append(means.index.search(some, CELLS_A_ROW)[1])
    cells = np.concatenate(nearest).ravel()
    by_cell = rows[np.argsort(cells, kind="stable") // CELLS_A_ROW]
    yield from filter(len, np.split(by_cell, np.cumsum(np.bincount(cells))[:-1]))


def _read(vectors: Stored, rows: Rows) -> NDArray[np.float32]:
    floats = vectors[rows].astype(np.float32)
    faiss.normalize_L2(floats)  # after their rounding
    return floats
