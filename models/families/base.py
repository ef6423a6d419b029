"""What a model family provides."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from PIL import ImageOps
from torch import Tensor

from mmbatch.models.families.memo import Memo
from mmbatch.models.families.memo.config import config_record, remembered_config
from mmbatch.models.families.memo.tokenizer import RememberedTokenizer, tokenizer_record
from mmbatch.models.families.reference import Reference
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.chat import ChatFormat, LaidOutItem, TemplateOptions
from mmbatch.models.inputs.layout import ItemLayout, Prompt, find_runs
from mmbatch.models.inputs.message import Message
from mmbatch.models.inputs.processed import Processed
from mmbatch.models.inputs.processor_settings import settings_by_modality, within_pixels
from mmbatch.models.nn.decoder import context_tokens
from mmbatch.models.nn.packed import PackedDecoder
from mmbatch.models.nn.weights import Weights
from mmbatch.models.nn.whisper.decoder import SpeechDecoder

THINNEST = (200, 40)  # ratios of an image's sides that the processors of Qwen and Phi-4 take
EMBEDDINGS = "embeddings"
SIDE_INPUT = "input."  # begins the name of a tensor in an entry that holds no encoder rows
Embeddings = dict[str, Tensor]
"""An item's encoder rows, in the order of its runs, under `EMBEDDINGS`. A prompt whose adapter
needs other rows finds them under the adapter's name."""

Encoder = Callable[[Sequence[Processed]], list[Embeddings]]
Value = TypeVar("Value")


class Family(ABC):
    """How to process, lay out and encode one family's items. Every part loads on first use.

    With a `memo`, the configurations and tokenizers are stand-ins for transformers' own, and only
    a new item loads the processor. That is why transformers is imported inside methods.
    """

    plain_class: ClassVar[str] = "AutoModelForImageTextToText"
    head_name: ClassVar[str] = "lm_head"

    def __init__(
        self,
        folder: Path,
        processor: dict[str, Any],
        audio: dict[str, Any] | None = None,
        *,
        adapter: Path | None = None,
    ) -> None:
        """`processor` and `audio` are the job's settings of those names. `adapter` is a folder."""
        self.folder = folder
        self.adapter = adapter
        self._processor_settings = processor
        self.audio_settings = audio or {}
        self.max_pixels: int | None = None  # the job's, for images
        self.memo: Memo | None = None

    @abstractmethod
    def placeholders(self) -> dict[str, str]:
        """The text that the chat template writes for an item of each modality."""

    @abstractmethod
    def process(self, modality: str, media: Any) -> Processed:
        """Turn a Pillow image, a `Video` or `Samples` into the encoder's input and a layout."""

    @abstractmethod
    def load_encoder(self, placement: Placement, modality: str) -> Encoder:
        """The encoder of "audio", or that of "image", which also takes video."""

    @abstractmethod
    def load_decoder(self, placement: Placement) -> PackedDecoder | SpeechDecoder: ...

    def check(self) -> None:
        """Refuse the job's settings, or the model's files, before any work."""
        self.check_processor_once()
        _ = self.chat
        self.check_adapter()

    def check_template_variables(self, variables: dict[str, Any]) -> None:
        self.chat.check_variables(variables)

    def check_processor_once(self) -> None:
        """Settings that have passed need no processor. Wrong ones are refused each time."""
        self.recall(f"check {self._processor_settings!r} {self.max_pixels}", self.check_processor)

    def check_processor(self) -> None:
        _ = self.settings

    def recall(self, name: str, compute: Callable[[], Value]) -> Value:
        """`name` must hold whatever the value depends on, beside the model's files."""
        return self.memo.recall(name, compute) if self.memo else compute()

    def check_adapter(self) -> None:
        if self.adapter:
            self.weights(Placement(torch.device("cpu"), torch.float32))

    def weights(self, placement: Placement) -> Weights:
        """With the job's adapter merged in."""
        weights = Weights(self.folder, placement, self.native_name)
        if self.adapter:
            tied = self.config.tie_word_embeddings
            weights.merge_adapter(self.adapter, self.head_name, tied=tied)
        return weights

    def native_name(self, stored_name: str) -> str:
        """The name by which this family asks for a tensor."""
        return stored_name

    def answer_text(self, token_ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=True))

    def layout_settings(self) -> list[Any]:
        """All that the tokenizer, the template and the processor add to an item's entry."""
        tokenizer = json.loads(self.chat_tokenizer.backend_tokenizer.to_str())
        parts = ("model", "added_tokens", "normalizer", "pre_tokenizer")
        processor = json.loads(self.processor.to_json_string())
        return [self.placeholders(), processor, *(tokenizer[part] for part in parts)]

    def process_any(self, modality: str, media: Any) -> Processed:
        """Like `process`. An image that is too thin for the processor gets white margins."""
        if modality != "image":
            return self.process(modality, media)
        for ratio in THINNEST:
            if max(media.size) > ratio * min(media.size):
                with suppress(ValueError):
                    return self.process(modality, media)
                shortest = math.ceil(max(media.size) / ratio)
                size = (max(media.width, shortest), max(media.height, shortest))
                media = ImageOps.pad(media, size, color="white")
        return self.process(modality, media)

    def prompt(
        self, messages: Sequence[Message[LaidOutItem]], options: TemplateOptions = None
    ) -> Prompt:
        return self.chat.prompt(messages, options)

    def video_defaults(self) -> tuple[float, int]:
        """Frames a second, and the most frames."""
        return 2.0, 64

    @property
    def first_timestamp_token(self) -> int | None:
        """From here on, tokens are times and not text."""
        return None

    def context_seconds(self) -> float:
        """The longest recording that could fit in a prompt."""
        return math.inf

    def chat_template(self) -> str | None:
        template: str | None = self.processor.chat_template
        return template or self._processors_tokenizer().chat_template

    def reference(self, placement: Placement) -> Reference:
        """The same model in plain transformers."""
        return self.reference_of(self.plain_model(placement), Reference)

    def reference_of(self, model: Any, reference_class: type[Reference]) -> Reference:
        settings = within_pixels(self._processor_settings, self.processor, self.max_pixels)
        reference = reference_class(model, self.processor, settings, self.placeholders())
        reference.answer_text = self.answer_text
        return reference

    def model_class_name(self) -> str:
        """Of the class in transformers that loads it."""
        return self.plain_class

    def plain_model(self, placement: Placement) -> Any:
        import transformers

        from mmbatch.models.nn.pretrained import load_pretrained

        model_class = getattr(transformers, self.model_class_name())
        return load_pretrained(model_class, self.folder, self.adapter, placement)

    @cached_property
    def config(self) -> Any:
        return self._light_config("config", lambda: self.original_config)

    @cached_property
    def original_config(self) -> Any:
        """transformers' own object, which its modules need."""
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def tokenizer(self) -> Any:
        """Loaded alone, it spares the model's process the processor's imports."""
        return self._light_tokenizer("tokenizer", lambda: self.original_tokenizer)

    @cached_property
    def original_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def chat_tokenizer(self) -> Any:
        """The processor's, which may have added tokens of its own."""
        return self._light_tokenizer("chat tokenizer", self._processors_tokenizer)

    @cached_property
    def chat(self) -> ChatFormat:
        return self.chat_format(self.recall("chat template", self.chat_template))

    def chat_format(self, template: str | None) -> ChatFormat:
        placeholders = self.recall("placeholders", self.placeholders)
        return ChatFormat(self.chat_tokenizer, template, placeholders, self.context_tokens)

    @property
    def context_tokens(self) -> int:
        return context_tokens(self.config.get_text_config())

    @cached_property
    def generation(self) -> Any:
        return self._light_config("generation", lambda: self._original_generation)

    @cached_property
    def _original_generation(self) -> Any:
        from transformers import GenerationConfig

        if (self.folder / "generation_config.json").exists():
            return GenerationConfig.from_pretrained(self.folder)
        return GenerationConfig.from_model_config(self.original_config)

    @property
    def end_tokens(self) -> frozenset[int]:
        ends = self.generation.eos_token_id
        if isinstance(ends, int):
            return frozenset([ends])
        return frozenset(ends or [])

    @cached_property
    def settings(self) -> dict[str, dict[str, Any]]:
        given = within_pixels(self._processor_settings, self.processor, self.max_pixels)
        return settings_by_modality(given, self.processor)

    def setting(self, modality: str, name: str) -> Any:
        """A processor setting: the job's, or else the model's."""
        part = getattr(self.processor, f"{modality}_processor")
        return self.settings[modality].get(name, getattr(part, name))

    def lay_out(self, expansion: str, embedding_id: int) -> ItemLayout:
        """The layout of the text that the processor puts in place of an item."""
        before, token_ids, after = self.chat.cut_item(expansion)
        runs = find_runs(token_ids, embedding_id, self.chat.control_ids - {embedding_id})
        return ItemLayout(tuple(token_ids), runs, before, after)

    def _processors_tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    def _light_config(self, name: str, original: Callable[[], Any]) -> Any:
        if not self.memo:
            return original()
        record = self.memo.recall(name, lambda: config_record(original()))
        return remembered_config(record, original)

    def _light_tokenizer(self, name: str, original: Callable[[], Any]) -> Any:
        record = self.memo and self.memo.recall(name, lambda: tokenizer_record(original()))
        return RememberedTokenizer(record) if record else original()
