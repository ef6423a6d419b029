"""The engine's counterpart for speech models, which share no prefix: batches of windows."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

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

NO_SPEECH = 0.6


@dataclass(eq=False)
class _Recording:
    whole: Sequence
    windows: list[Sequence]


class Transcriber:
    """Windows of all recordings share batches. `max_tokens` holds for each window."""

    def __init__(
        self, decoder: SpeechDecoder, settings: EngineSettings, sampler: Sampler, halvings: int = 0
    ) -> None:
        self._decoder, self._sampler = decoder, sampler
        full_size = settings.max_sequences or (16 if decoder.placement.device.type == "cpu" else 64)
        self._batch_size = max(1, full_size >> halvings)
        self.is_smallest = self._batch_size == 1
        self._recordings: deque[_Recording] = deque()
        self._waiting: deque[tuple[Sequence, Tensor, bool]] = deque()
        self._running: list[Sequence] = []
        self.prefill_tokens = 0
        self.embeddings = ActiveEmbeddings()

    @property
    def is_full(self) -> bool:
        return (
            bool(self._running)
            or max(len(self._waiting), len(self._recordings)) >= self._batch_size
        )

    def add(
        self,
        name: bytes,
        prompt: Prompt,
        seed: bytes,
        embeddings: Mapping[ItemKey, Embeddings],
        rules: Rules | None = None,
    ) -> None:
        stored, rules = embeddings[prompt.attended[0]], rules or Rules(self._sampler.settings)
        encoded, room = stored[EMBEDDINGS], self._decoder.context_tokens - len(prompt.token_ids)
        windows = [
            Sequence.under(rules, name, prompt, None, room, seed + n.to_bytes(4))
            for n in range(len(encoded))
        ]
        self._waiting.extend(zip(windows, encoded, stored[STEADY].tolist(), strict=True))
        whole = Sequence.under(
            rules, name, Prompt(prompt.token_ids * len(windows)), None, room, b""
        )
        self._recordings.append(_Recording(whole, windows))

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        """One token for each window of the batch. Returns the recordings that are complete."""
        if self._running:
            kept = [place for place, window in enumerate(self._running) if not window.finish_reason]
            self._running = [self._running[place] for place in kept]
            self._extend(
                self._decoder.advance(kept, [window.output[-1] for window in self._running])
            )
        elif self._waiting:
            self._begin()
        if all(window.finish_reason for window in self._running):
            self._running = []
        ended = []
        while self._recordings and all(
            window.finish_reason for window in self._recordings[0].windows
        ):
            ended.append(_joined(self._recordings.popleft()))
        return ended

    def close(self) -> None:
        """It caches nothing."""

    def _begin(self) -> None:
        batch = [self._waiting.popleft() for _ in range(min(len(self._waiting), self._batch_size))]
        self._running = [window for window, _, _ in batch]
        start_tokens = self._running[0].prompt.token_ids
        logits, no_speech = self._decoder.begin(
            torch.stack([rows for _, rows, _ in batch]), start_tokens
        )
        self.prefill_tokens += len(batch) * len(start_tokens)
        self._extend(logits)
        for (window, _, steady), belief in zip(batch, no_speech, strict=True):
            # The belief alone would drop short words, to which small models give up to 0.8.
            if steady and belief > NO_SPEECH:
                window.output, window.finish_reason = [], "stop"

    def _extend(self, logits: Tensor) -> None:
        for window, token in zip(self._running, self._sampler(logits, self._running), strict=True):
            window.append(token, self._sampler.end_tokens)


def _joined(recording: _Recording) -> Sequence:
    whole = recording.whole
    whole.output = [token for window in recording.windows for token in window.output]
    for window in recording.windows:
        if whole.logprobs is not None and window.logprobs and window.output:
            whole.logprobs += window.logprobs
    whole.finish_reason = (
        "length" if any(one.finish_reason == "length" for one in recording.windows) else "stop"
    )
    return whole
