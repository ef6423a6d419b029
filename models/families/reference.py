"""Plain transformers, one row at a time: what `mmbatch verify` compares with."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mmbatch.models.inputs.processed import AUDIO_RATE, Video
from mmbatch.models.inputs.processor_settings import video_arguments
from mmbatch.models.inputs.template import template_arguments, with_fixed_date, without_template

TransformersMessages = list[dict[str, Any]]
"""Messages in transformers' form. A media part holds its decoded item under its type's name."""


class Reference:
    unused_inputs: tuple[str, ...] = ("token_type_ids",)

    def __init__(
        self,
        model: Any,
        processor: Any,
        settings: dict[str, Any],
        placeholders: dict[str, str] | None = None,
    ) -> None:
        self.model = model
        self.processor = processor
        self.settings = settings
        self.answer_text: Callable[[list[int]], str] = partial(
            processor.decode, skip_special_tokens=True
        )
        self._placeholders = placeholders or {}
        tokenizer = getattr(processor, "tokenizer", processor)
        self._template = processor.chat_template or tokenizer.chat_template or ""
        # A task's or a batch line's own, set before each row.
        self.template_options: dict[str, Any] = {}
        self.repetition_penalty: float | None = None

    def text(self, chat: TransformersMessages) -> str:
        if not self._template:
            return without_template(chat, self._placeholders)
        takes_parts = hasattr(self.processor, "tokenizer")  # a text model's template takes strings
        bare = []
        for message in chat:
            parts = [_without_media(part) for part in message["content"]]
            content = parts if takes_parts else "".join(part["text"] for part in parts)
            bare.append({**message, "content": content})
        arguments = template_arguments(chat, self.template_options)
        if "strftime_now" in self._template:  # any other is the processor's to choose
            arguments["chat_template"] = with_fixed_date(self._template)
        return str(self.processor.apply_chat_template(bare, tokenize=False, **arguments))

    def inputs(self, chat: TransformersMessages) -> Any:
        arguments: dict[str, Any] = {}
        images = media_of(chat, "image")
        if images:
            arguments["images"] = images
        videos = media_of(chat, "video")
        if videos:
            arguments |= self._video_arguments(videos)
        sounds = media_of(chat, "audio")
        if sounds:
            arguments |= {"audio": sounds, "sampling_rate": AUDIO_RATE}
        inputs = self.processor(
            **self._text_arguments(chat), return_tensors="pt", **arguments, **self.settings
        )
        tensors = {}
        for name, value in inputs.items():
            if name in self.unused_inputs or not hasattr(value, "to"):
                continue
            is_pixels = "pixel" in name and value.is_floating_point()
            tensors[name] = value.to(self.model.device, self.model.dtype if is_pixels else None)
        return tensors

    def answer(self, chat: TransformersMessages, max_tokens: int) -> tuple[str, int]:
        """The greedy answer, and the number of prompt tokens."""
        inputs = self.inputs(chat)
        length = inputs["input_ids"].shape[1]
        tokens = self.generate(inputs, max_tokens)
        return self.answer_text(tokens[0, length:].tolist()).strip(), length

    def generate(self, inputs: Any, max_tokens: int) -> Any:
        if self.repetition_penalty:
            inputs = {**inputs, "repetition_penalty": self.repetition_penalty}
        return self.model.generate(
            **inputs, max_new_tokens=max_tokens, do_sample=False, num_beams=1, use_cache=True
        )

    def _text_arguments(self, chat: TransformersMessages) -> dict[str, Any]:
        return {"text": self.text(chat), "add_special_tokens": not self._template}

    def _video_arguments(self, videos: list[Video]) -> dict[str, Any]:
        least = getattr(self.processor.video_processor, "temporal_patch_size", 1)
        frames = []
        metadata = []
        for video in videos:
            arguments = video_arguments(video, least)
            frames += arguments["videos"]
            metadata += arguments["video_metadata"]
        return {"videos": frames, "video_metadata": metadata, "do_sample_frames": False}


class PlainReference(Reference):
    """Of any model: it may lack a chat template, or be an encoder-decoder."""

    def __init__(
        self, model: Any, processor: Any, settings: dict[str, Any], placeholders: dict[str, str]
    ) -> None:
        super().__init__(model, processor, settings, placeholders)
        self._tokenizer = getattr(processor, "tokenizer", processor)
        if self._tokenizer is not processor:  # there, token types say which tokens are media
            self.unused_inputs = ("labels",)
            processor.chat_template = processor.chat_template or self._tokenizer.chat_template

    def answer(self, chat: TransformersMessages, max_tokens: int) -> tuple[str, int]:
        inputs = self.inputs(chat)
        length = inputs["input_ids"].shape[1] if "input_ids" in inputs else 1
        inputs |= {"no_repeat_ngram_size": 0, "min_length": 0, "forced_eos_token_id": None}
        # Models differ in whether they return their prompt, but each step has its scores.
        inputs |= {"return_dict_in_generate": True, "output_scores": True}
        output = self.generate(inputs, max_tokens)
        tokens = output.sequences[0, -len(output.scores) :]
        return self.answer_text(tokens.tolist()).strip(), length

    def _text_arguments(self, chat: TransformersMessages) -> dict[str, Any]:
        text = self.text(chat)
        if not text:
            return {}
        start = self._tokenizer.bos_token
        has_own = self._tokenizer is self.processor or bool(start and text.startswith(start))
        return {"text": text, "add_special_tokens": not (self.processor.chat_template and has_own)}


def parts_of(chat: TransformersMessages) -> list[dict[str, Any]]:
    return [part for message in chat for part in message["content"]]


def media_of(chat: TransformersMessages, modality: str) -> list[Any]:
    return [part[modality] for part in parts_of(chat) if part["type"] == modality]


def _without_media(part: dict[str, Any]) -> dict[str, Any]:
    return part if part["type"] == "text" else {"type": part["type"]}
