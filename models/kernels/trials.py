"""For each operation, the small case on which a kernel must agree with the portable one."""

import math

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.hardware import Placement
from mmbatch.models.kernels.attention import EncoderAttention
from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.paged import (
    CAUSAL,
    AttentionForm,
    KVCache,
    PagedChunk,
    PagedIndex,
    PagedStep,
)
from mmbatch.models.kernels.rowwise import Rotation, Rowwise


class _Noise:
    """The same numbers for every kernel."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        noise = torch.randn(shape, generator=self._generator)
        return noise.to(self._placement.device, self._placement.dtype)


def linear(kernel: type[Linear], placement: Placement) -> Tensor:
    """On numbers that int8 holds exactly, and that would overflow a narrow sum."""
    noise = _Noise(placement)
    weight = noise(48, 64).sign() / 4
    x = noise(45, 64).sign() / 4
    layer = kernel(weight, noise(48).sign() / 4)
    return torch.cat([layer(x), layer.gelu(x), layer.add_to(noise(45, 48) / 4, x)])


def encoder_attention(
    kernel: type[EncoderAttention], placement: Placement, head_size: int
) -> Tensor:
    qkv = _Noise(placement)(2, 150, 3, 2, head_size).permute(2, 0, 3, 1, 4)
    return kernel()(*qkv)


def rowwise(kernel: type[Rowwise], placement: Placement) -> Tensor:
    noise = _Noise(placement)
    steps = kernel()
    x = steps.normalise(noise(10, 72), noise(72), 0.5)
    steps.rotate_(x[:, None], Rotation(noise(10, 24), noise(10, 24)))
    return steps.gate(x)


def paged_attention(
    kernel: type[PagedStep],
    placement: Placement,
    block_tokens: int,
    heads: int,
    kv_heads: int,
    head_size: int,
) -> Tensor:
    """A step of prefill and decode, then one of decode alone, on shared and scattered blocks."""
    noise = _Noise(placement)
    private_blocks = 3 * math.ceil(20 / block_tokens)  # dealt out in turn to three sequences
    prefix_blocks = math.ceil(40 / block_tokens)
    blocks = private_blocks + prefix_blocks
    cache = KVCache(blocks, block_tokens, (1, kv_heads, head_size), placement)
    cache.layers.copy_(noise(*cache.layers.shape))
    prefix = range(private_blocks, blocks)
    tables = [[*prefix, *range(first, private_blocks, 3)] for first in (2, 0, 1)]
    prefix_tokens = prefix_blocks * block_tokens
    results = []
    for stretches in ([(0, 18), (3, 4), (7, 9)], [(18, 19), (4, 5), (9, 10)]):
        chunks = []
        for table, (start, stop) in zip(tables, np.add(stretches, prefix_tokens), strict=True):
            spans = (range(start + 2, stop - 5),) if stop - start > 10 else ()
            chunks.append(PagedChunk(table, int(start), int(stop), spans=spans))
        index = PagedIndex(chunks, {}, block_tokens)
        projected = noise(len(index.written), heads + 2 * kv_heads, head_size)
        queries, kv = projected.tensor_split([heads], 1)
        step = kernel(cache, index)
        for form in (CAUSAL._replace(sees_spans=False), AttentionForm(0.1, 11, 2.0)):
            results.append(step(0, queries, kv.unflatten(1, (2, -1)), form))
    return torch.cat(results)
