"""Holds the Triton kernels against the portable ones, in the interpreter or on a GPU."""

import copy
import dataclasses
import importlib.util
import random

import numpy as np
import pytest
import torch

from mmbatch.models.kernels.gathered import GatheredAttention
from mmbatch.models.kernels.gpu.attention import TritonAttention
from mmbatch.models.kernels.gpu.rowwise import TritonRowwise
from mmbatch.models.kernels.paged import PagedIndex
from mmbatch.models.kernels.rowwise import Rotation, Rowwise
from tests.support.paged import random_step

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
needs_interpreter = pytest.mark.skipif(
    torch.cuda.is_available() or not importlib.util.find_spec("triton"),
    reason="needs Triton; with a GPU, tests/gpu runs its kernels instead",
)
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_close(ours, exact):
    tolerance = TOLERANCES[ours.dtype]
    torch.testing.assert_close(ours.float().cpu(), exact, atol=tolerance, rtol=tolerance)


def moved(cache, *where):
    other = copy.copy(cache)
    other.layers = cache.layers.to(*where, copy=True)
    return other


def random_copies(rng, index):
    """Into slots that chunks read and don't write, from written and from old slots alike."""
    every = [index.slots(n, np.arange(chunk.stop)) for n, chunk in enumerate(index.chunks)]
    old = sorted(set(np.concatenate(every).tolist()) - set(index.written.tolist()))
    targets = rng.sample(old, min(len(old) // 2, 6))
    sources = [index.written.tolist(), sorted(set(old) - set(targets))]
    return {target: rng.choice(sources[number % 2]) for number, target in enumerate(targets)}


def check_attention(device, dtype, shape, block_tokens, seed, most_chunks):
    """A random step, with copies and idle tokens, against the portable kernel in float32."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    cache, index, (_, queries, kv, form) = random_step(rng, block_tokens, shape, dtype, most_chunks)
    blocks = list(range(int(index.block_table.max()) + 1))
    rng.shuffle(blocks)
    by_block = cache.layers.unflatten(1, (-1, block_tokens))
    by_block[:, blocks] = by_block.clone()
    chunks = [dataclasses.replace(c, blocks=[blocks[b] for b in c.blocks]) for c in index.chunks]
    copies = random_copies(rng, PagedIndex(chunks, {}, block_tokens))

    exact_cache = moved(cache, torch.float32)
    portable = GatheredAttention(exact_cache, PagedIndex(chunks, copies, block_tokens))
    exact = portable(0, queries.float(), kv.float(), form)

    idle = rng.choice([0, 3])
    projected = torch.cat([queries, kv.flatten(1, 2)], 1)
    projected = torch.cat([projected, projected.new_full((idle, *projected.shape[1:]), torch.nan)])
    queries, kv = projected.to(device).tensor_split([shape[0]], 1)
    cache = moved(cache, device)
    kernel = TritonAttention.for_group(shape[0] // shape[1])
    step = kernel(cache, PagedIndex(chunks, copies, block_tokens, idle))
    ours = step(0, queries, kv.unflatten(1, (2, -1)), form)
    assert_close(ours, torch.cat([exact, exact.new_zeros(idle, exact.shape[1])]))
    stored = cache.layers.float().cpu()
    torch.testing.assert_close(stored, exact_cache.layers, atol=0, rtol=0, equal_nan=True)


def check_rowwise(device, dtype, heads, size, rotary_width):
    torch.manual_seed(0)
    shapes = [(3, heads + 2, size), (heads * size,), (heads, size), (2, 3, rotary_width // 2)]
    given = [torch.randn(shape).to(dtype) for shape in shapes]

    def results(steps, projected, weight, head_weights, angles):
        rows = projected[:, :heads].flatten(1)
        rotated, normed = projected.clone(), projected.clone()
        steps.rotate_(rotated[:, :heads], Rotation(*angles))
        steps.normalise_and_rotate_(normed[:, :heads], head_weights, 0.25, Rotation(*angles))
        by_head = steps.normalise(projected[:, :heads], None, 1e-6)
        return steps.normalise(rows, weight, 0.25), by_head, steps.gate(rows), rotated, normed

    ours = results(TritonRowwise(), *(x.to(device) for x in given))
    for one, exact in zip(ours, results(Rowwise(), *(x.float() for x in given)), strict=True):
        assert_close(one, exact)
