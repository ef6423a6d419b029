"""An encoder's attention, in which every token of a tile sees all the others."""

import threading

import torch
import torch.nn.functional as F
from torch import Tensor


class EncoderAttention:
    """The portable kernel: torch's fused attention."""

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """All three, and the result, are [tiles, heads, tokens, head size]."""
        return F.scaled_dot_product_attention(queries, keys, values)

    def in_tiles(self, qkv: Tensor, tiles: int) -> Tensor:
        """From [tiles * tokens, 3, heads, head size] to [tiles * tokens, features]."""
        attended = self(*qkv.unflatten(0, (tiles, -1)).permute(2, 0, 3, 1, 4))
        return attended.transpose(1, 2).reshape(len(qkv), -1)


class CacheSizedAttention(EncoderAttention, threading.local):
    """Batched products, two heads at a time, so that the scores stay in the processor's cache.

    Each thread has a buffer of its own.
    """

    HEADS = 2
    TOKENS = range(65, 2049)  # fewer aren't worth a product each, and more outgrow the cache

    def __init__(self) -> None:
        self._scores = torch.empty(0)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        shape = queries.shape
        tokens = shape[2]
        if tokens not in self.TOKENS:
            return super().__call__(queries, keys, values)
        if self._scores.shape[-1] != tokens or self._scores.dtype != queries.dtype:
            self._scores = queries.new_empty(self.HEADS, tokens, tokens)
        queries, keys, values = (x.flatten(0, 1).contiguous() for x in (queries, keys, values))
        queries = queries * shape[-1] ** -0.5
        result = torch.empty_like(queries)
        groups = (x.split(self.HEADS) for x in (queries, keys, values, result))
        for query, key, value, out in zip(*groups, strict=True):
            scores = self._scores[: len(query)]
            torch.bmm(query, key.mT, out=scores)
            torch.softmax(scores, -1, out=scores)
            torch.bmm(scores, value, out=out)
        return result.view(shape)
