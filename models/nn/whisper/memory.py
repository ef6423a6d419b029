"""What Whisper's decoder attends to: its own earlier tokens, and each window's encoding."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 8  # of a product's sides, for a GPU's fastest kernels
SPARE_TOKENS = 32  # so that the KV is seldom copied as it grows


class Memory(Protocol):
    windows: Tensor  # the encodings, [windows, positions, features]
    padding: Tensor | None  # minus infinity at each position that only fills them up

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        """Keeps the new KV. From [3, windows, heads, tokens, size], to the shape of one third."""


class GrowingMemory:
    """Its KV grows with the tokens, and a step reads only the windows that are left."""

    def __init__(self, windows: Tensor) -> None:
        self.windows = windows
        self.padding: Tensor | None = None
        self._rooms: list[Tensor] = []  # for each layer, [2, windows, heads, tokens or more, size]
        self._filled: list[int] = []

    @property
    def tokens(self) -> int:
        return self._filled[0] if self._filled else 0

    @property
    def kv(self) -> list[Tensor]:
        return [room.narrow(3, 0, self.tokens) for room in self._rooms]

    def keep(self, rows: list[int]) -> None:
        """Only the rows whose place changes are copied. It overwrites the others' encodings."""
        targets = [place for place, row in enumerate(rows) if place != row]
        sources = [rows[place] for place in targets]
        self.windows[targets] = self.windows[sources]
        for kv in self.kv:
            kv[:, targets] = kv[:, sources]
        self.windows = self.windows.narrow(0, 0, len(rows))
        self._rooms = [room.narrow(1, 0, len(rows)) for room in self._rooms]

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        queries, new = qkv.split([1, 2])
        if layer == len(self._rooms):
            self._rooms.append(new.narrow(3, 0, 0))
            self._filled.append(0)
        done = self._filled[layer]
        count = qkv.shape[3]
        if done + count > self._rooms[layer].shape[3]:
            self._rooms[layer] = F.pad(self._rooms[layer], (0, 0, 0, count + SPARE_TOKENS))
        self._rooms[layer].narrow(3, done, count).copy_(new)
        self._filled[layer] += count
        keys, values = self._rooms[layer].narrow(3, 0, done + count)
        seen = None
        if count > 1:
            seen = qkv.new_ones((count, done + count), dtype=torch.bool).tril(done)
        return F.scaled_dot_product_attention(queries.squeeze(0), keys, values, seen)


class Slots:
    """Room for a batch of windows at fixed addresses, which a graph can read step after step."""

    def __init__(self, like: GrowingMemory, count: int, context_tokens: int) -> None:
        _, _, heads, _, size = like.kv[0].shape
        _, positions, width = like.windows.shape
        spare = -positions % ALIGNMENT
        self.count = count
        self.kv = like.windows.new_empty(len(like.kv), 2, count, heads, context_tokens, size)
        self.windows = like.windows.new_zeros(count, positions + spare, width)
        self.padding = F.pad(like.windows.new_zeros(positions), (0, spare), value=-torch.inf)

    def fill(self, begun: GrowingMemory) -> None:
        """Its windows take the first slots."""
        count, positions, _ = begun.windows.shape
        self.windows.narrow(0, 0, count).narrow(1, 0, positions).copy_(begun.windows)
        self.kv.zero_()  # a mask would not hide a NaN that an earlier window left
        self.kv.narrow(2, 0, count).narrow(4, 0, begun.tokens).copy_(torch.stack(begun.kv))

    def move(self, sources: Tensor, targets: Tensor, tokens: int) -> None:
        self.windows.index_copy_(0, targets, self.windows.index_select(0, sources))
        for kv in self.kv.narrow(4, 0, tokens):  # by layer, so that the copy is small
            kv.index_copy_(1, targets, kv.index_select(1, sources))


class FixedMemory:
    """The first slots, for one token each. No shape depends on `position`, a tensor of one."""

    def __init__(self, slots: Slots, rows: int, most_tokens: int, position: Tensor) -> None:
        self._kv = slots.kv.narrow(2, 0, rows).narrow(4, 0, most_tokens)
        self.windows = slots.windows.narrow(0, 0, rows)
        self.padding: Tensor | None = slots.padding
        self._position = position
        is_later = torch.arange(most_tokens, device=position.device) > position
        self._mask = self._kv.new_zeros(1, most_tokens).masked_fill_(is_later, -torch.inf)

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        queries, new = qkv.split([1, 2])
        keys, values = self._kv.select(0, layer).index_copy_(3, self._position, new)
        return F.scaled_dot_product_attention(queries.squeeze(0), keys, values, self._mask)
