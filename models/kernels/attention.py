"""An encoder's attention, in which every token of a tile sees all the others."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.hardware import Placement, cpu_has_bfloat16
from mmbatch.models.kernels.native import attention as native
from mmbatch.models.kernels.self_check import agrees

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Queries, keys and values of [tiles, heads, tokens, head size] to a result of that shape."""


class CacheSizedAttention:
    """Batched products, two heads at a time, so that the scores stay in the processor's cache.

    On CPUs with bfloat16 instructions this takes half the time of torch's fused attention.
    """

    HEADS = 2

    def __init__(self) -> None:
        self._scores = torch.empty(0)

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        shape, tokens = queries.shape, queries.shape[2]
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


def make_attention(placement: Placement, head_size: int) -> Attention:
    fused, is_cpu = F.scaled_dot_product_attention, placement.device.type == "cpu"
    if is_cpu and placement.dtype == torch.bfloat16 and cpu_has_bfloat16():
        return CacheSizedAttention()
    if is_cpu and native.serves(placement.dtype, head_size):
        noise = torch.randn(2, 150, 3, 2, head_size, generator=torch.Generator().manual_seed(0))
        qkv = noise.to(placement.dtype).permute(2, 0, 3, 1, 4)
        if agrees("Compiled attention", lambda: native.tile_attention(*qkv), lambda: fused(*qkv)):
            return native.tile_attention
    return fused
