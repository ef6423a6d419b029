"""Turns a scheduled step into tensors, and runs the decoder on them."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.decoder import Batch, Decoder
from mmbatch.models.kernels.paged import KVCache, PagedAttention, PagedChunk
from mmbatch.models.layout import Ints, ItemKey, embedding_places
from mmbatch.pipeline.engine.scheduler import Chunk, Step


class Runner:
    def __init__(self, decoder: Decoder, blocks: int, block_tokens: int) -> None:
        self._decoder = decoder
        self._cache = KVCache(blocks, block_tokens, decoder.kv_shape, decoder.placement)

    def run(self, step: Step, embeddings: Mapping[ItemKey, Tensor]) -> Tensor:
        """The logits of the chunks that need them, in order."""
        device = self._decoder.placement.device
        token_ids: list[int] = []
        logit_rows, media_rows, media = [], [], []
        for chunk in step.chunks:
            for places, rows in _media_in(chunk, embeddings):
                media_rows.append(places - chunk.start + len(token_ids))
                media.append(rows)
            token_ids += chunk.sequence.tokens(chunk.start, chunk.stop)
            if chunk.needs_logits:
                logit_rows.append(len(token_ids) - 1)
        positions = np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in step.chunks])
        paged = [PagedChunk(one.sequence.blocks, one.start, one.stop) for one in step.chunks]
        return self._decoder(
            Batch(
                token_ids=torch.tensor(token_ids).to(device),
                positions=torch.from_numpy(positions).to(device),
                media_rows=torch.from_numpy(np.concatenate(media_rows)).to(device)
                if media
                else None,
                media=torch.cat(media).to(device) if media else None,
                logit_rows=torch.tensor(logit_rows, dtype=torch.int64).to(device),
                attention=PagedAttention(self._cache, paged, step.copies),
            )
        )


def _media_in(chunk: Chunk, embeddings: Mapping[ItemKey, Tensor]) -> list[tuple[Ints, Tensor]]:
    """For each item that the chunk touches: token indices, and the encoder rows that go there."""
    found = []
    for item in chunk.sequence.prompt.items:
        if item.runs[0].start < chunk.stop and chunk.start < item.runs[-1].stop:
            places = embedding_places(item.runs)
            first, last = np.searchsorted(places, [chunk.start, chunk.stop])
            found.append((places[first:last], embeddings[item.key][first:last]))
    return found
