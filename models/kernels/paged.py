"""The paged KV cache, and the index arithmetic that all attention kernels over it share."""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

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
        self,
        chunks: Sequence[PagedChunk],
        copies: dict[int, int],
        block_tokens: int,
        idle_tokens: int = 0,
    ) -> None:
        """`copies` maps target slots to source slots.

        `idle_tokens` pad the batch after its last chunk, for a step that suits graphs. They write
        no KV, and their attention is zero.
        """
        self.chunks = list(chunks)
        counts = np.array([len(chunk.blocks) for chunk in chunks])
        blocks = array("i")
        masked = {}
        for number, chunk in enumerate(chunks):
            blocks.fromlist(chunk.blocks)
            if chunk.spans or chunk.horizons is not None or chunk.depths is not None:
                masked[number] = chunk
        table = np.zeros((len(chunks), counts.max()), np.int32)
        table[np.arange(table.shape[1]) < counts[:, None]] = blocks
        starts = np.array([chunk.start for chunk in chunks])
        stops = np.array([chunk.stop for chunk in chunks])
        self._lay_out(table, starts, stops, masked, copies, block_tokens, idle_tokens)

    @classmethod
    def from_arrays(
        cls,
        block_table: NDArray[np.int32],
        starts: Ints,
        stops: Ints,
        masked: dict[int, PagedChunk],
        copies: dict[int, int],
        block_tokens: int,
        idle_tokens: int = 0,
    ) -> Self:
        """With no Python for each chunk. A row of the table may hold anything past its `stop`.

        `masked` has, by their numbers, only the chunks that have spans or are of a tree.
        """
        index = cls.__new__(cls)
        table = np.ascontiguousarray(block_table, np.int32)
        index._lay_out(table, starts, stops, masked, copies, block_tokens, idle_tokens)
        return index

    def _lay_out(
        self,
        block_table: NDArray[np.int32],
        starts: Ints,
        stops: Ints,
        masked: dict[int, PagedChunk],
        copies: dict[int, int],
        block_tokens: int,
        idle_tokens: int,
    ) -> None:
        self.block_table = block_table
        self.starts = starts
        self.stops = stops
        self.masked = masked
        self.block_tokens = block_tokens
        self.idle_tokens = idle_tokens
        self.lengths = stops - starts
        self.first_rows: Ints = np.append(0, self.lengths.cumsum())
        owners = np.arange(len(starts)).repeat(self.lengths)
        self.positions: Ints = np.arange(len(owners)) + (starts - self.first_rows[:-1])[owners]
        self.written = self.slots(owners, self.positions)
        self.copies = np.array([list(copies), list(copies.values())], np.int64)

    @cached_property
    def chunks(self) -> list[PagedChunk]:
        chunks = []
        bounds = zip(self.starts.tolist(), self.stops.tolist(), strict=True)
        for number, (start, stop) in enumerate(bounds):
            blocks = self.block_table[number, : math.ceil(stop / self.block_tokens)].tolist()
            chunks.append(self.masked.get(number) or PagedChunk(blocks, start, stop))
        return chunks

    def depths_and_span_ends(self) -> tuple[Ints, Ints]:
        """For each token of the step. Outside trees and spans, both are its position."""
        depths = self.positions.copy()
        last = self.positions.copy()
        for number, chunk in self.masked.items():
            shift = self.first_rows[number] - chunk.start
            if chunk.depths is not None:
                depths[chunk.start + shift : chunk.stop + shift] = chunk.depths
            for span in chunk.spans:
                last[span.start + shift : span.stop + shift] = span.stop - 1
        return depths, last

    def key_range(self, form: AttentionForm) -> tuple[Ints, Ints]:
        """For each token of the step, the first and the last position that it may see."""
        depths, span_ends = self.depths_and_span_ends()
        last = span_ends if form.sees_spans else self.positions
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

    @classmethod
    def for_group(cls, group: int) -> type["PagedStep"]:
        """The class whose steps serve a model with `group` query heads to each KV head."""
        return cls

    def __init__(self, cache: KVCache, index: PagedIndex) -> None:
        self.cache = cache
        self.index = index

    def __call__(
        self, layer: int, queries: Tensor, keys_and_values: Tensor, form: AttentionForm = CAUSAL
    ) -> Tensor:
        """Takes queries as [tokens, heads, size], and KV as [tokens, 2, KV heads, size]."""
        stored = self.cache.layers[layer]
        self.write(stored, keys_and_values)
        return self.attend(stored, queries, form).flatten(1)

    def write(self, stored: Tensor, keys_and_values: Tensor) -> None:
        """Store the new KV in one layer of the cache, and make the copies."""
        stored.index_copy_(0, self._written, keys_and_values)
        if self.index.copies.size:
            stored.index_copy_(0, self._copies[0], stored.index_select(0, self._copies[1]))

    @cached_property
    def _written(self) -> Tensor:
        return self.on_device(self.index.written)

    @cached_property
    def _copies(self) -> Tensor:
        return self.on_device(self.index.copies)

    @abstractmethod
    def attend(self, stored: Tensor, queries: Tensor, form: AttentionForm) -> Tensor:
        """`stored` is one layer of the cache. The result has the queries' shape."""

    def graph_inputs(self) -> list[Tensor]:
        """Steps whose tensors here have equal shapes launch the same kernels."""
        return []

    def on_device(self, indices: NDArray[Any]) -> Tensor:
        return to_device(indices, self.cache.layers.device)
