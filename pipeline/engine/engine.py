"""The engine: requests in, one step at a time, ended sequences out."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from mmbatch.models.errors import JobError, RowError
from mmbatch.models.families.base import EMBEDDINGS, Embeddings
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.layout import ItemKey, Prompt, check_embedding_count, check_fits
from mmbatch.models.kernels.recurrent.states import FIXED_SLOTS
from mmbatch.models.nn.packed import PackedDecoder
from mmbatch.pipeline.engine.active_embeddings import ActiveEmbeddings
from mmbatch.pipeline.engine.block_keys import BlockChain, BlockKey
from mmbatch.pipeline.engine.block_pool import BlockPool, Listener
from mmbatch.pipeline.engine.choice_scorer import ChoiceScorer, note_scores
from mmbatch.pipeline.engine.model_runner import ModelRunner
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.scheduler import Scheduler
from mmbatch.pipeline.engine.sequence import Rules, Sequence
from mmbatch.pipeline.engine.state_pool import StatePool
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.settings import EngineSettings

SMALLEST_STEP = 16
USEFUL_SNAPSHOTS = 32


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
        free_bytes = decoder.placement.free_bytes()
        states = None
        if decoder.state_shape:
            slot_bytes = decoder.state_shape.slot_bytes(decoder.placement.dtype)
            slots = (free_bytes // 3 // slot_bytes - FIXED_SLOTS) >> halvings
            snapshots = max(min(sizes.useful_snapshots(), slots // 4), 1)
            max_sequences = max(min(max_sequences, slots - snapshots), 1)
            states = StatePool(max_sequences, snapshots)
            free_bytes = max(free_bytes - states.size * slot_bytes, 0)
        kv_tokens = _kv_tokens(decoder, settings.kv_tokens, sizes, free_bytes)
        blocks = math.ceil(kv_tokens / self._block_tokens)
        self.is_smallest = max_sequences == 1 and batch_tokens <= SMALLEST_STEP
        self.prefill_tokens = 0
        self.embeddings = ActiveEmbeddings()
        self._decoder = decoder
        self._settings = settings
        self._sampler = sampler
        self._fingerprint = fingerprint
        self._choice_scorer = ChoiceScorer()
        self._runner = ModelRunner(
            decoder, blocks, self._block_tokens, states.size if states else 0
        )
        self._scheduler = Scheduler(
            BlockPool(blocks, listener),
            self._block_tokens,
            batch_tokens,
            max_sequences,
            sampler.end_tokens,
            states,
        )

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
        """Compute one batch, and return a sequence for each request that ended."""
        step = self._scheduler.schedule()
        tokens: list[int] = []
        regime = self._decoder.regime
        asking = [chunk.sequence for chunk in step.chunks if chunk.needs_logits]
        regimes = [regime(sequence.length) for sequence in asking]
        if step.chunks:
            logits = self._runner.run(step, self.embeddings)
            if asking:
                tokens = self._sampler(logits[: len(asking)], asking)
            scored = [chunk for chunk in step.chunks if chunk.scored]
            if scored:
                note_scores(scored, logits[len(asking) :])
        self.prefill_tokens += step.prefill_tokens
        ended = []
        for sequence in self._scheduler.complete(step, tokens):
            settled = self._choice_scorer.settle(sequence)
            if settled:
                ended.append(settled)
        for sequence, before in zip(asking, regimes, strict=True):
            if not sequence.finish_reason and regime(sequence.length) != before:
                # Every position now rotates differently, so none of its KV is right any more.
                self._scheduler.restart(sequence, self._chain(sequence.prompt, sequence.length))
        for sequence in ended:
            self.embeddings.release(sequence.prompt)
        return ended

    def close(self) -> None:
        self._scheduler.pool.forget_all()

    def _chain(self, prompt: Prompt, length: int) -> BlockChain | None:
        if not self._settings.prefix_cache:
            return None
        precision = self._decoder.placement.arithmetic
        regime = self._decoder.regime(length)
        root = BlockKey(hash_fields(self._fingerprint, precision, prompt.adapter, str(regime)))
        return BlockChain(prompt, root, self._block_tokens)


def _kv_tokens(decoder: PackedDecoder, asked: int | None, sizes: StepSizes, free_bytes: int) -> int:
    token_bytes = 2 * math.prod(decoder.kv_shape) * decoder.placement.dtype.itemsize
    free_tokens = free_bytes // token_bytes
    if asked and asked > free_tokens:
        raise JobError(f"engine.kv_tokens is {asked}, but free memory holds about {free_tokens}.")
    if asked:
        return asked
    if decoder.placement.device.type == "cuda":
        return free_tokens // 2  # the rest is for the encoder and for activations
    return min(free_tokens // 4, sizes.useful_kv_tokens(decoder.context_tokens))
