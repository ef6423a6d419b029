"""Attention over the paged KV cache on a GPU: it uploads a step's plan and launches the kernels."""

import functools
import math
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from mmbatch.models.kernels.gpu.launching import launch, power_of_two, with_dense_rows
from mmbatch.models.kernels.gpu.plan import FAR, Section, Tiling, make_plan, most_parts
from mmbatch.models.kernels.paged import AttentionForm, KVCache, PagedIndex, PagedStep

MOST_SIZE = 256  # of a head
PLAN_ROOM = 1 << 18  # in integers: for the blocks of 256 rows of 16,000 tokens each
PLAN_ROOM_PER_TOKEN = 32
ENOUGH_PROGRAMS = 256  # twice the multiprocessors of a large GPU
WRITE_PIECE = 1024
MERGED_AT_ONCE = 1024  # numbers, by one program


class Shape(NamedTuple):
    """One of the two shapes in which the attention kernel runs."""

    section: Section
    lanes: int
    keys: int  # in each turn of its loop
    warps: int
    stages: int
    tiling: Tiling


def takes_head_size(head_size: int) -> bool:
    return head_size <= MOST_SIZE


@functools.cache
def shapes(dtype: torch.dtype, kv_heads: int, group: int, size: int) -> tuple[Shape, Shape]:
    """A narrow one for decoding rows, and a wide one for prefill and for shared prefixes.

    Both fit in 99 KB of shared memory, the least that a GPU since Ampere has.
    """
    lanes, keys, stages = 128, 64, 3
    if dtype == torch.float32:  # its exact products are not made on tensor cores
        lanes, keys, stages = 32, 16, 1
    elif size > 128:
        lanes, keys = 64, 32
    narrow_lanes = max(16, power_of_two(group))
    lanes = max(lanes, narrow_lanes)
    enough_tiles = math.ceil(ENOUGH_PROGRAMS / kv_heads)
    narrow = Tiling(narrow_lanes // group, 2 * enough_tiles)
    wide = Tiling(lanes // group, enough_tiles)
    return (
        Shape(Section.NARROW_TILES, narrow_lanes, keys, 4, stages, narrow),
        Shape(Section.WIDE_TILES, lanes, keys, 8, stages, wide),
    )


class TritonAttention(PagedStep):
    """Every grid and shape follows from the number of tokens. All else is in the plan."""

    suits_graphs = True
    group: ClassVar[int]

    @classmethod
    @functools.cache
    def for_group(cls, group: int) -> type[PagedStep]:
        return type(cls.__name__, (cls,), {"group": group})

    def __init__(self, cache: KVCache, index: PagedIndex) -> None:
        super().__init__(cache, index)
        kv_heads, size = cache.layers.shape[3:]
        self._shapes = shapes(cache.layers.dtype, kv_heads, self.group, size)
        narrow, wide = (shape.tiling for shape in self._shapes)
        tokens = len(index.written) + index.idle_tokens
        self._most_parts = most_parts(tokens, narrow, wide)
        plan = make_plan(index, narrow, wide)
        room = PLAN_ROOM_PER_TOKEN + math.ceil(PLAN_ROOM / tokens)
        while tokens * room < len(plan):
            room *= 2
        self._plan = cache.layers.new_empty((tokens, room), dtype=torch.int32)
        self._plan.view(-1).narrow(0, 0, len(plan)).copy_(self.on_device(plan))

    def graph_inputs(self) -> list[Tensor]:
        return [self._plan]

    def write(self, stored: Tensor, keys_and_values: Tensor) -> None:
        from mmbatch.models.kernels.gpu import attention_kernels

        fresh = with_dense_rows(keys_and_values)
        tokens, _, kv_heads, size = fresh.shape
        width = 2 * kv_heads * size
        piece = min(power_of_two(width), WRITE_PIECE)
        grid = (min(tokens, 8 * ENOUGH_PROGRAMS), math.ceil(width / piece))
        launch(
            attention_kernels.write,
            grid,
            self._plan,
            fresh,
            stored,
            *fresh.stride()[:3],
            kv_heads,
            size,
            piece,
        )

    def attend(self, stored: Tensor, queries: Tensor, form: AttentionForm) -> Tensor:
        from mmbatch.models.kernels.gpu import attention_kernels

        queries = with_dense_rows(queries)
        tokens, heads, size = queries.shape
        kv_heads = stored.shape[2]
        assert (tokens, heads) == (len(self._plan), kv_heads * self.group)
        padded_size = max(16, power_of_two(size))
        out = queries.new_empty(queries.shape)
        parts = queries.new_empty((self._most_parts, heads, size), dtype=torch.float32)
        log_sums = parts.new_empty(parts.shape[:2])
        for shape in self._shapes:
            launch(
                attention_kernels.attend,
                (_programs(shape.tiling, tokens) * kv_heads,),
                self._plan,
                queries,
                stored,
                out,
                parts,
                log_sums,
                *queries.stride()[:2],
                scale=float(form.scale or size**-0.5),
                soft_cap=float(form.soft_cap or 0),
                window=min(form.window or FAR, FAR),
                sees_spans=int(form.sees_spans),
                SECTION=shape.section.value,
                IS_CAPPED=bool(form.soft_cap),
                BLOCK_TOKENS=self.cache.block_tokens,
                KV_HEADS=kv_heads,
                GROUP=self.group,
                SIZE=size,
                PADDED_SIZE=padded_size,
                LANES=shape.lanes,
                KEYS=shape.keys,
                num_warps=shape.warps,
                num_stages=shape.stages,
            )
        heads_at_once = min(power_of_two(heads), MERGED_AT_ONCE // padded_size)
        grid = (min(tokens, 2 * ENOUGH_PROGRAMS), math.ceil(heads / heads_at_once))
        launch(
            attention_kernels.merge,
            grid,
            self._plan,
            parts,
            log_sums,
            out,
            heads,
            size,
            padded_size,
            heads_at_once,
        )
        return out


def _programs(tiling: Tiling, tokens: int) -> int:
    """For one KV head: about as many as most steps have tiles, since an idle one costs little."""
    full_tiles = min(math.ceil(tokens / tiling.tokens), 4 * ENOUGH_PROGRAMS)
    return min(full_tiles + 2 * tiling.enough_tiles, 16 * tokens)
