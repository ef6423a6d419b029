"""Random steps over a paged cache, and their attention worked out token by token."""

import numpy as np
import torch

from mmbatch.models.hardware import Placement
from mmbatch.models.kernels.paged import AttentionForm, KVCache, PagedChunk, PagedIndex


def random_chunks(rng, block_tokens, most=30):
    """Sequences that share prefixes of whole blocks, as the scheduler leaves them."""
    chunks, count = [], 0
    for _ in range(rng.randint(1, most)):
        other = rng.choice(chunks) if chunks else PagedChunk([], 0, 0)
        shared = other.blocks[: rng.choice([0, 1, 2, 2]) * (other.start // block_tokens) // 2]
        start = len(shared) * block_tokens + rng.choice([0, 1, 50, 130])
        stop = start + rng.choice([1, 1, 1, 1, 3, 20, 150])
        fresh = -(-stop // block_tokens) - len(shared)
        extras = {}
        if rng.random() < 0.1:
            extras["horizons"] = np.array([rng.randint(n + 1, stop) for n in range(stop)])
            extras["depths"] = np.array([rng.randint(n // 2, n) for n in range(start, stop)])
        elif stop - start > 3 and rng.random() < 0.7:
            a, b, c, d = sorted(rng.sample(range(start, stop + 1), 4))
            extras["spans"] = (range(a, b), range(c, d))
        chunks.append(PagedChunk(shared + list(range(count, count + fresh)), start, stop, **extras))
        count += fresh
    return chunks, count


def random_form(rng):
    return AttentionForm(
        scale=rng.choice([None, 0.05, 0.2]),
        window=rng.choice([None, None, 1, 7, 100]),
        soft_cap=rng.choice([None, None, 1.5, 50.0]),
        sees_spans=rng.random() < 0.8,
    )


def random_step(rng, block_tokens, shape, dtype, most=30):
    """A cache, an index, and the arguments of one layer's attention."""
    heads, kv_heads, size = shape
    chunks, blocks = random_chunks(rng, block_tokens, most)
    index = PagedIndex(chunks, {}, block_tokens)
    placement = Placement(torch.device("cpu"), dtype)
    cache = KVCache(blocks, block_tokens, (1, kv_heads, size), placement)
    cache.layers.normal_()
    for number, chunk in enumerate(chunks):  # a slot past a sequence's end must not be read
        unwritten = np.arange(chunk.stop, len(chunk.blocks) * block_tokens)
        cache.layers[0, index.slots(number, unwritten)] = torch.nan
    projected = torch.randn(len(index.written), heads + 2 * kv_heads, size).to(dtype)
    keys_and_values = projected[:, heads:].unflatten(1, (2, -1))
    return cache, index, (0, projected[:, :heads], keys_and_values, random_form(rng))


def attention_by_definition(cache, index, queries, form):
    """Call it after a kernel has written the step's KV."""
    results = []
    group = queries.shape[1] // cache.layers.shape[3]
    for number, chunk in enumerate(index.chunks):
        keys = np.arange(chunk.stop)
        stored = cache.layers[0, index.slots(number, keys)].repeat_interleave(group, 2)
        for position in range(chunk.start, chunk.stop):
            seen = keys <= position
            for span in chunk.spans:
                if form.sees_spans and position in span:
                    seen[span] = True
            depth = position
            if chunk.horizons is not None:
                seen &= position < chunk.horizons
                depth = chunk.depths[position - chunk.start]
            if form.window:
                seen &= depth - keys < form.window
            scores = (stored[seen, 0] * queries[len(results)]).sum(-1)
            scores *= form.scale or queries.shape[2] ** -0.5
            if form.soft_cap:
                scores = form.soft_cap * torch.tanh(scores / form.soft_cap)
            results.append((scores.softmax(0)[..., None] * stored[seen, 1]).sum(0))
    return torch.stack(results).flatten(1)
