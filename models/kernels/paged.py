"""The paged KV cache, and the index arithmetic that all attention kernels over it share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmbatch.models.hardware import Placement, to_device
from mmbatch.models.inputs.layout import Ints


class AttentionForm(NamedTuple):
    """How one layer attends."""

    scale: float | None = None  # of the scores; None for one over the root of the head's size
    window: int | None = None  # a token sees no further back than this many, itself included
    soft_cap: float | None = None  # a score becomes cap * tanh(score / cap)
    sees_spans: bool = True  # False keeps the layer causal inside spans too


CAUSAL = AttentionForm()


@dataclass(frozen=True)
class PagedChunk:
    """Tokens `start` to `stop` of a sequence whose KV lives in `blocks`."""

    blocks: list[int]
    start: int
    stop: int
    horizons: Ints | None = None  # in a tree: for each token, the first that no longer sees it
    depths: Ints | None = None  # in a tree: for each token from `start`, its number of ancestors
    spans: tuple[range, ...] = ()  # wholly within the chunk; their tokens all see each other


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


class PagedIndex:
    """Where a step's tokens lie, in the packed batch and in the cache. Every kernel reads this."""

    def __init__(
        self, chunks: Sequence[PagedChunk], copies: dict[int, int], block_tokens: int
    ) -> None:
        """`copies` maps target slots to source slots."""
        self.chunks = list(chunks)
        self.block_tokens = block_tokens
        starts, self.stops = np.array([(chunk.start, chunk.stop) for chunk in chunks]).T
        self.lengths = self.stops - starts
        self.first_rows: Ints = np.append(0, self.lengths.cumsum())
        most_blocks = max(len(chunk.blocks) for chunk in chunks)
        self.block_table = np.zeros((len(chunks), most_blocks), np.int32)
        for row, chunk in zip(self.block_table, chunks, strict=True):
            row[: len(chunk.blocks)] = chunk.blocks
        owners = np.arange(len(chunks)).repeat(self.lengths)
        self.positions: Ints = np.arange(len(owners)) + (starts - self.first_rows[:-1])[owners]
        self.written = self.slots(owners, self.positions)
        self.copies = np.array(list(copies.items()), np.int64).reshape(-1, 2).T

    def key_range(self, form: AttentionForm) -> tuple[Ints, Ints]:
        """For each token of the step, the first and the last position that it may see."""
        depths = self.positions.copy()
        last = self.positions.copy()
        for chunk, first_row in zip(self.chunks, self.first_rows.tolist(), strict=False):
            shift = first_row - chunk.start
            if chunk.depths is not None:
                depths[first_row : chunk.stop + shift] = chunk.depths
            for span in chunk.spans if form.sees_spans else ():
                last[span.start + shift : span.stop + shift] = span.stop - 1
        if form.window is None:
            return np.zeros_like(last), last
        return np.maximum(depths - form.window + 1, 0), last

    def slots(self, chunks: Ints, positions: Ints) -> Ints:
        blocks, offsets = np.divmod(positions, self.block_tokens)
        block_ids = self.block_table[chunks, blocks].astype(np.int64)
        slots: Ints = block_ids * self.block_tokens + offsets
        return slots


class PagedStep(ABC):
    """One step's attention. Indices are worked out once, and serve every layer.

    Each layer writes all new KV, then makes the copies, then reads. So a chunk can use a prefix
    that another chunk computes in the same step.
    """

    suits_graphs: ClassVar[bool] = False  # whether it reads a step only from `graph_inputs`

    def __init__(self, cache: KVCache, index: PagedIndex) -> None:
        self.cache = cache
        self.index = index
        self.written = self.on_device(index.written)
        self._copies = self.on_device(index.copies.copy()) if index.copies.size else None

    def __call__(
        self, layer: int, queries: Tensor, keys_and_values: Tensor, form: AttentionForm = CAUSAL
    ) -> Tensor:
        """Takes queries as [tokens, heads, size], and KV as [tokens, 2, KV heads, size]."""
        stored = self.cache.layers[layer]
        stored.index_copy_(0, self.written, keys_and_values)
        if self._copies is not None:
            stored.index_copy_(0, self._copies[0], stored.index_select(0, self._copies[1]))
        return self.attend(stored, queries, form).flatten(1)

    @abstractmethod
    def attend(self, stored: Tensor, queries: Tensor, form: AttentionForm) -> Tensor:
        """`stored` is one layer of the cache. The result has the queries' shape."""

    def graph_inputs(self) -> list[Tensor]:
        """Steps whose tensors here have equal shapes launch the same kernels."""
        return [self.written]

    def on_device(self, indices: NDArray[Any]) -> Tensor:
        return to_device(indices, self.cache.layers.device)
