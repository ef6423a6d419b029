"""Turns a scheduled step into tensors, and runs the decoder on them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.decoder import Batch, Decoder
from mmbatch.models.families.base import EMBEDDINGS
from mmbatch.models.kernels.paged import KVCache, PagedAttention, PagedChunk
from mmbatch.models.layout import Ints, embedding_places
from mmbatch.pipeline.engine.held import HeldEmbeddings
from mmbatch.pipeline.engine.scheduler import Chunk, Step


class Runner:
    def __init__(self, decoder: Decoder, blocks: int, block_tokens: int) -> None:
        self._decoder = decoder
        self._cache = KVCache(blocks, block_tokens, decoder.kv_shape, decoder.placement)

    def run(self, step: Step, embeddings: HeldEmbeddings) -> Tensor:
        """The logits of the chunks that need them, in order; then those of scored places."""
        chunks, placement = step.chunks, self._decoder.placement
        token_ids: list[int] = []
        scored_rows: list[int] = []
        logit_rows, media_rows, media = [], [np.empty(0, np.int64)], []
        for chunk in chunks:
            for places, rows in _media_in(chunk, embeddings):
                media_rows.append(places - chunk.start + len(token_ids))
                media.append(rows)
            token_ids += chunk.sequence.tokens(chunk.start, chunk.stop)
            if chunk.needs_logits:
                logit_rows.append(len(token_ids) - 1)
            scored_rows += range(len(token_ids) - len(chunk.scored), len(token_ids))
        lengths = [chunk.stop - chunk.start for chunk in chunks]
        regimes = [self._decoder.rope.regime(chunk.sequence.extent) for chunk in chunks]
        variants = np.array([chunk.sequence.prompt.variant for chunk in chunks])
        positions = [one.sequence.positions(one.start, one.stop) for one in chunks]
        paged = list(map(_paged, chunks))
        return self._decoder(
            Batch(
                token_ids=self._indices(token_ids),
                positions=self._indices(np.concatenate(positions)),
                regimes=self._indices(np.repeat(regimes, lengths)),
                adapters={
                    name: self._indices(np.repeat(variants == name, lengths))[:, None].to(
                        placement.dtype
                    )
                    for name in set(variants.tolist()) - {""}
                },
                media_rows=self._indices(np.concatenate(media_rows)),
                media=torch.cat(media).to(placement.device) if media else None,
                logit_rows=self._indices(logit_rows + scored_rows),
                attention=PagedAttention(self._cache, paged, step.copies),
            )
        )

    def _indices(self, values: Any) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.int64)).to(self._decoder.placement.device)


def _paged(chunk: Chunk) -> PagedChunk:
    sequence, horizons = chunk.sequence, None
    if sequence.branch and sequence.output:
        skip = sequence.prompt_length
        horizons = np.concatenate([np.full(skip, sequence.length), skip + sequence.branch.horizons])
    return PagedChunk(sequence.blocks, chunk.start, chunk.stop, horizons)


def _media_in(chunk: Chunk, embeddings: HeldEmbeddings) -> Iterator[tuple[Ints, Tensor]]:
    """For each item that the chunk touches: token indices, and the encoder rows that go there."""
    prompt = chunk.sequence.prompt
    for item in prompt.items:
        if item.runs[0].start < chunk.stop and chunk.start < item.runs[-1].stop:
            places, tensors = embedding_places(item.runs), embeddings[item.key]
            first, last = np.searchsorted(places, [chunk.start, chunk.stop])
            yield places[first:last], tensors.get(prompt.variant, tensors[EMBEDDINGS])[first:last]
