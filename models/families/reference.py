"""Plain transformers, one row at a time: what `mmbatch verify` compares with."""

from typing import Any

from mmbatch.models.inputs.processed import AUDIO_RATE, Video
from mmbatch.models.inputs.processor_settings import video_arguments

TransformersMessages = list[dict[str, Any]]
"""Messages in transformers' form. A media part holds its decoded item under its type's name."""


class Reference:
    def __init__(self, model: Any, processor: Any, settings: dict[str, Any]) -> None:
        self.model, self.processor, self.settings = model, processor, settings

    def text(self, chat: TransformersMessages) -> str:
        if not hasattr(self.processor, "tokenizer"):  # a text model's template takes strings
            chat = [
                {**turn, "content": "".join(p["text"] for p in turn["content"])} for turn in chat
            ]
        bare = [
            {**turn, "content": [_without_media(part) for part in turn["content"]]}
            if isinstance(turn["content"], list)
            else turn
            for turn in chat
        ]
        return str(
            self.processor.apply_chat_template(bare, add_generation_prompt=True, tokenize=False)
        )

    def inputs(self, chat: TransformersMessages) -> Any:
        arguments: dict[str, Any] = {}
        if images := media_of(chat, "image"):
            arguments["images"] = images
        if videos := media_of(chat, "video"):
            arguments |= self._video_arguments(videos)
        if sounds := media_of(chat, "audio"):
            arguments |= {"audio": sounds, "sampling_rate": AUDIO_RATE}
        inputs = self.processor(
            text=self.text(chat),
            add_special_tokens=False,
            return_tensors="pt",
            **arguments,
            **self.settings,
        )
        return {
            name: value.to(
                self.model.device,
                self.model.dtype if "pixel" in name and value.is_floating_point() else None,
            )
            for name, value in inputs.items()
            if hasattr(value, "to") and name != "token_type_ids"
        }

    def answer(self, chat: TransformersMessages, max_tokens: int) -> tuple[str, int]:
        """The greedy answer, and the number of prompt tokens."""
        inputs = self.inputs(chat)
        length = inputs["input_ids"].shape[1]
        tokens = self.generate(inputs, max_tokens)
        return self.processor.decode(tokens[0, length:], skip_special_tokens=True).strip(), length

    def generate(self, inputs: Any, max_tokens: int) -> Any:
        return self.model.generate(
            **inputs, max_new_tokens=max_tokens, do_sample=False, num_beams=1, use_cache=True
        )

    def _video_arguments(self, videos: list[Video]) -> dict[str, Any]:
        least = getattr(self.processor.video_processor, "temporal_patch_size", 1)
        each = [video_arguments(video, least) for video in videos]
        joined = {name: [one[name][0] for one in each] for name in ("videos", "video_metadata")}
        return {**joined, "do_sample_frames": False}


def media_of(chat: TransformersMessages, modality: str) -> list[Any]:
    return [part[modality] for turn in chat for part in turn["content"] if part["type"] == modality]


def _without_media(part: dict[str, Any]) -> dict[str, Any]:
    return part if part["type"] == "text" else {"type": part["type"]}
