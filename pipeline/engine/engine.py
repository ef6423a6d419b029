"""The engine: requests in, one step at a time, ended sequences out."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.errors import RowError
from mmbatch.models.families.base import EMBEDDINGS, Embeddings
from mmbatch.models.hardware import Placement, return_freed_memory, to_device
from mmbatch.models.inputs.layout import ItemKey, Prompt, check_embedding_count, check_fits
from mmbatch.models.kernels.recurrent.states import FIXED_SLOTS
from mmbatch.models.nn.packed import PackedDecoder
from mmbatch.pipeline.engine import memory
from mmbatch.pipeline.engine.active_embeddings import ActiveEmbeddings
from mmbatch.pipeline.engine.cache.block_keys import BlockChain, BlockKey
from mmbatch.pipeline.engine.cache.block_pool import BlockPool, Listener
from mmbatch.pipeline.engine.cache.state_pool import StatePool
from mmbatch.pipeline.engine.choice_scorer import ChoiceScorer, note_scores
from mmbatch.pipeline.engine.model_runner import ModelRunner
from mmbatch.pipeline.engine.sampler import Picks, Sampler
from mmbatch.pipeline.engine.scheduler import Chunk, Scheduler, Step
from mmbatch.pipeline.engine.sequence import FIRST_AWAITED, Rules, Sequence
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.settings import EngineSettings

SMALLEST_STEP = 16
USEFUL_SNAPSHOTS = 32
ADMISSION_GROUPS = 4  # of a full batch, where only decode steps are graphs


class StepSizes(NamedTuple):
    batch_tokens: int
    max_sequences: int

    @classmethod
    def choose(cls, settings: EngineSettings, placement: Placement) -> "StepSizes":
        default = cls(2048, 64) if placement.device.type == "cpu" else cls(8192, 256)
        return cls(
            settings.batch_tokens or default.batch_tokens,
            settings.max_sequences or default.max_sequences,
        )

    def halved(self, times: int) -> "StepSizes":
        tokens = max(min(self.batch_tokens, SMALLEST_STEP), self.batch_tokens >> times)
        return StepSizes(tokens, max(1, self.max_sequences >> times))

    def useful_kv_tokens(self, context_tokens: int) -> int:
        """Requests with one prefix are queued together, so more would hold only stale blocks."""
        return max(context_tokens, 256 * self.max_sequences)

    def useful_snapshots(self) -> int:
        """Of recurrent states. As with KV, only the latest rows' prefixes come again."""
        return max(USEFUL_SNAPSHOTS, self.max_sequences // 2)


class Engine:
    def __init__(
        self,
        decoder: PackedDecoder,
        settings: EngineSettings,
        sampler: Sampler,
        fingerprint: str,
        listener: Listener | None = None,
        halvings: int = 0,
    ) -> None:
        """Each of the `halvings` halves a step's size."""
        sizes = StepSizes.choose(settings, decoder.placement)
        self._block_tokens = settings.block_tokens
        batch_tokens, max_sequences = sizes.halved(halvings)
        free_bytes = memory.own_free_bytes(decoder.placement, settings)
        states = None
        if decoder.state_shape:
            slot_bytes = decoder.state_shape.slot_bytes(decoder.placement.dtype)
            slots = (free_bytes // 3 // slot_bytes - FIXED_SLOTS) >> halvings
            snapshots = max(min(sizes.useful_snapshots(), slots // 4), 1)
            max_sequences = max(min(max_sequences, slots - snapshots), 1)
            states = StatePool(max_sequences, snapshots)
            free_bytes = max(free_bytes - states.size * slot_bytes, 0)
        self._is_on_gpu = is_on_gpu(decoder.placement)
        kv_tokens = _kv_tokens(decoder, settings, free_bytes, max_sequences, halvings)
        blocks = math.ceil(kv_tokens / self._block_tokens)
        self.is_smallest = max_sequences == 1 and batch_tokens <= SMALLEST_STEP
        self.prefill_tokens = 0
        self.embeddings = ActiveEmbeddings()
        self._decoder = decoder
        self._settings = settings
        self._sampler = sampler
        self._fingerprint = fingerprint
        self._choice_scorer = ChoiceScorer()
        self._awaited: Picks | None = None
        state_slots = states.size if states else 0
        self._runner = ModelRunner(decoder, blocks, self._block_tokens, state_slots, batch_tokens)
        self._scheduler = Scheduler(
            BlockPool(blocks, listener),
            self._block_tokens,
            batch_tokens,
            max_sequences,
            sampler.end_tokens,
            states,
        )
        graphs = self._runner.graphs
        if graphs and graphs.takes_prefills:
            self._scheduler.good_budgets = graphs.good_budgets()
        elif graphs:
            self._scheduler.least_admitted = max(max_sequences // ADMISSION_GROUPS, 1)
        if self._is_on_gpu:
            memory.capture_largest_graph(self._runner, self._block_tokens)

    @property
    def graph_steps(self) -> int:
        return self._runner.graphs.replays if self._runner.graphs else 0

    @property
    def is_full(self) -> bool:
        """Whether more requests would leave the next step as it is."""
        return len(self._scheduler) >= self._scheduler.max_sequences

    def add(
        self,
        name: bytes,
        prompt: Prompt,
        seed: bytes,
        embeddings: Mapping[ItemKey, Embeddings],
        rules: Rules | None = None,
    ) -> None:
        rules = rules or Rules(self._sampler.settings)
        length = len(prompt.token_ids)
        if min(prompt.token_ids) < 0 or max(prompt.token_ids) >= self._decoder.vocabulary_size:
            raise RowError("the prompt has a token outside the model's vocabulary")
        context = self._decoder.context_tokens
        choice_tokens = rules.choices.depth - 1 if rules.choices else 0
        check_fits(length + choice_tokens, context)
        window = self._decoder.shortest_window
        if window and choice_tokens > window:
            raise RowError(f"a choice is longer than the model's sliding window of {window} tokens")
        for item in prompt.items:
            check_embedding_count(item.runs, len(embeddings[item.key][EMBEDDINGS]))
        self.embeddings.hold(prompt, embeddings)
        if rules.choices:
            chain = self._chain(prompt, length)
            sequences = self._choice_scorer.open(name, prompt, chain, rules.choices)
        else:
            sequence = Sequence.under(rules, name, prompt, None, context - length, seed)
            sequence.chain = self._chain(prompt, sequence.length)
            sequences = [sequence]
        spans = self._decoder.spans(prompt)
        for sequence in sequences:
            sequence.spans = spans
        self._scheduler.waiting += sequences

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Compute one batch, and return a sequence for each request that ended.

        On a GPU, a step is launched before the host has read the tokens of the one before. So the
        device always has work, and a row that has just ended is computed once more in vain.
        """
        ended = []
        if self._awaited and self._scheduler.may_preempt():
            changed = self._take_awaited()
            ended += self._close_step(Step(), changed)
        step = self._scheduler.schedule()
        self.prefill_tokens += step.prefill_tokens
        logits = self._runner.run(step, self.embeddings) if step.chunks else None
        changed = self._take_awaited()
        if logits is not None:
            asking = [chunk for chunk in step.chunks if chunk.needs_logits]
            if asking:
                changed += self._sample(logits.narrow(0, 0, len(asking)), asking, changed)
            if step.scored:
                note_scores(step.scored, logits[len(asking) :])
        ended += self._close_step(step, changed)
        self._stand_in_for_awaited()
        return ended

    def close(self) -> None:
        self._scheduler.pool.forget_all()

    def _sample(
        self, logits: Tensor, chunks: list[Chunk], changed: list[Sequence]
    ) -> list[Sequence]:
        """A row is passed over if the token before has ended it, or has brought more after it."""
        rows = []
        sequences = []
        for row, chunk in enumerate(chunks):
            sequence = chunk.sequence
            if not (sequence.finish_reason or chunk.stop < sequence.length or sequence in changed):
                rows.append(row)
                sequences.append(sequence)
        if not rows:
            return []
        if len(rows) < len(chunks):
            logits = logits.index_select(0, to_device(np.array(rows), logits.device))
        if not self._is_on_gpu:  # a CPU has computed the step already
            return self._append(sequences, self._sampler(logits, sequences))
        self._awaited = self._sampler.start(logits, sequences)
        return []

    def _stand_in_for_awaited(self) -> None:
        """A row that the awaited token will end by its length gets none, and so no next chunk."""
        if self._awaited:
            self._runner.awaited = self._awaited.tokens
            for row, sequence in enumerate(self._awaited.sequences):
                if len(sequence.output) + 1 < sequence.max_tokens:
                    sequence.output.append(FIRST_AWAITED - row)

    def _take_awaited(self) -> list[Sequence]:
        picks = self._awaited
        if not picks:
            return []
        self._awaited = self._runner.awaited = None
        for sequence in picks.sequences:
            if sequence.output and sequence.output[-1] <= FIRST_AWAITED:
                sequence.output.pop()
        return self._append(picks.sequences, picks.read())

    def _append(self, sequences: list[Sequence], tokens: list[int]) -> list[Sequence]:
        """Returns those whose new length has changed their regime."""
        watched = sequences if self._decoder.has_regimes else []
        regime = self._decoder.regime
        regimes = [regime(sequence.length) for sequence in watched]
        end_tokens = self._sampler.end_tokens
        for sequence, token in zip(sequences, tokens, strict=True):
            sequence.append(token, end_tokens)
        changed = []
        for sequence, before in zip(watched, regimes, strict=True):
            if not sequence.finish_reason and regime(sequence.length) != before:
                changed.append(sequence)
        return changed

    def _close_step(self, step: Step, changed: list[Sequence]) -> list[Sequence]:
        ended = []
        for sequence in self._scheduler.close(step):
            settled = self._choice_scorer.settle(sequence)
            if settled:
                ended.append(settled)
                self.embeddings.release(settled.prompt)
        for sequence in changed:
            # Every position now rotates differently, so none of its KV is right any more.
            self._scheduler.restart(sequence, self._chain(sequence.prompt, sequence.length))
        return ended

    def _chain(self, prompt: Prompt, length: int) -> BlockChain | None:
        if not self._settings.prefix_cache:
            return None
        placement = self._decoder.placement
        precision = placement.arithmetic + (" in full" if placement.int8_decoder else "")
        regime = self._decoder.regime(length)
        root = BlockKey(hash_fields(self._fingerprint, precision, prompt.adapter, str(regime)))
        return BlockChain(prompt, root, self._block_tokens)


def is_on_gpu(placement: Placement) -> bool:
    return placement.device.type == "cuda"


def _kv_tokens(
    decoder: PackedDecoder,
    settings: EngineSettings,
    free_bytes: int,
    max_sequences: int,
    halvings: int,
) -> int:
    if settings.kv_tokens:
        memory.check_kv_tokens(decoder, settings.kv_tokens, free_bytes)
        return settings.kv_tokens
    sizes = StepSizes.choose(settings, decoder.placement)
    if not is_on_gpu(decoder.placement):
        free_tokens = free_bytes // memory.LEAST_SHARE // memory.token_bytes(decoder)
        return min(free_tokens, sizes.useful_kv_tokens(decoder.context_tokens))
    batch_tokens = sizes.halved(halvings).batch_tokens
    step_bytes = memory.measure_step_bytes(
        decoder, settings.block_tokens, batch_tokens, max_sequences
    )
    return_freed_memory()
    total_bytes = torch.cuda.mem_get_info(decoder.placement.device)[1]
    kv_bytes = memory.gpu_kv_bytes(free_bytes, total_bytes, step_bytes, halvings)
    return min(kv_bytes // memory.token_bytes(decoder), max_sequences * decoder.context_tokens)
