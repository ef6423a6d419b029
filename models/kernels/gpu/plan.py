"""A step's plan: one array of integers that tells the attention kernels all that they must do.

It begins with the offset of each section, and then that of its end. No section depends on a
layer's `AttentionForm`, so one plan serves all layers.

A tile is a few tokens that attend to one stretch of keys. If that stretch is not all that they
see, their results are parts, which a merge combines.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmbatch.models.inputs.layout import Ints
from mmbatch.models.kernels.gpu import sharing
from mmbatch.models.kernels.paged import PagedIndex

LEAST_SPLIT_KEYS = 256
MOST_SPLITS = 32
FAR = 1 << 30  # past every position


class Section(IntEnum):
    WRITES = 0  # target slot, and source: a token of the step, or -1 - slot for one of the cache
    TOKENS = 1  # depth, position, and the last position that it sees where spans count
    MEMBERS = 2  # tokens; those of a tile lie side by side
    BLOCKS = 3  # of one chunk after another
    HORIZONS = 4  # of one tree after another, each from its first branch on
    NARROW_TILES = 5  # the fields of `_Tiles`
    WIDE_TILES = 6
    MERGES = 7  # token, and where its entries start and stop in PARTS
    PARTS = 8  # rows of the partial results


class Tiling(NamedTuple):
    """What the plan must know of one launch of the attention kernel."""

    tokens: int  # in a tile, at most
    enough_tiles: int  # to fill the device; fewer are split over their keys


class _Segments(NamedTuple):
    """Tokens that attend to keys `start` to `stop` of a chunk."""

    first_member: Ints
    tokens: Ints
    chunk: Ints
    start: Ints
    stop: Ints
    is_part: Ints


class _Tiles(NamedTuple):
    first_member: Ints
    tokens: Ints
    start: Ints
    stop: Ints
    first_block: Ints
    first_branch: Ints  # the keys before it have no horizon
    first_horizon: Ints
    first_part: Ints  # -1 if its results are final


TILE_FIELDS = len(_Tiles._fields)


def make_plan(index: PagedIndex, narrow: Tiling, wide: Tiling) -> NDArray[np.int32]:
    depths, last_seen = index.depths_and_span_ends()
    first_branches, first_horizons, horizons = _trees(index)
    block_counts = -(-index.stops // index.block_tokens)
    table = index.block_table[:, : block_counts.max()]
    blocks = table[np.arange(table.shape[1]) < block_counts[:, None]]

    members, segments = _segments(index, np.minimum(index.starts, first_branches), wide.tokens // 2)
    segments = _cut_by_tokens(segments, wide.tokens, last_seen[members])
    is_narrow = _Segments(*segments).tokens <= narrow.tokens
    narrow_ones = _split_by_keys(segments[:, is_narrow], narrow.enough_tiles)
    wide_ones = _split_by_keys(segments[:, ~is_narrow], wide.enough_tiles)
    cut = _Segments(*np.hstack([narrow_ones, wide_ones]))
    part_counts = cut.tokens * cut.is_part
    tiles = _Tiles(
        cut.first_member,
        cut.tokens,
        cut.start,
        cut.stop,
        _offsets(block_counts)[cut.chunk],
        first_branches[cut.chunk],
        first_horizons[cut.chunk],
        np.where(cut.is_part, _offsets(part_counts), -1),
    )
    tile_rows = np.array(tiles).T
    merges, parts = _merges(index, members[_ranges(cut.first_member, part_counts)])

    sections = [
        _writes(index),
        np.array([depths, index.positions, last_seen]).T,
        members,
        blocks,
        horizons,
        tile_rows[: narrow_ones.shape[1]],
        tile_rows[narrow_ones.shape[1] :],
        merges,
        parts,
    ]
    header = np.cumsum([len(Section) + 1, *(section.size for section in sections)])
    return np.concatenate([header, *sections], axis=None, dtype=np.int32)


def most_parts(tokens: int, narrow: Tiling, wide: Tiling) -> int:
    """No plan for that many tokens has more rows of partial results."""
    stretches = sharing.MOST_LEVELS + 1
    from_sharing = min(tokens, sharing.MOST_SHARING_TOKENS) * stretches
    from_splits = narrow.enough_tiles * narrow.tokens + wide.enough_tiles * wide.tokens
    return min(from_sharing + from_splits, tokens * stretches * MOST_SPLITS)


def _writes(index: PagedIndex) -> Ints:
    """A copy of a slot that this step writes reads the token itself, so all can run at once."""
    tokens = np.arange(len(index.written))
    targets, sources = index.copies
    if len(sources):
        by_slot = index.written.argsort()
        nearest = by_slot.take(index.written.searchsorted(sources, sorter=by_slot), mode="clip")
        sources = np.where(index.written[nearest] == sources, nearest, -1 - sources)
    return np.array([np.append(index.written, targets), np.append(tokens, sources)]).T


def _trees(index: PagedIndex) -> tuple[Ints, Ints, Ints]:
    """Each chunk's first key that some token doesn't see, where its horizons lie, and those."""
    first_branches = np.full(len(index.stops), FAR)
    counts = np.zeros_like(first_branches)
    horizons = [np.empty(0, np.int64)]
    for number, chunk in sorted(index.masked.items()):
        if chunk.horizons is None:
            continue
        hidden = np.flatnonzero(chunk.horizons[: chunk.stop] < chunk.stop)
        if len(hidden):
            first_branches[number] = hidden[0]
            horizons.append(chunk.horizons[hidden[0] : chunk.stop])
            counts[number] = len(horizons[-1])
    return first_branches, _offsets(counts), np.concatenate(horizons)


def _segments(index: PagedIndex, shareable: Ints, longest_sharer: int) -> tuple[Ints, Ints]:
    """The members, and the fields of `_Segments`: each chunk's own keys, then shared prefixes."""
    order, levels, covered = sharing.find_sharing(index, shareable, longest_sharer)
    first_rows = index.first_rows[:-1]
    chunks = np.arange(len(covered))
    is_part = np.minimum(covered, 1)
    segments = [_Segments(first_rows, index.lengths, chunks, covered, index.stops, is_part)]
    members = np.arange(len(index.written))
    if levels:
        bounds = len(members) + np.append(0, index.lengths[order].cumsum())
        members = np.append(members, _ranges(first_rows[order], index.lengths[order]))
        for first, end, start, stop in levels:
            tokens = bounds[end] - bounds[first]
            is_part = np.ones_like(first)
            segments.append(_Segments(bounds[first], tokens, order[first], start, stop, is_part))
    return members, np.hstack([np.array(segment) for segment in segments])


def _cut_by_tokens(segments: Ints, most_tokens: int, last_seen: Ints) -> Ints:
    """`last_seen` is by member."""
    counts = -(-_Segments(*segments).tokens // most_tokens)
    pieces = _Segments(*segments.repeat(counts, 1))
    skipped = _ranks(counts) * most_tokens
    first = pieces.first_member + skipped
    tokens = np.minimum(pieces.tokens - skipped, most_tokens)
    stop = np.minimum(pieces.stop, last_seen[first + tokens - 1] + 1)
    return np.array(pieces._replace(first_member=first, tokens=tokens, stop=stop))


def _split_by_keys(segments: Ints, enough_tiles: int) -> Ints:
    """Longest first, so that the launch ends on short ones. At most `enough_tiles` are splits."""
    whole = _Segments(*segments)
    keys = whole.stop - whole.start
    fair_share = max(LEAST_SPLIT_KEYS, -(-int(keys.sum()) // enough_tiles))
    if keys.max(initial=0) >= 2 * fair_share:
        counts = np.clip(keys // fair_share, 1, MOST_SPLITS)
        pieces = _Segments(*segments.repeat(counts, 1))
        ranks = _ranks(counts)
        keys = keys.repeat(counts)
        counts = counts.repeat(counts)
        start = pieces.start + keys * ranks // counts
        stop = pieces.start + keys * (ranks + 1) // counts
        is_part = pieces.is_part | (counts > 1)
        segments = np.array(pieces._replace(start=start, stop=stop, is_part=is_part))
        keys = stop - start
    return segments[:, (-keys).argsort()]


def _merges(index: PagedIndex, owners: Ints) -> tuple[Ints, Ints]:
    """`owners` has the token of each part. An idle token merges none, and so gets zeros."""
    tokens = len(index.written)
    counts = np.bincount(owners, minlength=tokens + index.idle_tokens)
    is_merged = counts > 0
    is_merged[tokens:] = True
    merged = np.flatnonzero(is_merged)
    stops = counts.cumsum()[merged]
    return np.array([merged, stops - counts[merged], stops]).T, owners.argsort(kind="stable")


def _offsets(counts: Ints) -> Ints:
    offsets: Ints = counts.cumsum() - counts
    return offsets


def _ranks(counts: Ints) -> Ints:
    """0, 1, 0, 1, 2 for counts of 2 and 3."""
    ranks: Ints = np.arange(counts.sum()) - _offsets(counts).repeat(counts)
    return ranks


def _ranges(starts: Ints, counts: Ints) -> Ints:
    joined: Ints = starts.repeat(counts) + _ranks(counts)
    return joined
