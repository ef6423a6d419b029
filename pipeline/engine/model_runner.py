"""Turns a scheduled step into tensors, and runs the decoder on them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.families.base import EMBEDDINGS
from mmbatch.models.hardware import to_device
from mmbatch.models.inputs.layout import Ints, Prompt, embedding_places
from mmbatch.models.kernels.paged import KVCache, PagedChunk, PagedIndex
from mmbatch.models.kernels.recurrent.states import SPARE_SLOT, START_SLOT, Segment, StateCache
from mmbatch.models.kernels.recurrent.step import RecurrentStep
from mmbatch.models.kernels.selection import choose_paged_attention
from mmbatch.models.nn.packed import Batch, PackedDecoder
from mmbatch.pipeline.engine.active_embeddings import ActiveEmbeddings
from mmbatch.pipeline.engine.graphs import DecodeGraphs
from mmbatch.pipeline.engine.scheduler import Chunk, Step
from mmbatch.pipeline.engine.sequence import Sequence


class ModelRunner:
    """It never waits for the device."""

    def __init__(
        self, decoder: PackedDecoder, blocks: int, block_tokens: int, state_slots: int = 0
    ) -> None:
        self._decoder = decoder
        placement = decoder.placement
        self._attention = choose_paged_attention(
            placement, block_tokens, decoder.heads, *decoder.kv_shape[1:]
        )
        suits_graphs = self._attention.suits_graphs and decoder.suits_graphs
        self._graphs = DecodeGraphs(decoder) if suits_graphs else None
        # Rows that pad a step to a graph's size write to a block and a slot of their own.
        padding = Sequence(b"", Prompt([0]), None, 1, blocks=[blocks])
        self._padding = Chunk(padding, 0, 1, (Segment(0, 1, START_SLOT, SPARE_SLOT),))
        self._cache = KVCache(blocks + 1, block_tokens, decoder.kv_shape, placement)
        self._states = None
        if decoder.state_shape:
            self._states = StateCache(state_slots, decoder.state_shape, placement)

    def run(self, step: Step, embeddings: ActiveEmbeddings) -> Tensor:
        """The logits of the chunks that need them, in order; then those of scored places."""
        chunks = step.chunks
        graphs = self._graphs
        if graphs and graphs.enabled and not step.copies and all(map(_decodes, chunks)):
            padding = [self._padding] * (graphs.padded_rows(len(chunks)) - len(chunks))
            return graphs(self._batch(chunks + padding, {}, embeddings))[: len(chunks)]
        return self._decoder(self._batch(chunks, step.copies, embeddings))

    def _batch(
        self, chunks: list[Chunk], copies: dict[int, int], embeddings: ActiveEmbeddings
    ) -> Batch:
        placement = self._decoder.placement
        token_ids: list[int] = []
        scored_rows: list[int] = []
        logit_rows: list[int] = []
        media_rows = [np.empty(0, np.int64)]
        media: list[Tensor] = []
        segments: list[Segment] = []
        for chunk in chunks:
            segments += [one.shifted(len(token_ids) - chunk.start) for one in chunk.segments]
            for places, rows in _media_in(chunk, embeddings):
                media_rows.append(places - chunk.start + len(token_ids))
                media.append(rows)
            token_ids += chunk.sequence.tokens(chunk.start, chunk.stop)
            if chunk.needs_logits:
                logit_rows.append(len(token_ids) - 1)
            scored_rows += range(len(token_ids) - len(chunk.scored), len(token_ids))
        lengths = [chunk.stop - chunk.start for chunk in chunks]
        regimes = [self._decoder.regime(chunk.sequence.extent) for chunk in chunks]
        adapters = np.array([chunk.sequence.prompt.adapter for chunk in chunks])
        names = sorted(set(adapters.tolist()) - {""})
        tokens, positions, token_regimes, media_places, logit_places, *masks = self._uploaded(
            token_ids,
            np.concatenate([chunk.sequence.positions(chunk.start, chunk.stop) for chunk in chunks]),
            np.repeat(regimes, lengths),
            np.concatenate(media_rows),
            logit_rows + scored_rows,
            *(np.repeat(adapters == name, lengths) for name in names),
        )
        adapter_masks = {
            name: mask[:, None].to(placement.dtype) for name, mask in zip(names, masks, strict=True)
        }
        index = PagedIndex(list(map(_paged, chunks)), copies, self._cache.block_tokens)
        return Batch(
            token_ids=tokens,
            positions=positions.view(-1, 3),
            regimes=token_regimes,
            adapters=adapter_masks,
            media_rows=media_places,
            media=to_device(torch.cat(media), placement.device) if media else None,
            logit_rows=logit_places,
            attention=self._attention(self._cache, index),
            recurrence=RecurrentStep(self._states, segments) if self._states else None,
        )

    def _uploaded(self, *arrays: Any) -> tuple[Tensor, ...]:
        """Flat, and in one transfer."""
        flat = [np.asarray(array, np.int64).ravel() for array in arrays]
        joined = to_device(np.concatenate(flat), self._decoder.placement.device)
        return tuple(joined.split(list(map(len, flat))))


def _decodes(chunk: Chunk) -> bool:
    is_last_token = chunk.needs_logits and chunk.stop - chunk.start == 1
    return is_last_token and chunk.start >= chunk.sequence.prompt_length


def _paged(chunk: Chunk) -> PagedChunk:
    sequence = chunk.sequence
    horizons = depths = None
    if sequence.branch and sequence.output:
        skip = sequence.prompt_length
        every_depth = np.concatenate([np.arange(skip), skip + sequence.branch.depths])
        depths = every_depth[chunk.start : chunk.stop]
        horizons = np.concatenate([np.full(skip, sequence.length), skip + sequence.branch.horizons])
    spans = tuple(span for span in sequence.spans if chunk.start <= span.start < chunk.stop)
    return PagedChunk(sequence.blocks, chunk.start, chunk.stop, horizons, depths, spans)


def _media_in(chunk: Chunk, embeddings: ActiveEmbeddings) -> Iterator[tuple[Ints, Tensor]]:
    """For each item that the chunk touches: token indices, and the encoder rows that go there."""
    prompt = chunk.sequence.prompt
    for item in prompt.items:
        if item.runs[0].start < chunk.stop and chunk.start < item.runs[-1].stop:
            places = embedding_places(item.runs)
            tensors = embeddings[item.key]
            first, last = np.searchsorted(places, [chunk.start, chunk.stop])
            yield places[first:last], tensors.get(prompt.adapter, tensors[EMBEDDINGS])[first:last]
