"""The engine: requests in, one step at a time, ended sequences out."""

import math
from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from mmbatch.models.decoder import Decoder
from mmbatch.models.errors import JobError, RowError
from mmbatch.models.layout import ItemKey, Prompt, check_embedding_count
from mmbatch.pipeline.engine.block_keys import BlockChain, BlockKey
from mmbatch.pipeline.engine.block_pool import BlockPool
from mmbatch.pipeline.engine.runner import Runner
from mmbatch.pipeline.engine.sampler import sample
from mmbatch.pipeline.engine.scheduler import Scheduler
from mmbatch.pipeline.engine.sequence import Sequence
from mmbatch.pipeline.settings import EngineSettings, Sampling


class Engine:
    def __init__(
        self,
        decoder: Decoder,
        settings: EngineSettings,
        sampling: Sampling,
        end_tokens: frozenset[int],
        root: BlockKey,
    ) -> None:
        """`root` names whatever shapes KV besides the prompt: the weights and the precision."""
        on_cpu = decoder.placement.device.type == "cpu"
        max_sequences = settings.max_sequences or (64 if on_cpu else 256)
        batch_tokens = settings.batch_tokens or (1024 if on_cpu else 8192)
        kv_tokens = _kv_tokens(decoder, settings.kv_tokens, max_sequences)
        blocks = math.ceil(kv_tokens / settings.block_tokens)
        self.kv_tokens = blocks * settings.block_tokens
        self.prefill_tokens = 0
        self.embeddings: dict[ItemKey, Tensor] = {}  # of the items of open sequences
        self._users: Counter[ItemKey] = Counter()
        self._decoder, self._settings, self._sampling, self._root = (
            decoder,
            settings,
            sampling,
            root,
        )
        self._runner = Runner(decoder, blocks, settings.block_tokens)
        self._scheduler = Scheduler(
            BlockPool(blocks), settings.block_tokens, batch_tokens, max_sequences, end_tokens
        )

    @property
    def is_full(self) -> bool:
        """Whether more requests would leave the next step as it is."""
        return len(self._scheduler) >= self._scheduler.max_sequences

    def add(
        self, name: bytes, prompt: Prompt, seed: bytes, embeddings: Mapping[ItemKey, Tensor]
    ) -> None:
        prompt.validate()
        if min(prompt.token_ids) < 0 or max(prompt.token_ids) >= self._decoder.vocabulary_size:
            raise RowError("the prompt has a token outside the model's vocabulary")
        check_fits(len(prompt.token_ids), self._decoder.context_tokens)
        for item in prompt.items:
            check_embedding_count(item.runs, len(embeddings[item.key]))
        for item in prompt.items:
            self.embeddings[item.key] = embeddings[item.key]
            self._users[item.key] += 1
        cached = self._settings.prefix_cache
        chain = BlockChain(prompt, self._root, self._settings.block_tokens) if cached else None
        room = self._decoder.context_tokens - len(prompt.token_ids)
        max_tokens = min(self._sampling.max_tokens, room)
        self._scheduler.waiting.append(Sequence(name, prompt, chain, max_tokens, seed))

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """Compute one batch, and return the sequences that ended."""
        step, tokens = self._scheduler.schedule(), []
        if step.chunks:
            logits = self._runner.run(step, self.embeddings)
            asking = [chunk.sequence for chunk in step.chunks if chunk.needs_logits]
            tokens = sample(logits, asking, self._sampling) if asking else []
        for chunk in step.chunks:
            self.prefill_tokens += max(
                min(chunk.stop, chunk.sequence.prompt_length) - chunk.start, 0
            )
        ended = self._scheduler.complete(step, tokens)
        for item in (item for sequence in ended for item in sequence.prompt.items):
            self._users[item.key] -= 1
            if not self._users[item.key]:
                del self._users[item.key], self.embeddings[item.key]
        return ended


def check_fits(prompt_tokens: int, context_tokens: int) -> None:
    if prompt_tokens >= context_tokens:
        raise RowError(
            f"the prompt has at least {prompt_tokens} tokens, which leaves no room for an answer "
            f"in the model's context length of {context_tokens}"
        )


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
