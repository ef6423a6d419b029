"""Causal attention for a packed batch, over a paged KV cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.hardware import Placement
from mmbatch.models.layout import Ints

GROUP_TOKENS = {"cpu": 4096, "cuda": 1 << 17}  # on a CPU, a group's KV should stay in its cache
QUERIES_AT_ONCE = 512  # a long chunk attends in pieces, which skip most of what the mask hides


@dataclass(frozen=True)
class PagedChunk:
    """Tokens `start` to `stop` of a sequence whose KV lives in `blocks`."""

    blocks: Sequence[int]
    start: int
    stop: int
    horizons: Ints | None = None  # in a tree: for each token, the first that no longer sees it

    def pieces(self, length: int) -> Iterator["PagedChunk"]:
        for start in range(self.start, self.stop, length):
            yield PagedChunk(self.blocks, start, min(start + length, self.stop), self.horizons)


class KVCache:
    """Keys and values by slot; block `b` owns the `block_tokens` slots from `b * block_tokens`."""

    def __init__(
        self,
        blocks: int,
        block_tokens: int,
        token_shape: tuple[int, int, int],
        placement: Placement,
    ) -> None:
        layers, heads, head_size = token_shape
        self.block_tokens = block_tokens
        # Left empty, a page costs no memory until it is used. No unwritten slot is ever read.
        self.layers = torch.empty(
            (layers, blocks * block_tokens, 2, heads, head_size),
            device=placement.device,
            dtype=placement.dtype,
        )

    def slots(self, chunk: PagedChunk) -> Ints:
        """The slots of the chunk's tokens and of all before them."""
        firsts = np.asarray(chunk.blocks, dtype=np.int64)[:, None] * self.block_tokens
        return (firsts + np.arange(self.block_tokens)).ravel()[: chunk.stop]


@dataclass(frozen=True)
class _Group:
    """Chunks of one length that attend in one call, padded to the longest context."""

    rows: Tensor  # [chunks * queries], in the packed batch
    slots: Tensor  # [chunks * context]
    mask: Tensor  # [chunks, 1, queries, context], added to the scores


class PagedAttention:
    """One step's attention. Indices are worked out once, and serve every layer.

    Each layer writes all new KV, then makes the `copies` (target slot: source slot), then reads.
    So a chunk can use a prefix that another chunk computes in the same step.
    """

    def __init__(
        self, cache: KVCache, chunks: Sequence[PagedChunk], copies: dict[int, int]
    ) -> None:
        self._cache = cache
        chunks = [piece for chunk in chunks for piece in chunk.pieces(QUERIES_AT_ONCE)]
        contexts = [cache.slots(chunk) for chunk in chunks]
        written = [slots[chunk.start :] for chunk, slots in zip(chunks, contexts, strict=True)]
        self._written = self._on_device(np.concatenate(written))
        self._copies = self._on_device(np.array(list(copies.items()))).T if copies else None
        first_rows = np.cumsum([0, *map(len, written)])
        self._groups = []
        for members in _similar_chunks(chunks, GROUP_TOKENS.get(cache.layers.device.type, 4096)):
            queries = np.arange(len(written[members[0]]))
            context = np.arange(chunks[members[0]].stop)
            starts = np.array([chunks[member].start for member in members])
            asking = self._on_device(starts[:, None] + queries)[..., None]
            unseen = self._on_device(context) > asking
            for place, member in enumerate(members):
                if (horizons := chunks[member].horizons) is not None:
                    ends = self._on_device(horizons.take(context, mode="clip"))
                    unseen[place] |= ends <= asking[place]
            mask = cache.layers.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)
            slots = np.concatenate([contexts[m].take(context, mode="clip") for m in members])
            rows = (first_rows[members][:, None] + queries).ravel()
            self._groups.append(
                _Group(self._on_device(rows), self._on_device(slots), mask[:, None])
            )

    def __call__(self, layer: int, queries: Tensor, keys_and_values: Tensor) -> Tensor:
        """Takes queries as [tokens, heads, size], and KV as [tokens, 2, KV heads, size]."""
        stored = self._cache.layers[layer]
        stored.index_copy_(0, self._written, keys_and_values)
        if self._copies is not None:
            stored.index_copy_(0, self._copies[0], stored.index_select(0, self._copies[1]))
        result = queries.new_empty(queries.shape)
        for group in self._groups:
            count, _, length, context = group.mask.shape
            gathered = stored.index_select(0, group.slots).unflatten(0, (count, context))
            keys, values = gathered.permute(2, 0, 3, 1, 4)
            asking = queries.index_select(0, group.rows)
            if length == 1:
                # Heads that share a KV head become its queries, so that it is read once.
                asking = asking.view(count, keys.shape[1], -1, keys.shape[3])
                attended = F.scaled_dot_product_attention(asking, keys, values, group.mask)
            else:
                asking = asking.unflatten(0, (count, length)).transpose(1, 2)
                attended = F.scaled_dot_product_attention(
                    asking, keys, values, group.mask, enable_gqa=True
                ).transpose(1, 2)
            result.index_copy_(0, group.rows, attended.reshape(-1, *queries.shape[1:]))
        return result.flatten(1)

    def _on_device(self, indices: Ints) -> Tensor:
        return torch.from_numpy(indices).to(self._cache.layers.device)


def _similar_chunks(chunks: Sequence[PagedChunk], most_tokens: int) -> Iterator[list[int]]:
    """Groups of chunk numbers, longest context first, that waste little on padding."""
    shapes = [(chunk.stop - chunk.start, chunk.stop) for chunk in chunks]
    group: list[int] = []
    for index in sorted(range(len(chunks)), key=shapes.__getitem__, reverse=True):
        if group:
            (length, context), (own_length, own_context) = shapes[group[0]], shapes[index]
            too_large = context * (len(group) + 1) > most_tokens
            if too_large or own_length != length or own_context * 1.25 + 32 < context:
                yield group
                group = []
        group.append(index)
    yield group
