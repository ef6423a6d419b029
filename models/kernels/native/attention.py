"""The compiled attention, for an encoder's tiles and for a step over the paged KV cache."""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.inputs.layout import Ints
from mmbatch.models.kernels.attention import EncoderAttention
from mmbatch.models.kernels.native.calls import TYPES, call, word
from mmbatch.models.kernels.paged import (
    CAUSAL,
    AttentionForm,
    KVCache,
    PagedChunk,
    PagedIndex,
    PagedStep,
)

MOST_QUERIES = 384  # as in attention.h
MOST_SIZE = 256  # of a head, as in attention.h
FEW_QUERIES = 48  # a chunk with more fills the lanes alone, and gains nothing by sharing
LEAST_SHARED_TOKENS = 32


class _Segment(NamedTuple):
    rows: list[int] | range
    chunk: int  # whose blocks hold the keys
    start: int
    stop: int
    first_horizon: int = -1
    resumes: bool = False


class _Sharers(NamedTuple):
    """Chunks whose first `depth` blocks are the same."""

    members: list[int]
    depth: int


def takes_head_size(head_size: int) -> bool:
    return head_size % 2 == 0 and head_size <= MOST_SIZE


class CompiledEncoderAttention(EncoderAttention):
    """It copies nothing when it is given views of one projection's output."""

    IN_INT16 = False

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        tiles, heads, tokens, _ = queries.shape
        segments = []
        for start in range(0, tiles * tokens, tokens):
            stop = start + tokens
            for first in range(start, stop, MOST_QUERIES):
                rows = range(first, min(first + MOST_QUERIES, stop))
                segments.append(_Segment(rows, 0, start, stop))
        queries, keys, values = (x.transpose(1, 2).flatten(0, 1) for x in (queries, keys, values))
        attended = _Schedule([segments]).run(queries, keys, values, in_int16=self.IN_INT16)
        return attended.view(tiles, tokens, heads, -1).transpose(1, 2)


class Int16EncoderAttention(CompiledEncoderAttention):
    """For float32 data under int8. It keeps more digits than bfloat16 would."""

    IN_INT16 = True


class CompiledAttention(PagedStep):
    """It gathers no KV. Short chunks that share a prefix attend to it together."""

    def __init__(self, cache: KVCache, index: PagedIndex) -> None:
        super().__init__(cache, index)
        self._schedules: dict[AttentionForm, _Schedule] = {}

    def attend(self, stored: Tensor, queries: Tensor, form: AttentionForm) -> Tensor:
        masking = AttentionForm(window=form.window, sees_spans=form.sees_spans)
        if masking not in self._schedules:
            group = queries.shape[1] // stored.shape[2]
            first, last = self.index.key_range(masking)
            levels = _levels(self.index, group, last)
            self._schedules[masking] = _Schedule(levels, self.index, first, last)
        return self._schedules[masking].run(queries, stored[:, 0], stored[:, 1], form)


class _Schedule:
    """Segments by level. Those of one level have no row in common, and run side by side."""

    def __init__(
        self,
        levels: list[list[_Segment]],
        index: PagedIndex | None = None,
        first_seen: Ints | None = None,
        last_seen: Ints | None = None,
    ) -> None:
        segments = [segment for level in levels for segment in level]
        counts = [len(segment.rows) for segment in segments]
        firsts = np.cumsum([0, *counts])
        table = [
            (first, count, *segment[1:])
            for first, count, segment in zip(firsts, counts, segments, strict=False)
        ]
        horizons = block_table = None
        table_width = block_tokens = 0
        if index is not None:
            block_table = index.block_table
            table_width = block_table.shape[1]
            block_tokens = index.block_tokens
            trees = [chunk.horizons for chunk in index.chunks if chunk.horizons is not None]
            if trees:
                horizons = np.concatenate(trees)
        # Kept, because the kernel is given only their addresses.
        self._arrays = (
            np.array(table, np.int64),
            np.cumsum([0, *map(len, levels)]),
            np.concatenate([np.asarray(segment.rows, np.int64) for segment in segments]),
            first_seen,
            last_seen,
            horizons,
            block_table,
        )
        self._resumes = len(levels) > 1
        self._words = [*map(word, self._arrays), len(levels), table_width, block_tokens]

    def run(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        form: AttentionForm = CAUSAL,
        *,
        in_int16: bool = False,
    ) -> Tensor:
        """All are [rows or slots, heads, size]."""
        rows, heads, size = queries.shape
        inner = {x.stride()[1:] for x in (queries, keys, values)}
        if inner != {(size, 1)} or keys.stride() != values.stride():
            queries, keys, values = (x.contiguous() for x in (queries, keys, values))
        out_type = torch.float32 if self._resumes else queries.dtype
        out = torch.empty(rows, heads, size, dtype=out_type)
        log_sums = np.empty((rows, heads), np.float32)
        scaling = np.array([form.scale or size**-0.5, form.soft_cap or 0], np.float32)
        words = [*map(word, (queries, keys, values, out, log_sums, scaling)), *self._words]
        words += [queries.stride(0), keys.stride(0), heads, keys.shape[1], size]
        words += [TYPES[queries.dtype], TYPES[out_type], torch.get_num_threads(), in_int16]
        call("attend", np.array(words, np.int64))
        return out.to(queries.dtype)


def _levels(index: PagedIndex, group: int, last_seen: Ints) -> list[list[_Segment]]:
    """Shared prefixes from the outermost in, then what each chunk alone sees."""
    chunks = index.chunks
    most_rows = MOST_QUERIES // group
    bounds = index.first_rows.tolist()
    rows = [range(start, stop) for start, stop in pairwise(bounds)]
    covered = [0] * len(chunks)  # for each chunk, the tokens that earlier levels attend to
    levels = []
    for sharers_of_level in _shared_prefixes(index, group):
        level = []
        for members, depth in sharers_of_level:
            start = covered[members[0]]
            stop = depth * index.block_tokens
            if stop - start < LEAST_SHARED_TOKENS:
                continue
            asking: list[int] = []
            for member in members:
                asking += rows[member]
                covered[member] = stop
            for first in range(0, len(asking), most_rows):
                piece = asking[first : first + most_rows]
                level.append(_Segment(piece, members[0], start, stop, resumes=start > 0))
        if level:
            levels.append(level)

    unshared = []
    horizon_count = 0
    for number, chunk in enumerate(chunks):
        first_horizon = -1
        if chunk.horizons is not None:
            first_horizon = horizon_count
            horizon_count += len(chunk.horizons)
        start = covered[number]
        for first in range(0, len(rows[number]), most_rows):
            own = rows[number][first : first + most_rows]
            stop = int(last_seen[own[-1]]) + 1
            unshared.append(_Segment(own, number, start, stop, first_horizon, resumes=start > 0))
    unshared.sort(key=_work, reverse=True)
    return [*levels, unshared]


def _work(segment: _Segment) -> int:
    return len(segment.rows) * (segment.stop - segment.start)


def _shared_prefixes(index: PagedIndex, group: int) -> Iterator[list[_Sharers]]:
    """Level by level, the sets of short chunks that share ever longer prefixes."""
    chunks = index.chunks
    short = []
    for number, chunk in enumerate(chunks):
        # A tree's chunk may begin among its branches, which not all of its tokens see.
        if (chunk.stop - chunk.start) * group < FEW_QUERIES and chunk.horizons is None:
            short.append(number)
    short.sort(key=lambda number: chunks[number].blocks)
    level = [_Sharers(short, 0)]
    while level:
        deeper: list[_Sharers] = []
        for sharers in level:
            deeper += _split(chunks, sharers, index.block_tokens)
        yield deeper
        level = deeper


def _split(chunks: list[PagedChunk], sharers: _Sharers, block_tokens: int) -> Iterator[_Sharers]:
    """The sets among `sharers` that go on together, and how far. Members are sorted by blocks."""
    depth = sharers.depth
    longer = (number for number in sharers.members if chunks[number].start // block_tokens > depth)
    for _, alike in groupby(longer, lambda number: chunks[number].blocks[depth]):
        members = list(alike)
        if len(members) == 1:
            continue
        first = chunks[members[0]].blocks
        last = chunks[members[-1]].blocks
        whole_blocks = min(chunks[number].start for number in members) // block_tokens
        shared = depth
        while shared < whole_blocks and first[shared] == last[shared]:
            shared += 1
        yield _Sharers(members, shared)
