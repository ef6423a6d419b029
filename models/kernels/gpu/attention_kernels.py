"""Paged attention in Triton. `plan.py` says what the sections and fields of a plan are.

Each kernel reads the length of its list from the plan, and its programs take the entries in turn.
So any grid gives the right result, and a CUDA graph can keep one grid for all plans.
"""

import math

import triton
import triton.language as tl

from mmbatch.models.kernels.gpu import plan as plans

WRITES = tl.constexpr(plans.Section.WRITES.value)
TOKENS = tl.constexpr(plans.Section.TOKENS.value)
MEMBERS = tl.constexpr(plans.Section.MEMBERS.value)
BLOCKS = tl.constexpr(plans.Section.BLOCKS.value)
HORIZONS = tl.constexpr(plans.Section.HORIZONS.value)
MERGES = tl.constexpr(plans.Section.MERGES.value)
PARTS = tl.constexpr(plans.Section.PARTS.value)
TILE_FIELDS = tl.constexpr(plans.TILE_FIELDS)
FAR = tl.constexpr(plans.FAR)
LOG2_E = tl.constexpr(math.log2(math.e))
LOWEST = tl.constexpr(-1e30)  # finite, so that a token that sees no key of a tile gets no NaN


@triton.jit
def write(
    plan,
    fresh,
    stored,
    token_stride,
    pair_stride,
    head_stride,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PIECE: tl.constexpr,
):
    """Store the step's keys and values, and make its copies. The grid's second axis is pieces."""
    places = tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    is_real = places < 2 * KV_HEADS * SIZE
    heads = (places // SIZE).to(tl.int64)
    fresh_places = heads // KV_HEADS * pair_stride + heads % KV_HEADS * head_stride + places % SIZE
    first = tl.load(plan + WRITES) + 2 * tl.program_id(0)
    for entry in range(first, tl.load(plan + WRITES + 1), 2 * tl.num_programs(0)):
        target = tl.load(plan + entry).to(tl.int64)
        source = tl.load(plan + entry + 1).to(tl.int64)
        if source >= 0:
            values = tl.load(fresh + source * token_stride + fresh_places, is_real)
        else:
            values = tl.load(stored + (-1 - source) * (2 * KV_HEADS * SIZE) + places, is_real)
        tl.store(stored + target * (2 * KV_HEADS * SIZE) + places, values, is_real)


@triton.jit(do_not_specialize=["window", "sees_spans"])
def attend(
    plan,
    queries,
    stored,
    out,
    parts,
    log_sums,
    token_stride,
    head_stride,
    scale,
    soft_cap,
    window,
    sees_spans,
    SECTION: tl.constexpr,
    IS_CAPPED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """A program takes one KV head of a tile. A lane is one query head of one of its tokens."""
    first_tile = tl.load(plan + SECTION) + tl.program_id(0) // KV_HEADS * TILE_FIELDS
    tile_step = tl.num_programs(0) // KV_HEADS * TILE_FIELDS
    for tile in range(first_tile, tl.load(plan + SECTION + 1), tile_step):
        members = plan + tl.load(plan + MEMBERS) + tl.load(plan + tile)
        token_count = tl.load(plan + tile + 1)
        start = tl.load(plan + tile + 2)
        stop = tl.load(plan + tile + 3)
        blocks = plan + tl.load(plan + BLOCKS) + tl.load(plan + tile + 4)
        first_branch = tl.load(plan + tile + 5)
        horizons = plan + tl.load(plan + HORIZONS) + tl.load(plan + tile + 6)
        first_part = tl.load(plan + tile + 7)

        kv_head = tl.program_id(0) % KV_HEADS
        ranks = tl.arange(0, LANES) // GROUP
        heads = (kv_head * GROUP + tl.arange(0, LANES) % GROUP).to(tl.int64)
        is_lane = ranks < token_count
        features = tl.arange(0, PADDED_SIZE)[None, :]
        is_feature = features < SIZE
        tokens = tl.load(members + ranks, is_lane, other=0).to(tl.int64)
        query_places = tokens * token_stride + heads * head_stride
        is_query = is_lane[:, None] & is_feature
        asking = tl.load(queries + query_places[:, None] + features, is_query, other=0.0)

        token_fields = plan + tl.load(plan + TOKENS) + 3 * tokens
        first_seen = tl.load(token_fields, is_lane, other=FAR) - window + 1
        last_seen = tl.load(token_fields + 1 + sees_spans, is_lane, other=-1)
        first_key = tl.maximum(start, tl.min(first_seen, 0))
        end_key = tl.minimum(stop, tl.max(last_seen, 0) + 1)

        highest = tl.full([LANES], LOWEST, tl.float32)
        total = tl.full([LANES], 0.0, tl.float32)
        summed = tl.full([LANES, PADDED_SIZE], 0.0, tl.float32)
        for key in range(first_key, end_key, KEYS):
            positions = key + tl.arange(0, KEYS)
            is_key = positions < end_key
            block_ids = tl.load(blocks + positions // BLOCK_TOKENS, is_key, other=0)
            slots = block_ids.to(tl.int64) * BLOCK_TOKENS + positions % BLOCK_TOKENS
            key_places = ((slots * (2 * KV_HEADS) + kv_head) * SIZE)[:, None] + features
            # Any other slot may hold a NaN, which a weight of zero would not remove.
            is_stored = is_key[:, None] & is_feature
            keys = tl.load(stored + key_places, is_stored, other=0.0)
            values = tl.load(stored + KV_HEADS * SIZE + key_places, is_stored, other=0.0)

            scores = tl.dot(asking, tl.trans(keys), input_precision="ieee")
            if IS_CAPPED:
                grown = tl.exp2(tl.abs(scores) * (-2 * LOG2_E * scale / soft_cap))
                capped = (1 - grown) / (1 + grown) * (soft_cap * LOG2_E)  # tanh, but for its sign
                scores = tl.where(scores < 0, -capped, capped)
            else:
                scores = scores * (scale * LOG2_E)

            is_branch = is_key & (positions >= first_branch)
            ends = tl.load(horizons + (positions - first_branch), is_branch, other=FAR)
            ends = tl.where(is_key, ends, 0)
            is_seen = positions[None, :] >= first_seen[:, None]
            is_seen = is_seen & (positions[None, :] <= last_seen[:, None])
            is_seen = is_seen & (last_seen[:, None] < ends[None, :])
            scores = tl.where(is_seen, scores, float("-inf"))

            new_highest = tl.maximum(highest, tl.max(scores, 1))
            weights = tl.exp2(scores - new_highest[:, None])
            fading = tl.exp2(highest - new_highest)
            total = total * fading + tl.sum(weights, 1)
            summed = summed * fading[:, None]
            summed = tl.dot(weights.to(values.dtype), values, summed, input_precision="ieee")
            highest = new_highest

        total = tl.where(total == 0, 1.0, total)
        attended = summed * (1 / total)[:, None]
        if first_part < 0:
            out_rows = tokens * (KV_HEADS * GROUP) + heads
            rounded = attended.to(out.dtype.element_ty)
            tl.store(out + out_rows[:, None] * SIZE + features, rounded, is_query)
        else:
            part_rows = (first_part + ranks) * (KV_HEADS * GROUP) + heads
            tl.store(parts + part_rows[:, None] * SIZE + features, attended, is_query)
            tl.store(log_sums + part_rows, highest + tl.log2(total), is_lane)


@triton.jit
def merge(
    plan,
    parts,
    log_sums,
    out,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
):
    """Weigh a token's parts by their sums of weights. The grid's second axis is heads."""
    first = tl.load(plan + MERGES) + 3 * tl.program_id(0)
    for entry in range(first, tl.load(plan + MERGES + 1), 3 * tl.num_programs(0)):
        heads = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
        features = tl.arange(0, PADDED_SIZE)[None, :]
        is_head = heads < HEADS
        is_real = is_head & (features < SIZE)
        part_list = plan + tl.load(plan + PARTS)
        highest = tl.full([HEADS_AT_ONCE, 1], LOWEST, tl.float32)
        total = tl.full([HEADS_AT_ONCE, 1], 0.0, tl.float32)
        summed = tl.full([HEADS_AT_ONCE, PADDED_SIZE], 0.0, tl.float32)
        for place in range(tl.load(plan + entry + 1), tl.load(plan + entry + 2)):
            rows = tl.load(part_list + place).to(tl.int64) * HEADS + heads
            log_sum = tl.load(log_sums + rows, is_head, other=0.0)
            part = tl.load(parts + rows * SIZE + features, is_real, other=0.0)
            new_highest = tl.maximum(highest, log_sum)
            weight = tl.exp2(log_sum - new_highest)
            fading = tl.exp2(highest - new_highest)
            total = total * fading + weight
            summed = summed * fading + part * weight
            highest = new_highest
        merged = summed / tl.where(total == 0, 1.0, total)
        out_rows = tl.load(plan + entry).to(tl.int64) * HEADS + heads
        tl.store(out + out_rows * SIZE + features, merged.to(out.dtype.element_ty), is_real)
