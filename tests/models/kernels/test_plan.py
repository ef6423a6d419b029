"""The plan that the Triton kernels follow. These tests need no Triton."""

import random

import numpy as np
import pytest

from mmbatch.models.kernels import trials
from mmbatch.models.kernels.gpu import plan, sharing
from mmbatch.models.kernels.gpu.plan import Section, Tiling
from mmbatch.models.kernels.paged import PagedChunk, PagedIndex
from tests.support.paged import random_chunks

NARROW, WIDE = Tiling(2, 128), Tiling(18, 64)


def section(made, which, width=1):
    return made[made[which] : made[which + 1]].reshape(-1, width)


def tiles_of(made):
    both = (Section.NARROW_TILES, Section.WIDE_TILES)
    rows = np.vstack([section(made, which, plan.TILE_FIELDS) for which in both])
    return [plan._Tiles(*row) for row in rows.tolist()]


def keys_read(chunks):
    made = plan.make_plan(PagedIndex(chunks, {}, 16), NARROW, WIDE)
    return sum(tile.stop - tile.start for tile in tiles_of(made))


@pytest.mark.parametrize("seed", range(40))
def test_every_token_gets_each_of_its_keys_once(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(sharing, "LEAST_SHARED_TOKENS", rng.choice([1, 16, 64]))
    monkeypatch.setattr(sharing, "MOST_SHARING_TOKENS", rng.choice([8, 1024]))
    monkeypatch.setattr(plan, "LEAST_SPLIT_KEYS", rng.choice([1, 30, 256]))
    narrow = Tiling(rng.choice([1, 2, 16]), rng.choice([1, 8, 512]))
    wide = Tiling(rng.choice([16, 42]), rng.choice([1, 8, 64]))
    block_tokens = rng.choice([1, 5, 16])
    index = PagedIndex(random_chunks(rng, block_tokens, 40)[0], {}, block_tokens)
    made = plan.make_plan(index, narrow, wide)
    members, blocks = (section(made, which).ravel() for which in (Section.MEMBERS, Section.BLOCKS))
    owners = np.arange(len(index.lengths)).repeat(index.lengths)
    counts = np.zeros((len(owners), index.stops.max()), int)
    results = [[] for _ in owners]
    for tile in tiles_of(made):
        tokens = members[tile.first_member :][: tile.tokens]
        counts[tokens, tile.start : tile.stop] += 1
        places = np.arange(tile.start, tile.stop) // block_tokens
        assert (
            index.block_table[owners[tokens]][:, places] == blocks[tile.first_block + places]
        ).all()
        for rank, token in enumerate(tokens):
            results[token].append(-1 if tile.first_part < 0 else tile.first_part + rank)
    is_seen = np.arange(counts.shape[1]) <= index.depths_and_span_ends()[1][:, None]
    assert (counts[is_seen] == 1).all()

    parts = section(made, Section.PARTS).ravel().tolist()
    merged = {token: parts[start:stop] for token, start, stop in section(made, Section.MERGES, 3)}
    assert results == [merged.get(token, [-1]) for token in range(len(owners))]
    assert sorted(parts) == list(range(len(parts)))
    assert len(parts) <= plan.most_parts(len(owners), narrow, wide)


def test_nested_prefixes_are_read_once():
    """A system prompt of 160 tokens, then one of four photos of 320, then 5 of the row's own."""
    chunks = []
    for row in range(16):
        photo = range(100 + row % 4 * 20, 120 + row % 4 * 20)
        chunks.append(PagedChunk([*range(10), *photo, 500 + row], 484, 485))
    assert keys_read(chunks) == 160 + 4 * 320 + 16 * 5
    assert keys_read(chunks[:4]) == 160 + 4 * 325


@pytest.mark.parametrize(("rows", "tiles"), [(1, 32), (8, 128), (256, 256)])
def test_long_contexts_are_split_only_when_rows_are_few(rows, tiles):
    tables = np.arange(rows * 1024, dtype=np.int32).reshape(rows, -1)
    stops = np.full(rows, 16 * 1024)
    index = PagedIndex.from_arrays(tables, stops - 1, stops, {}, {}, 16)
    assert len(tiles_of(plan.make_plan(index, NARROW, WIDE))) == tiles


def test_an_index_from_arrays_gives_the_same_plan():
    chunks, _ = random_chunks(random.Random(5), 16, 60)
    index = PagedIndex(chunks, {3: 4}, 16)
    stale = np.full((len(chunks), index.block_table.shape[1] + 2), 7, np.int32)
    for row, chunk in zip(stale, chunks, strict=True):
        row[: len(chunk.blocks)] = chunk.blocks
    other = PagedIndex.from_arrays(stale, index.starts, index.stops, index.masked, {3: 4}, 16)
    assert index.masked
    assert other.chunks == chunks
    assert np.array_equal(*(plan.make_plan(one, NARROW, WIDE) for one in (index, other)))


@pytest.mark.parametrize("block_tokens", [1, 16, 256])
def test_the_self_check_has_sharing_splits_trees_and_copies(block_tokens):
    index = trials._mixed_step(block_tokens)
    made = plan.make_plan(index, NARROW, WIDE)
    tiles = tiles_of(made)
    in_prefix = [tile for tile in tiles if tile.stop <= index.starts[0]]
    assert any(tile.first_member >= len(index.written) and tile.start > 0 for tile in in_prefix)
    assert any(tile.first_branch < tile.stop for tile in tiles)
    assert {tile.first_part < 0 for tile in tiles} == {True, False}
    assert {tile.tokens <= NARROW.tokens for tile in tiles} == {True, False}
    assert (section(made, Section.WRITES, 2)[len(index.written) :, 1] < 0).tolist() == [False, True]
