"""For each operation, the small case on which a kernel must agree with the portable one."""

import math

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.hardware import Placement
from mmbatch.models.kernels.attention import EncoderAttention
from mmbatch.models.kernels.int8 import hadamard, signs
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


class Noise:
    """The same numbers for every kernel."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        noise = torch.randn(shape, generator=self._generator)
        return noise.to(self._placement.device, self._placement.dtype)


def linear(kernel: type[Linear], placement: Placement) -> Tensor:
    """On numbers that int8 holds exactly once they are transformed, and that would overflow a
    narrow sum.
    """
    noise = Noise(placement)
    transform = (hadamard() * signs(1)).to(placement.device, placement.dtype)
    weight = noise(48, 64).sign() @ transform / 32
    x = noise(45, 64).sign() @ transform / 32
    layer = kernel(weight, noise(48).sign() / 4)
    return torch.cat([layer(x), layer.gelu(x), layer.add_to(noise(45, 48) / 4, x)])


def encoder_attention(
    kernel: type[EncoderAttention], placement: Placement, head_size: int
) -> Tensor:
    qkv = Noise(placement)(2, 150, 3, 2, head_size).permute(2, 0, 3, 1, 4)
    return kernel()(*qkv)


def rowwise(kernel: type[Rowwise], placement: Placement) -> Tensor:
    noise = Noise(placement)
    steps = kernel()
    x = steps.normalise(noise(10, 72), noise(72), 0.5)
    steps.rotate_(x[:, None], Rotation(noise(10, 24), noise(10, 24)))
    heads = noise(10, 4, 36)
    steps.normalise_and_rotate_(heads[:, :3], noise(3, 36), 0.5, Rotation(*noise(2, 10, 12)))
    return torch.cat([steps.gate(x), heads.flatten(1)], 1)


def paged_attention(
    kernel: type[PagedStep],
    placement: Placement,
    block_tokens: int,
    heads: int,
    kv_heads: int,
    head_size: int,
) -> Tensor:
    """One step with all that a kernel may treat apart, under two forms of attention."""
    noise = Noise(placement)
    index = _mixed_step(block_tokens)
    blocks = int(index.block_table.max()) + 1
    cache = KVCache(blocks, block_tokens, (1, kv_heads, head_size), placement)
    cache.layers.copy_(noise(*cache.layers.shape))
    projected = noise(len(index.written), heads + 2 * kv_heads, head_size)
    queries, kv = projected.tensor_split([heads], 1)
    queries *= 3  # a few keys then decide each result, which over hundreds would be near zero
    step = kernel.for_group(heads // kv_heads)(cache, index)
    forms = (CAUSAL._replace(sees_spans=False), AttentionForm(0.03, 11, 2.0))
    return torch.cat([step(0, queries, kv.unflatten(1, (2, -1)), form) for form in forms])


def _mixed_step(block_tokens: int) -> PagedIndex:
    """Five chunks behind a prefix that is long enough to be shared and split, and one without."""
    prefix_blocks = math.ceil(520 / block_tokens)
    own_blocks = 6 * math.ceil(20 / block_tokens)  # dealt out in turn
    own = [list(range(first, own_blocks, 6)) for first in range(6)]
    prefix = list(range(own_blocks, own_blocks + prefix_blocks))
    skip = prefix_blocks * block_tokens
    horizons = skip + np.append(np.full(skip, 5), [3, 2, 3, 5, 5])
    chunks = [
        PagedChunk(prefix + own[2], skip, skip + 18, spans=(range(skip + 2, skip + 13),)),
        PagedChunk(prefix + own[0], skip + 3, skip + 4),
        PagedChunk(prefix + own[1], skip + 7, skip + 9),
        PagedChunk(prefix + own[4], skip + 1, skip + 2),
        PagedChunk(prefix + own[3], skip, skip + 5, horizons, skip + np.array([0, 1, 1, 0, 1])),
        PagedChunk(own[5], 1, 4),
    ]
    # The source of the first copy is written in this step, and that of the second is not.
    copies = {own[5][0]: own[2][0], own[4][0]: own[0][0]}
    slots = {target * block_tokens: source * block_tokens for target, source in copies.items()}
    return PagedIndex(chunks, slots, block_tokens)
