"""The engine: requests in, one step at a time, ended sequences out."""

import math
from collections.abc import Mapping

import torch

from mmbatch.models.decoder import Decoder
from mmbatch.models.errors import JobError, RowError
from mmbatch.models.families.base import EMBEDDINGS, Embeddings
from mmbatch.models.layout import ItemKey, Prompt, check_embedding_count, check_fits
from mmbatch.pipeline.engine.ballots import Ballots, note_scores
from mmbatch.pipeline.engine.block_keys import BlockChain, BlockKey
from mmbatch.pipeline.engine.block_pool import BlockPool, Listener
from mmbatch.pipeline.engine.held import HeldEmbeddings
from mmbatch.pipeline.engine.runner import Runner
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.scheduler import Scheduler
from mmbatch.pipeline.engine.sequence import Rules, Sequence
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.settings import EngineSettings

SMALLEST_STEP = 16


class Engine:
    def __init__(
        self,
        decoder: Decoder,
        settings: EngineSettings,
        sampler: Sampler,
        weights: str,
        listener: Listener | None = None,
        halvings: int = 0,
    ) -> None:
        """`weights` is the model's fingerprint. Each of the `halvings` halves a step's size."""
        on_cpu = decoder.placement.device.type == "cpu"
        max_sequences = settings.max_sequences or (64 if on_cpu else 256)
        batch_tokens = settings.batch_tokens or (2048 if on_cpu else 8192)
        kv_tokens = _kv_tokens(decoder, settings.kv_tokens, max_sequences)
        blocks = math.ceil(kv_tokens / settings.block_tokens)
        max_sequences, batch_tokens = (
            max(1, max_sequences >> halvings),
            max(min(batch_tokens, SMALLEST_STEP), batch_tokens >> halvings),
        )
        self.is_smallest = max_sequences == 1 and batch_tokens <= SMALLEST_STEP
        self.prefill_tokens = 0
        self.embeddings = HeldEmbeddings()
        self._decoder, self._settings, self._sampler = decoder, settings, sampler
        self._weights, self._ballots = weights, Ballots()
        self._runner = Runner(decoder, blocks, settings.block_tokens)
        self._scheduler = Scheduler(
            BlockPool(blocks, listener),
            settings.block_tokens,
            batch_tokens,
            max_sequences,
            sampler.end_tokens,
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
        rules, length = rules or Rules(self._sampler.settings), len(prompt.token_ids)
        if min(prompt.token_ids) < 0 or max(prompt.token_ids) >= self._decoder.vocabulary_size:
            raise RowError("the prompt has a token outside the model's vocabulary")
        context = self._decoder.context_tokens
        check_fits(length + (rules.choices.depth - 1 if rules.choices else 0), context)
        for item in prompt.items:
            check_embedding_count(item.runs, len(embeddings[item.key][EMBEDDINGS]))
        self.embeddings.hold(prompt, embeddings)
        if rules.choices:
            chain = self._chain(prompt, length)
            self._scheduler.waiting += self._ballots.open(name, prompt, chain, rules.choices)
            return
        sequence = Sequence.under(rules, name, prompt, None, context - length, seed)
        sequence.chain = self._chain(prompt, sequence.length)
        self._scheduler.waiting.append(sequence)

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Compute one batch, and return a sequence for each request that ended."""
        step, tokens, regime = self._scheduler.schedule(), [], self._decoder.rope.regime
        asking = [chunk.sequence for chunk in step.chunks if chunk.needs_logits]
        regimes = [regime(sequence.length) for sequence in asking]
        if step.chunks:
            logits = self._runner.run(step, self.embeddings)
            tokens = self._sampler(logits[: len(asking)], asking) if asking else []
            if scored := [chunk for chunk in step.chunks if chunk.scored]:
                note_scores(scored, logits[len(asking) :])
        self.prefill_tokens += step.prefill_tokens
        ended = list(
            filter(None, map(self._ballots.settle, self._scheduler.complete(step, tokens)))
        )
        for sequence, before in zip(asking, regimes, strict=True):
            if not sequence.outcome and regime(sequence.length) != before:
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
        precision, regime = self._decoder.placement.precision, self._decoder.rope.regime(length)
        root = BlockKey(hash_fields(self._weights, precision, prompt.variant, str(regime)))
        return BlockChain(prompt, root, self._settings.block_tokens)


def _kv_tokens(decoder: Decoder, asked: int | None, max_sequences: int) -> int:
    token_bytes = 2 * math.prod(decoder.kv_shape) * decoder.placement.dtype.itemsize
    free_tokens = decoder.placement.free_bytes() // token_bytes
    if asked and asked > free_tokens:
        raise JobError(f"engine.kv_tokens is {asked}, but free memory holds about {free_tokens}.")
    if asked:
        return asked
    if decoder.placement.device.type == "cuda":
        return free_tokens // 2  # the rest is for the encoder and for activations
    # The plan makes rows with one prefix neighbours, so more would hold only stale blocks.
    return min(free_tokens // 4, max(decoder.context_tokens, 256 * max_sequences))
