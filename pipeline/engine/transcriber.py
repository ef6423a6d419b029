"""The engine's counterpart for speech models, which share no prefix: batches of windows."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mmbatch.models.families.base import EMBEDDINGS, Embeddings
from mmbatch.models.families.whisper.family import STEADY
from mmbatch.models.inputs.layout import ItemKey, Prompt
from mmbatch.models.nn.whisper_decoder import SpeechDecoder
from mmbatch.pipeline.engine.active_embeddings import ActiveEmbeddings
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.sequence import Rules, Sequence
from mmbatch.pipeline.settings import EngineSettings

NO_SPEECH = 0.6  # a steady window is silent if the model gives "no speech" more than this


class _Window(NamedTuple):
    sequence: Sequence
    encoded: Tensor
    is_steady: bool


@dataclass(eq=False)
class _Recording:
    whole: Sequence
    windows: list[Sequence]

    def joined(self) -> Sequence:
        """`whole`, with the tokens of all windows."""
        whole = self.whole
        whole.output = []
        whole.finish_reason = "stop"
        for window in self.windows:
            whole.output += window.output
            if whole.logprobs is not None and window.logprobs and window.output:
                whole.logprobs += window.logprobs
            if window.finish_reason == "length":
                whole.finish_reason = "length"
        return whole


class Transcriber:
    """Windows of all recordings share batches. `max_tokens` holds for each window.

    A batch runs to its end before the next begins. Recordings end in the order they were added.
    """

    def __init__(
        self, decoder: SpeechDecoder, settings: EngineSettings, sampler: Sampler, halvings: int = 0
    ) -> None:
        self._decoder = decoder
        self._sampler = sampler
        default_size = 16 if decoder.placement.device.type == "cpu" else 64
        full_size = settings.max_sequences or default_size
        self._batch_size = max(1, full_size >> halvings)
        self.is_smallest = self._batch_size == 1
        self._recordings: deque[_Recording] = deque()
        self._waiting: deque[_Window] = deque()
        self._running: list[Sequence] = []
        self.prefill_tokens = 0
        self.embeddings = ActiveEmbeddings()

    @property
    def is_full(self) -> bool:
        if self._running:
            return True
        return max(len(self._waiting), len(self._recordings)) >= self._batch_size

    def add(
        self,
        name: bytes,
        prompt: Prompt,
        seed: bytes,
        embeddings: Mapping[ItemKey, Embeddings],
        rules: Rules | None = None,
    ) -> None:
        rules = rules or Rules(self._sampler.settings)
        tensors = embeddings[prompt.attended[0]]
        room = self._decoder.context_tokens - len(prompt.token_ids)
        windows = []
        encoded_windows = zip(tensors[EMBEDDINGS], tensors[STEADY].tolist(), strict=True)
        for number, (encoded, is_steady) in enumerate(encoded_windows):
            sequence = Sequence.under(rules, name, prompt, None, room, seed + number.to_bytes(4))
            windows.append(sequence)
            self._waiting.append(_Window(sequence, encoded, is_steady))
        whole_prompt = Prompt(prompt.token_ids * len(windows))
        whole = Sequence.under(rules, name, whole_prompt, None, room, b"")
        self._recordings.append(_Recording(whole, windows))

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """One token for each window of the batch. Returns the recordings that are complete."""
        if self._running:
            self._continue_batch()
        elif self._waiting:
            self._begin_batch()
        if _have_ended(self._running):
            self._running = []
        ended = []
        while self._recordings and _have_ended(self._recordings[0].windows):
            ended.append(self._recordings.popleft().joined())
        return ended

    def close(self) -> None:
        """It caches nothing."""

    def _begin_batch(self) -> None:
        size = min(len(self._waiting), self._batch_size)
        batch = [self._waiting.popleft() for _ in range(size)]
        self._running = [window.sequence for window in batch]
        start_tokens = self._running[0].prompt.token_ids
        logits, no_speech = self._decoder.begin(
            torch.stack([window.encoded for window in batch]), start_tokens
        )
        self.prefill_tokens += size * len(start_tokens)
        self._sample(logits)
        for window, probability in zip(batch, no_speech, strict=True):
            # The probability alone would drop short words, to which small models give up to 0.8.
            if window.is_steady and probability > NO_SPEECH:
                window.sequence.output = []
                window.sequence.finish_reason = "stop"

    def _continue_batch(self) -> None:
        kept = [row for row, sequence in enumerate(self._running) if not sequence.finish_reason]
        self._running = [self._running[row] for row in kept]
        last_tokens = [sequence.output[-1] for sequence in self._running]
        self._sample(self._decoder.advance(kept, last_tokens))

    def _sample(self, logits: Tensor) -> None:
        tokens = self._sampler(logits, self._running)
        for sequence, token in zip(self._running, tokens, strict=True):
            sequence.append(token, self._sampler.end_tokens)


def _have_ended(sequences: list[Sequence]) -> bool:
    return all(sequence.finish_reason for sequence in sequences)
