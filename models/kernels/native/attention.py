"""The compiled attention, for an encoder's tiles and for a step over the paged KV cache."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.kernels.native.calls import TYPES, call, is_available, word
from mmbatch.models.kernels.paged import KVCache, PagedChunk, PagedIndex, PagedStep

MOST_QUERIES, MOST_SIZE = 384, 128  # as in attention.c
FEW_QUERIES = 48  # a chunk with more fills the lanes alone, and gains nothing by sharing
LEAST_SHARED_TOKENS = 32


class _Segment(NamedTuple):
    rows: list[int] | range
    chunk: int  # whose blocks hold the keys
    start: int
    stop: int
    first_horizon: int = -1
    resumes: bool = False


def serves(dtype: torch.dtype, head_size: int) -> bool:
    return dtype in TYPES and head_size % 2 == 0 and head_size <= MOST_SIZE and is_available()


def tile_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """An `Attention`, for views of one projection's output."""
    tiles, heads, tokens, _ = queries.shape
    pieces = (
        (tile * tokens, first) for tile in range(tiles) for first in range(0, tokens, MOST_QUERIES)
    )
    segments = [
        _Segment(
            range(start + first, start + min(first + MOST_QUERIES, tokens)),
            0,
            start,
            start + tokens,
        )
        for start, first in pieces
    ]
    by_row = (x.transpose(1, 2).flatten(0, 1) for x in (queries, keys, values))
    return _Schedule([segments]).run(*by_row).view(tiles, tokens, heads, -1).transpose(1, 2)


class CompiledAttention(PagedStep):
    """It gathers no KV. Short chunks that share a prefix attend to it together."""

    def __init__(self, cache: KVCache, index: PagedIndex) -> None:
        super().__init__(cache, index)
        self._schedule: _Schedule | None = None

    def attend(self, stored: Tensor, queries: Tensor) -> Tensor:
        if self._schedule is None:
            group = queries.shape[1] // stored.shape[2]
            self._schedule = _Schedule(_levels(self.index, group), self.index)
        return self._schedule.run(queries, stored[:, 0], stored[:, 1])


class _Schedule:
    """Segments by level. Those of one level have no row in common, and run side by side."""

    def __init__(self, levels: list[list[_Segment]], index: PagedIndex | None = None) -> None:
        segments = [segment for level in levels for segment in level]
        counts = [len(segment.rows) for segment in segments]
        firsts = np.cumsum([0, *counts])
        table = [(firsts[n], counts[n], *segment[1:]) for n, segment in enumerate(segments)]
        trees = [one.horizons for one in index.chunks if one.horizons is not None] if index else []
        self._arrays = (
            np.array(table, np.int64),
            np.cumsum([0, *map(len, levels)]),
            np.concatenate([np.asarray(segment.rows, np.int64) for segment in segments]),
            index and index.positions,
            np.concatenate(trees) if trees else None,
            index and index.block_table,
        )
        sizes = (index.block_table.shape[1], index.block_tokens) if index else (0, 0)
        self._words = [*map(word, self._arrays), len(levels), *sizes]

    def run(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """All are [rows or slots, heads, size]."""
        rows, heads, size = queries.shape
        inner = {x.stride()[1:] for x in (queries, keys, values)}
        if inner != {(size, 1)} or keys.stride() != values.stride():
            queries, keys, values = (x.contiguous() for x in (queries, keys, values))
        out = torch.empty(rows, heads, size, dtype=torch.float32)
        log_sums = np.empty((rows, heads), np.float32)
        words = [*map(word, (queries, keys, values, out, log_sums)), *self._words]
        words += [queries.stride(0), keys.stride(0), heads, keys.shape[1], size]
        call("attend", np.array([*words, TYPES[queries.dtype], torch.get_num_threads()], np.int64))
        return out.to(queries.dtype)


def _levels(index: PagedIndex, group: int) -> list[list[_Segment]]:
    """Shared prefixes from the outermost in, then what each chunk alone sees."""
    chunks, most_rows = index.chunks, MOST_QUERIES // group
    rows = [range(*index.first_rows[n : n + 2]) for n in range(len(chunks))]
    short = [n for n in range(len(chunks)) if len(rows[n]) * group < FEW_QUERIES]
    # A tree's chunk may begin among its branches, which not all of its tokens see.
    families = [
        (
            sorted(
                (n for n in short if chunks[n].horizons is None), key=lambda n: chunks[n].blocks
            ),
            0,
        )
    ]
    levels, covered = list[list[_Segment]](), [0] * len(chunks)
    while families := [
        one for family in families for one in _split(chunks, *family, index.block_tokens)
    ]:
        levels.append([])
        for members, depth in families:
            start, stop = covered[members[0]], depth * index.block_tokens
            if stop - start >= LEAST_SHARED_TOKENS:
                asking = [row for n in members for row in rows[n]]
                levels[-1] += [
                    _Segment(
                        asking[first : first + most_rows], members[0], start, stop, -1, start > 0
                    )
                    for first in range(0, len(asking), most_rows)
                ]
                for n in members:
                    covered[n] = stop
    own, horizons = [], 0
    for n, chunk in enumerate(chunks):
        first_horizon = -1 if chunk.horizons is None else horizons
        horizons += 0 if chunk.horizons is None else len(chunk.horizons)
        for first in range(0, len(rows[n]), most_rows):
            some = rows[n][first : first + most_rows]
            stop = chunk.start + first + len(some)
            own.append(_Segment(some, n, covered[n], stop, first_horizon, covered[n] > 0))
    own.sort(key=lambda one: len(one.rows) * (one.start - one.stop))  # the longest work first
    return [*filter(None, levels), own]


def _split(
    chunks: list[PagedChunk], members: list[int], depth: int, block_tokens: int
) -> Iterator[tuple[list[int], int]]:
    """The groups among `members` that go on together after `depth` blocks, and how far."""
    going_on = (n for n in members if chunks[n].start // block_tokens > depth)
    for _, alike in groupby(going_on, lambda n: chunks[n].blocks[depth]):
        if len(family := list(alike)) > 1:
            first, last = chunks[family[0]].blocks, chunks[family[-1]].blocks
            most = min(chunks[n].start for n in family) // block_tokens
            yield family, next((d for d in range(depth, most) if first[d] != last[d]), most)
