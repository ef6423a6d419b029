"""Chooses the attention over the paged cache: the hardware's own, if it passes its check."""

import functools

import torch
from torch import Tensor

from mmbatch.models.hardware import Placement
from mmbatch.models.kernels.flash import FlashAttention
from mmbatch.models.kernels.gathered import GatheredAttention
from mmbatch.models.kernels.native import attention as native
from mmbatch.models.kernels.native.build import wants_portable
from mmbatch.models.kernels.paged import KVCache, PagedChunk, PagedIndex, PagedStep
from mmbatch.models.kernels.self_check import agrees


def has_flash(placement: Placement) -> bool:
    is_half = placement.dtype in (torch.bfloat16, torch.float16)
    return placement.device.type == "cuda" and is_half and not wants_portable()


@functools.cache
def choose_attention(
    placement: Placement, block_tokens: int, heads: int, kv_heads: int, size: int
) -> type[PagedStep]:
    fast: type[PagedStep]
    if has_flash(placement):
        fast = FlashAttention
    elif placement.device.type == "cpu" and native.serves(placement.dtype, size):
        fast = native.CompiledAttention
    else:
        return GatheredAttention
    trial = functools.partial(_trial, placement, block_tokens, heads, kv_heads, size)
    passed = agrees(fast.__name__, lambda: trial(fast), lambda: trial(GatheredAttention))
    return fast if passed else GatheredAttention


def _trial(
    placement: Placement, tokens: int, heads: int, kv_heads: int, size: int, kind: type[PagedStep]
) -> Tensor:
    """A step of prefill and decode, then one of decode alone, on shared and scattered blocks."""
    generator, shared = torch.Generator().manual_seed(0), -(-40 // tokens)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(placement.device, placement.dtype)

    own = -(-20 // tokens)
    cache = KVCache(shared + 3 * own, tokens, (1, kv_heads, size), placement)
    cache.layers.copy_(noise(*cache.layers.shape))
    tables = [[*range(3 * own, 3 * own + shared), *range(n, 3 * own, 3)] for n in (2, 0, 1)]
    start, results = shared * tokens, []
    for spans in ([(0, 18), (3, 4), (7, 9)], [(18, 19), (4, 5), (9, 10)]):
        chunks = [
            PagedChunk(t, start + a, start + b) for t, (a, b) in zip(tables, spans, strict=True)
        ]
        index = PagedIndex(chunks, {}, tokens)
        queries, kv = noise(len(index.written), heads + 2 * kv_heads, size).tensor_split([heads], 1)
        results.append(kind(cache, index)(0, queries, kv.unflatten(1, (2, -1))))
    return torch.cat(results)
