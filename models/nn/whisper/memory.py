"""What Whisper's decoder attends to: its own earlier tokens, and each window's encoding."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 8  # of a product's sides, for a GPU's fastest kernels


class Memory(Protocol):
    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        """Keeps the new KV. From [3, windows, heads, tokens, size], to the shape of one third."""

    def hear(self, queries: Tensor) -> Tensor:
        """Attention to the encodings. Both are [windows, queries, features]."""


class GrowingMemory:
    """It holds no more than the windows that are left, and their tokens so far."""

    def __init__(self, windows: Tensor) -> None:
        self.windows = windows
        self.kv: list[Tensor] = []  # for each layer, [2, windows, heads, tokens, size]

    @property
    def tokens(self) -> int:
        return self.kv[0].shape[3] if self.kv else 0

    def keep(self, rows: Tensor) -> None:
        self.windows = self.windows[rows]
        self.kv = [kv[:, rows] for kv in self.kv]

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        queries, kv = qkv.split([1, 2])
        if layer < len(self.kv):
            kv = self.kv[layer] = torch.cat([self.kv[layer], kv], 3)
        else:
            self.kv.append(kv)
        count = qkv.shape[3]
        seen = qkv.new_ones((count, kv.shape[3]), dtype=torch.bool).tril(kv.shape[3] - count)
        keys, values = kv
        return F.scaled_dot_product_attention(queries.squeeze(0), keys, values, seen)

    def hear(self, queries: Tensor) -> Tensor:
        windows = self.windows.unsqueeze(1)
        heard = F.scaled_dot_product_attention(queries.unsqueeze(1), windows, windows, scale=1)
        return heard.squeeze(1)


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
        self._windows = slots.windows.narrow(0, 0, rows)
        self._padding = slots.padding
        self._position = position
        is_later = torch.arange(most_tokens, device=position.device) > position
        self._mask = self._kv.new_zeros(1, most_tokens).masked_fill_(is_later, -torch.inf)

    def attend(self, layer: int, qkv: Tensor) -> Tensor:
        queries, new = qkv.split([1, 2])
        keys, values = self._kv.select(0, layer).index_copy_(3, self._position, new)
        return F.scaled_dot_product_attention(queries.squeeze(0), keys, values, self._mask)

    def hear(self, queries: Tensor) -> Tensor:
        """Two products, since a GPU's fused attention is slow on heads as wide as the model."""
        scores = torch.baddbmm(self._padding, queries, self._windows.mT)
        return torch.bmm(scores.softmax(-1), self._windows)
