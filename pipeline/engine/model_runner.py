"""Turns a scheduled step into tensors, and runs the decoder on them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.families.base import EMBEDDINGS
from mmbatch.models.hardware import to_device
from mmbatch.models.inputs.layout import Ints, embedding_places
from mmbatch.models.kernels.paged import KVCache
from mmbatch.models.kernels.recurrent.states import SPARE_SLOT, START_SLOT, Segment, StateCache
from mmbatch.models.kernels.recurrent.step import RecurrentStep
from mmbatch.models.kernels.selection import choose_paged_attention
from mmbatch.models.nn.packed import Batch, PackedDecoder
from mmbatch.pipeline.engine.active_embeddings import ActiveEmbeddings
from mmbatch.pipeline.engine.arrays.batch_state import BatchState, StepArrays
from mmbatch.pipeline.engine.graphs import StepGraphs, padded_logit_rows
from mmbatch.pipeline.engine.scheduler import Chunk, Step
from mmbatch.pipeline.engine.sequence import FIRST_AWAITED


class ModelRunner:
    """It never waits for the device."""

    def __init__(
        self,
        decoder: PackedDecoder,
        blocks: int,
        block_tokens: int,
        state_slots: int = 0,
        graph_tokens: int = 0,
    ) -> None:
        """Steps of up to `graph_tokens` run as CUDA graphs, where the kernels allow that."""
        self._decoder = decoder
        placement = decoder.placement
        self._attention = choose_paged_attention(
            placement, block_tokens, decoder.heads, *decoder.kv_shape[1:]
        )
        self.graphs = None
        if graph_tokens and self._attention.suits_graphs and decoder.suits_graphs:
            self.graphs = StepGraphs(decoder, graph_tokens)
        self.awaited: Tensor | None = None  # the last step's tokens, which the host has yet to read
        self._batch_state = BatchState(block_tokens)
        self._cache = KVCache(blocks, block_tokens, decoder.kv_shape, placement)
        self._states = None
        if decoder.state_shape:
            self._states = StateCache(state_slots, decoder.state_shape, placement)

    def run(self, step: Step, embeddings: ActiveEmbeddings) -> Tensor:
        """The logits of the chunks that need them, in order; then those of scored places."""
        idle_tokens = self._idle_tokens(step)
        if idle_tokens is not None:
            return self.run_graph(step, embeddings, idle_tokens)
        arrays = self._batch_state.lay_out(step, 0)
        media_rows, media = self._media(step, arrays, embeddings)
        joined = torch.cat(media) if media else None
        return self._decoder(self._batch(step, arrays, media_rows, joined))

    def run_graph(self, step: Step, embeddings: ActiveEmbeddings, idle_tokens: int) -> Tensor:
        """Every tensor is padded to a size that follows from the number of tokens or logits."""
        assert self.graphs
        arrays = self._batch_state.lay_out(step, idle_tokens)
        tokens = len(arrays.token_ids)
        media_rows, media = self._media(step, arrays, embeddings)
        padded_media = None
        if media:  # the last token is idle, and takes whatever follows them
            media_rows = _padded(media_rows, tokens, tokens - 1)
            padded_media = self.graphs.padded_media(media, tokens)
        wanted = len(arrays.logit_rows)
        logit_rows = _padded(arrays.logit_rows, padded_logit_rows(wanted, tokens), 0)
        arrays = arrays._replace(logit_rows=logit_rows)
        return self.graphs(self._batch(step, arrays, media_rows, padded_media)).narrow(0, 0, wanted)

    def _idle_tokens(self, step: Step) -> int | None:
        """What pads the step to a graph's size. None if it runs without a graph."""
        if not self.graphs or not self.graphs.enabled:
            return None
        # Recurrent layers launch other kernels for each mix of lengths.
        if self._states and not all(map(_decodes, step.chunks)):
            return None
        size = self.graphs.size_for(step.tokens + bool(step.prefill_tokens))
        return None if size is None else size - step.tokens

    def _media(
        self, step: Step, arrays: StepArrays, embeddings: ActiveEmbeddings
    ) -> tuple[Ints, list[Tensor]]:
        """Rows of the batch, and their embeddings on the device."""
        media_rows = [np.empty(0, np.int64)]
        media = []
        for number in arrays.prefills:
            chunk = step.chunks[number]
            for places, rows in _media_in(chunk, embeddings):
                media_rows.append(places - chunk.start + arrays.paged.first_rows[number])
                media.append(to_device(rows, self._decoder.placement.device))
        return np.concatenate(media_rows), media

    def _batch(
        self, step: Step, arrays: StepArrays, media_rows: Ints, media: Tensor | None
    ) -> Batch:
        token_ids, positions, regimes, media_places, logit_rows, *masks = self._uploaded(
            arrays.token_ids,
            arrays.positions,
            self._regimes(step, arrays),
            media_rows,
            arrays.logit_rows,
            *arrays.adapter_masks.values(),
        )
        if self.awaited is not None:
            picked = self.awaited.index_select(0, (FIRST_AWAITED - token_ids).clamp_(min=0))
            token_ids = token_ids.where(token_ids >= 0, picked.clamp_(min=0))
        dtype = self._decoder.placement.dtype
        named_masks = zip(arrays.adapter_masks, masks, strict=True)
        return Batch(
            token_ids=token_ids,
            positions=positions.view(-1, 3),
            regimes=regimes,
            adapters={name: mask.unsqueeze(1).to(dtype) for name, mask in named_masks},
            media_rows=media_places,
            media=media,
            logit_rows=logit_rows,
            attention=self._attention(self._cache, arrays.paged),
            recurrence=self._recurrence(step, arrays),
        )

    def _regimes(self, step: Step, arrays: StepArrays) -> Ints:
        regimes = np.zeros_like(arrays.token_ids)
        if self._decoder.has_regimes:
            by_chunk = [self._decoder.regime(chunk.sequence.extent) for chunk in step.chunks]
            regimes[: step.tokens] = np.repeat(by_chunk, arrays.paged.lengths)
        return regimes

    def _recurrence(self, step: Step, arrays: StepArrays) -> RecurrentStep | None:
        if not self._states:
            return None
        segments = []
        for chunk, first_row in zip(step.chunks, arrays.paged.first_rows.tolist(), strict=False):
            segments += [segment.shifted(first_row - chunk.start) for segment in chunk.segments]
        for idle in range(step.tokens, len(arrays.token_ids)):
            segments.append(Segment(idle, idle + 1, START_SLOT, SPARE_SLOT))
        return RecurrentStep(self._states, segments)

    def _uploaded(self, *arrays: Any) -> tuple[Tensor, ...]:
        """Flat, and in one transfer."""
        flat = [np.asarray(array, np.int64).ravel() for array in arrays]
        joined = to_device(np.concatenate(flat), self._decoder.placement.device)
        return tuple(joined.split(list(map(len, flat))))


def _decodes(chunk: Chunk) -> bool:
    is_last_token = chunk.needs_logits and chunk.stop - chunk.start == 1
    return is_last_token and chunk.start >= chunk.sequence.prompt_length


def _padded(values: Ints, length: int, filler: int) -> Ints:
    return np.append(values, np.full(length - len(values), filler))


def _media_in(chunk: Chunk, embeddings: ActiveEmbeddings) -> Iterator[tuple[Ints, Tensor]]:
    """For each item that the chunk touches: token indices, and the encoder rows that go there."""
    prompt = chunk.sequence.prompt
    for item in prompt.items:
        if item.runs[0].start < chunk.stop and chunk.start < item.runs[-1].stop:
            places = embedding_places(item.runs)
            tensors = embeddings[item.key]
            first, last = np.searchsorted(places, [chunk.start, chunk.stop])
            yield places[first:last], tensors.get(prompt.adapter, tensors[EMBEDDINGS])[first:last]
