"""Whisper: audio is no part of the prompt. The decoder attends to each window's encoding."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmbatch.models.errors import JobError, RowError, suggest
from mmbatch.models.families.base import EMBEDDINGS, Embeddings, Encoder, Family
from mmbatch.models.families.reference import Reference
from mmbatch.models.families.whisper.reference import WhisperReference
from mmbatch.models.families.whisper.windows import is_steady, stream_speech_windows
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.chat import LaidOutItem, TemplateOptions
from mmbatch.models.inputs.layout import ItemLayout, Prompt
from mmbatch.models.inputs.message import Message, items_of
from mmbatch.models.inputs.pixels import joined_on_device
from mmbatch.models.inputs.processed import AUDIO_RATE, WINDOW_TIMES, Processed, Samples
from mmbatch.models.inputs.spool import gathered
from mmbatch.models.kernels.per_core import map_groups
from mmbatch.models.nn.whisper.decoder import SpeechDecoder
from mmbatch.models.nn.whisper.encoder import SpeechEncoder

STEADY = "steady"
"""Stored beside the embeddings: for each window, whether its level hardly changes."""


def is_stored_by_window(tensors: Embeddings) -> bool:
    """A long recording's own entry has only its flags. Each window has another."""
    return len(tensors[EMBEDDINGS]) < len(tensors.get(STEADY, ()))


class Whisper(Family):
    plain_class = "WhisperForConditionalGeneration"
    head_name = "proj_out"

    def placeholders(self) -> dict[str, str]:
        return {}

    def check(self) -> None:
        self.check_processor_once()
        _ = self.start_tokens, self.glossary_tokens
        self.check_adapter()

    @property
    def context_tokens(self) -> int:
        return int(self.config.max_target_positions)

    @property
    def first_timestamp_token(self) -> int:
        return int(self.generation.no_timestamps_token_id) + 1

    @cached_property
    def glossary_tokens(self) -> list[int]:
        """They stand before the start tokens, as if they were the text of the window before."""
        glossary = self.audio_settings.get("prompt")
        if not glossary:
            return []
        tokens = [self.tokenizer.get_added_vocab()["<|startofprev|>"]]
        for piece in re.split(r"(?<=<)(?=\|)", f" {glossary}"):  # so that "<|en|>" stays text
            tokens += self.tokenizer.encode(piece, add_special_tokens=False)
        most = self.context_tokens // 2 - 1
        if len(tokens) - 1 > most:
            raise JobError(
                f"`audio.prompt` has {len(tokens) - 1} tokens, and this model takes {most}. "
                "Shorten it."
            )
        return tokens

    @cached_property
    def start_tokens(self) -> list[int]:
        """Without a language, its place holds the first token again until it is detected."""
        by_name = self.recall("language codes", _language_codes)
        generation = self.generation
        start = generation.decoder_start_token_id
        language = self.audio_settings.get("language", "").lower()
        code = by_name.get(language, language)
        task = self.audio_settings.get("task", "transcribe")
        ending = [generation.no_timestamps_token_id]
        if self.audio_settings.get("timestamps"):
            if self.first_timestamp_token >= self.config.vocab_size:
                raise JobError("This Whisper model has no timestamps. Remove `audio.timestamps`.")
            ending = []
        if not getattr(generation, "is_multilingual", hasattr(generation, "lang_to_id")):
            if code not in ("", "en") or task != "transcribe":
                raise JobError(
                    "This Whisper model only transcribes English. Remove `audio.language` and "
                    "`audio.task`."
                )
            return [start, *ending]
        codes = {token.strip("<|>"): number for token, number in generation.lang_to_id.items()}
        if code and code not in codes:
            known = [*codes, *(name for name, short in by_name.items() if short in codes)]
            raise JobError(f"The model knows no language '{language}'. {suggest(language, known)}")
        return [start, codes.get(code, start), generation.task_to_id[task], *ending]

    def prompt(
        self, messages: Sequence[Message[LaidOutItem]], options: TemplateOptions = None
    ) -> Prompt:
        items = items_of(messages)
        if len(items) != 1:
            raise RowError(f"Whisper takes one recording in a row, not {len(items)}")
        return Prompt(self.glossary_tokens + self.start_tokens, attended=(items[0].key,))

    def process(self, modality: str, media: Any) -> Processed:
        extractor = self.processor.feature_extractor
        is_timed = bool(self.audio_settings.get("timestamps"))
        steady = []
        times = []

        def features() -> Iterator[NDArray[np.float32]]:
            yield np.empty((0, extractor.feature_size, extractor.nb_max_frames), np.float32)
            for window in stream_speech_windows(
                media, extractor.n_samples, for_timestamps=is_timed
            ):
                steady.append(is_steady(window.samples))
                times.append(window.times)
                yield _features(extractor, window.samples)[None].astype(np.float32)

        arrays = {"features": gathered(features()), STEADY: np.array(steady, bool)}
        if is_timed:
            arrays[WINDOW_TIMES] = np.array(times, np.float64).reshape(-1, 2)
        return Processed(modality, ItemLayout((), ()), arrays, len(steady))

    def load_encoder(self, placement: Placement, modality: str) -> Encoder:
        weights = self.weights(placement).under("model.encoder")
        shape = self.config.max_source_positions, self.config.d_model
        return partial(_encode, SpeechEncoder(self.config, weights), placement, shape)

    def load_decoder(self, placement: Placement) -> SpeechDecoder:
        return SpeechDecoder(self.config, self.generation, self.weights(placement))

    def reference(self, placement: Placement) -> Reference:
        return WhisperReference(
            self.plain_model(placement), self, self.glossary_tokens, len(self.start_tokens)
        )


def _language_codes() -> dict[str, str]:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    return dict(TO_LANGUAGE_CODE)


def _features(extractor: Any, window: Samples) -> NDArray[np.float32]:
    """All frames of the padding are equal, so only the first few are computed."""
    length = min(len(window) + 3 * extractor.n_fft, extractor.n_samples)
    heard = extractor(window, sampling_rate=AUDIO_RATE, max_length=length, return_tensors="np")
    frames = heard["input_features"][0]
    return np.pad(frames, ((0, 0), (0, extractor.nb_max_frames - frames.shape[1])), "edge")


def _encode(
    encoder: SpeechEncoder, placement: Placement, shape: tuple[int, int], items: Sequence[Processed]
) -> list[Embeddings]:
    """An item's embeddings are [windows, positions, features]. Silence has no windows."""

    def encode(group: list[NDArray[np.float32]]) -> Tensor:
        return encoder(joined_on_device(group, placement.device).to(placement.dtype))

    features = [window[None] for item in items for window in item.arrays["features"][:]]
    group_size = 1 if placement.device.type == "cpu" else 16
    groups = [features[start : start + group_size] for start in range(0, len(features), group_size)]
    nothing = torch.empty((0, *shape), dtype=placement.dtype, device=placement.device)
    encoded = torch.cat([nothing, *map_groups(encode, groups, placement)])
    per_item = encoded.split([len(item.arrays[STEADY]) for item in items])
    entries = []
    for item, windows in zip(items, per_item, strict=True):
        notes = item.arrays.keys() & {STEADY, WINDOW_TIMES}
        entries.append(
            {EMBEDDINGS: windows} | {name: torch.tensor(item.arrays[name]) for name in notes}
        )
    return entries
