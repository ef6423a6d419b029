"""Whisper in plain transformers."""

from typing import Any

from mmbatch.models.families.base import Family
from mmbatch.models.families.reference import Reference, TransformersMessages, media_of
from mmbatch.models.families.whisper.windows import speech_windows
from mmbatch.models.inputs.processed import AUDIO_RATE


class WhisperReference(Reference):
    """It hears the same windows as mmbatch, because the feature extractor would cut at 30 s."""

    def __init__(self, model: Any, family: Family, prompt_tokens: int) -> None:
        super().__init__(model, family.processor, {})
        self._prompt_tokens = prompt_tokens
        if prompt_tokens > 2:  # an English-only model's prompt names no language or task
            self.settings = {"task": "transcribe", **family.audio_settings}

    def answer(self, chat: TransformersMessages, max_tokens: int) -> tuple[str, int]:
        room = self.model.config.max_target_positions - self._prompt_tokens
        samples = media_of(chat, "audio")[0]
        texts = []
        for window in speech_windows(samples, self.processor.feature_extractor.n_samples):
            inputs = self.processor(window, sampling_rate=AUDIO_RATE, return_tensors="pt")
            inputs = inputs.to(self.model.device, self.model.dtype)
            tokens = self.generate({**inputs, **self.settings}, min(max_tokens, room))
            texts.append(self.processor.decode(tokens[0], skip_special_tokens=True))
        return "".join(texts).strip(), self._prompt_tokens * len(texts)
