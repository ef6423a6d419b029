"""Whisper in plain transformers."""

from typing import Any

import torch

from mmbatch.models.families.base import Family
from mmbatch.models.families.reference import Reference, TransformersMessages, media_of
from mmbatch.models.families.whisper.language import language_votes, settled_language
from mmbatch.models.families.whisper.windows import is_steady, speech_windows
from mmbatch.models.inputs.processed import AUDIO_RATE, Samples


class WhisperReference(Reference):
    """It hears the same windows as mmbatch, because the feature extractor would cut at 30 s.

    It also settles their language in the same way.
    """

    def __init__(self, model: Any, family: Family, glossary: list[int], start_tokens: int) -> None:
        super().__init__(model, family.processor, {})
        self._prompt_tokens = len(glossary) + start_tokens
        self.settings = {}
        if start_tokens > 2:  # an English-only model's prompt names no language or task
            self.settings = {"task": "transcribe", **family.audio_settings}
            self.settings.pop("prompt", None)
        if glossary:
            self.settings["prompt_ids"] = torch.tensor(glossary, device=model.device)

    def answer(self, chat: TransformersMessages, max_tokens: int) -> tuple[str, int]:
        room = self.model.config.max_target_positions - self._prompt_tokens
        samples = media_of(chat, "audio")[0]
        windows = speech_windows(samples, self.processor.feature_extractor.n_samples)
        settings = dict(self.settings)
        if len(windows) > 1 and "task" in settings and "language" not in settings:
            settings["language"] = self._language(windows)
        texts = []
        for window in windows:
            tokens = self.generate({**self._inputs(window), **settings}, min(max_tokens, room))
            texts.append(self.processor.decode(tokens[0], skip_special_tokens=True))
        return "".join(texts).strip(), self._prompt_tokens * len(texts)

    def _inputs(self, window: Samples) -> Any:
        inputs = self.processor(window, sampling_rate=AUDIO_RATE, return_tensors="pt")
        return inputs.to(self.model.device, self.model.dtype)

    @torch.inference_mode()
    def _language(self, windows: list[Samples]) -> Any:
        generation = self.model.generation_config
        start = torch.tensor([[generation.decoder_start_token_id]], device=self.model.device)
        votes = []
        for window in [window for window in windows if not is_steady(window)] or windows:
            logits = self.model(**self._inputs(window), decoder_input_ids=start).logits
            votes.append(language_votes(logits[:, -1], generation))
        return self.processor.tokenizer.convert_ids_to_tokens(settled_language(votes, generation))
