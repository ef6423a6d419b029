"""Lays a step out as arrays. A row that only decodes costs next to no Python."""

import math
from typing import NamedTuple

import numpy as np

from mmbatch.models.inputs.layout import Ints
from mmbatch.models.kernels.gpu.launching import power_of_two
from mmbatch.models.kernels.paged import PagedChunk, PagedIndex
from mmbatch.pipeline.engine.arrays.slots import Slots
from mmbatch.pipeline.engine.scheduler import Chunk, Step


class StepArrays(NamedTuple):
    """Idle tokens are token 0 at position 0."""

    token_ids: Ints
    positions: Ints  # [tokens, 3]
    logit_rows: Ints  # of the chunks that need logits, in order; then those of scored places
    adapter_masks: dict[str, Ints]
    prefills: list[int]  # the chunks that may hold tokens of a prompt
    paged: PagedIndex


class BatchState:
    """By slot, what a decoding row needs besides its last token and its last block."""

    def __init__(self, block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._slots = Slots()
        self._blocks = np.zeros((1, 1), np.int32)
        self._facts = np.zeros((1, 3), np.int64)  # prompt length, position less index, adapter
        self._adapters = [""]

    def lay_out(self, step: Step, idle_tokens: int) -> StepArrays:
        chunks = step.chunks
        sequences = [chunk.sequence for chunk in chunks]
        starts = np.array([chunk.start for chunk in chunks])
        stops = np.array([chunk.stop for chunk in chunks])
        needs_logits = np.array([chunk.needs_logits for chunk in chunks])
        slots, new = self._slots.assign(sequences)
        last_places = (stops - 1) // self._block_tokens
        self._make_room(int(last_places.max()) + 1)

        # A sequence that is admitted again has other blocks, and begins within its prompt.
        decodes = needs_logits & (stops - starts == 1) & (starts > self._facts[slots, 0])
        decodes[new] = False
        others = np.flatnonzero(~decodes).tolist()
        self._blocks[slots, last_places] = [sequence.blocks[-1] for sequence in sequences]
        masked = {}
        for number in others:
            self._write_row(slots[number], chunks[number])
            if sequences[number].spans or sequences[number].branch:
                masked[number] = _with_masks(chunks[number])
        table = self._blocks[slots, : last_places.max() + 1]
        index = PagedIndex.from_arrays(
            table, starts, stops, masked, step.copies, self._block_tokens, idle_tokens
        )

        last_rows = index.first_rows[1:] - 1
        token_ids = np.zeros(index.first_rows[-1] + idle_tokens, np.int64)
        token_ids[last_rows] = [one.output[-1] if one.output else 0 for one in sequences]
        positions = np.zeros((len(token_ids), 3), np.int64)
        positions[last_rows] = (starts + self._facts[slots, 1])[:, None]
        scored_rows: list[int] = []
        for number in others:
            chunk = chunks[number]
            first, stop = index.first_rows[number : number + 2]
            token_ids[first:stop] = chunk.sequence.tokens(chunk.start, chunk.stop)
            positions[first:stop] = chunk.sequence.positions(chunk.start, chunk.stop)
            scored_rows += range(stop - len(chunk.scored), stop)
        logit_rows = np.append(last_rows[needs_logits], np.array(scored_rows, np.int64))
        masks = self._adapter_masks(self._facts[slots, 2], index)
        return StepArrays(token_ids, positions, logit_rows, masks, others, index)

    def _make_room(self, blocks: int) -> None:
        more_slots = max(power_of_two(self._slots.count) - len(self._blocks), 0)
        more_blocks = max(power_of_two(blocks) - self._blocks.shape[1], 0)
        if more_slots or more_blocks:
            self._blocks = np.pad(self._blocks, [(0, more_slots), (0, more_blocks)])
            self._facts = np.pad(self._facts, [(0, more_slots), (0, 0)])

    def _write_row(self, slot: int, chunk: Chunk) -> None:
        sequence = chunk.sequence
        prompt = sequence.prompt
        length = sequence.prompt_length
        if prompt.adapter not in self._adapters:
            self._adapters.append(prompt.adapter)
        shift = prompt.positions_of(length, length + 1)[0, 0] - length
        self._facts[slot] = length, shift, self._adapters.index(prompt.adapter)
        blocks = sequence.blocks[: math.ceil(chunk.stop / self._block_tokens)]
        self._blocks[slot, : len(blocks)] = blocks

    def _adapter_masks(self, adapters: Ints, index: PagedIndex) -> dict[str, Ints]:
        masks = {}
        for number, name in enumerate(self._adapters):
            if name and number in adapters:
                by_token = np.repeat(adapters == number, index.lengths).astype(np.int64)
                masks[name] = np.pad(by_token, (0, index.idle_tokens))
        return masks


def _with_masks(chunk: Chunk) -> PagedChunk:
    sequence = chunk.sequence
    horizons = depths = None
    if sequence.branch and sequence.output:
        skip = sequence.prompt_length
        every_depth = np.concatenate([np.arange(skip), skip + sequence.branch.depths])
        depths = every_depth[chunk.start : chunk.stop]
        horizons = np.concatenate([np.full(skip, sequence.length), skip + sequence.branch.horizons])
    spans = tuple(span for span in sequence.spans if chunk.start <= span.start < chunk.stop)
    return PagedChunk(sequence.blocks, chunk.start, chunk.stop, horizons, depths, spans)
