"""Finds the short chunks of a step that can read a common prefix once."""

from typing import NamedTuple

import numpy as np

from mmbatch.models.inputs.layout import Ints
from mmbatch.models.kernels.paged import PagedIndex

LEAST_SHARED_TOKENS = 128  # fewer save less than the merging of their result costs
MOST_LEVELS = 3  # such as a system prompt, then a video, then a question
MOST_SHARING_TOKENS = 1024  # in a step; it bounds the memory for partial results


class Level(NamedTuple):
    """Runs of neighbours in the order of sharers. Each run shares keys `start` to `stop`."""

    first: Ints
    end: Ints
    start: Ints
    stop: Ints


class Sharing(NamedTuple):
    order: Ints  # of chunks, with like prefixes side by side
    levels: list[Level]  # from the outermost prefix in
    covered: Ints  # for every chunk of the step, the keys that the levels attend to


def find_sharing(index: PagedIndex, shareable: Ints, longest_chunk: int) -> Sharing:
    """`shareable` gives, for each chunk, how many of its first keys no token of it writes."""
    blocks = shareable // index.block_tokens
    is_short = index.lengths <= longest_chunk
    chunks = np.flatnonzero(is_short & (blocks * index.block_tokens >= LEAST_SHARED_TOKENS))
    chunks = chunks[index.lengths[chunks].cumsum() <= MOST_SHARING_TOKENS]
    covered = np.zeros_like(shareable)
    if len(chunks) < 2:
        return Sharing(chunks, [], covered)
    order, common = _sorted_by_blocks(index, chunks, blocks[chunks])
    reached = np.zeros_like(order)
    levels = []
    for _ in range(MOST_LEVELS):
        joins_next = common >= reached[1:] + LEAST_SHARED_TOKENS
        if not joins_next.any():
            break
        firsts = np.flatnonzero(np.append(True, ~joins_next))
        sizes = np.append(firsts[1:], len(order)) - firsts
        # The step from one run to the next must not count towards a run's minimum.
        within_runs = np.append(np.where(joins_next, common, common.max()), common.max())
        starts = reached[firsts]
        shares = sizes > 1
        stops = np.where(shares, np.minimum.reduceat(within_runs, firsts), starts)
        levels.append(Level(*np.array([firsts, firsts + sizes, starts, stops])[:, shares]))
        reached = stops.repeat(sizes)
    covered[order] = reached
    return Sharing(order, levels, covered)


def _sorted_by_blocks(index: PagedIndex, chunks: Ints, blocks: Ints) -> tuple[Ints, Ints]:
    """The chunks in order, and how many tokens each has in common with the next."""
    width = blocks.max() + 1
    # Each row ends in a number of its own, at which any comparison stops.
    endings = -1 - np.arange(len(chunks), dtype=np.int32)[:, None]
    table = np.where(np.arange(width) < blocks[:, None], index.block_table[chunks, :width], endings)
    order = table.view(f"S{width * table.itemsize}").ravel().argsort()
    table = table[order]
    return chunks[order], (table[1:] != table[:-1]).argmax(1) * index.block_tokens
