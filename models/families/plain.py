"""Any model that transformers loads, known only through its processor and configuration."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import normalizers
from torch import Tensor

from mmbatch.models.errors import JobError, RowError
from mmbatch.models.families import FAMILIES
from mmbatch.models.families.base import Encoder, Family
from mmbatch.models.families.plain_types import plain_type
from mmbatch.models.families.reference import PlainReference, Reference
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.chat import (
    BREAK,
    LITERAL_BREAK,
    SPLIT_TOKEN,
    ChatFormat,
    LaidOutItem,
    TemplateOptions,
)
from mmbatch.models.inputs.layout import PlacedItem, Prompt, embedding_places
from mmbatch.models.inputs.message import Message, items_of
from mmbatch.models.inputs.plain_chat import DecodedItem, PlainChat
from mmbatch.models.inputs.processed import AUDIO_RATE, Processed, Samples, Video
from mmbatch.models.inputs.processor_settings import GROUPS, video_arguments
from mmbatch.models.nn.files.layout import read_json
from mmbatch.models.nn.hooks import ModelInputs, decoder_arguments
from mmbatch.models.nn.packed import PackedDecoder

CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
UNSTATED_CONTEXT = 1 << 17
DEFAULT_FRAMES = 32
PARTS = {
    "image": ("image_processor",),
    "video": ("video_processor",),
    "audio": ("audio_processor", "feature_extractor"),
}


class PlainFamily(Family):
    """It builds a prompt from items' layouts, as the engine's families do, or a whole row at once.

    The first way is right only for some models, and must be proved for each.
    """

    def placeholders(self) -> dict[str, str]:
        spellings = {}
        for modality in self.modalities:
            token = getattr(self.processor, f"{modality}_token", None)
            if token:
                spellings[modality] = str(token)
        return spellings

    @cached_property
    def modalities(self) -> list[str]:
        """That the processor takes."""
        return [
            modality
            for modality, parts in PARTS.items()
            if any(getattr(self.processor, part, None) for part in parts)
        ]

    def check(self) -> None:
        if not hasattr(self.chat_tokenizer, "backend_tokenizer"):
            raise JobError("The model's tokenizer has no form for the `tokenizers` library.")
        super().check()

    def process(self, modality: str, media: Any) -> Processed:
        output = self._call_processor(
            self.placeholders()[modality],
            [DecodedItem(modality, media)],
            add_special_tokens=False,
            return_text_replacement_offsets=True,
        )
        (replaced,) = output["text_replacement_offsets"][0]
        inputs = _tensors(output)
        layout = self.lay_out(replaced["replacement"], self._embedding_id(modality, inputs))
        return Processed(modality, layout, {name: one.numpy() for name, one in inputs.items()})

    def prompt(
        self, messages: Sequence[Message[LaidOutItem]], options: TemplateOptions = None
    ) -> Prompt:
        for modality, count in Counter(item.modality for item in items_of(messages)).items():
            if count > 1 and not self.takes_several(modality):
                raise RowError(f"the model's processor takes one {modality} in a row, not {count}")
        prompt = self._chat_for(messages).prompt(messages, options)
        start = self.chat_tokenizer.decode(prompt.token_ids[:1])
        if not self.chat_template() or not self._adds_special_tokens(start):  # it has them
            return prompt
        before, after = self._special_tokens
        items = []
        for item in prompt.items:
            items.append(PlacedItem(item.key, tuple(run.shifted(len(before)) for run in item.runs)))
        token_ids = before + prompt.token_ids + after
        return dataclasses.replace(prompt, token_ids=token_ids, items=tuple(items))

    def takes_several(self, modality: str) -> bool:
        """Whether the processor takes a row with two such items."""
        if modality not in self._takes_several:
            item = DecodedItem(modality, drawn(modality))
            try:
                self.whole_row([Message("user", [item, item, "What is this?"])])
                self._takes_several[modality] = True
            except ValueError:
                self._takes_several[modality] = False
        return self._takes_several[modality]

    @cached_property
    def _takes_several(self) -> dict[str, bool]:
        return {}

    def whole_row(
        self, messages: Sequence[Message[DecodedItem]], options: TemplateOptions = None
    ) -> ModelInputs:
        """What the processor makes of a row's text and media together."""
        text = self._chat_for(messages).escaped_text(messages, options)
        if BREAK in text:
            self._check_stays_text(text)
        arguments = {}
        if text:
            arguments["add_special_tokens"] = self._adds_special_tokens(text)
        output = self._call_processor(text, items_of(messages), **arguments)
        if "labels" in output and self.config.is_encoder_decoder:
            raise RowError(
                'the model takes no text; give a prompt of only its column, as "{image}"'
            )
        output.pop("labels", None)
        return _tensors(output)

    def load_encoder(self, placement: Placement, modality: str) -> Encoder:
        raise JobError("Only transformers runs this model. Set `backend: transformers`.")

    def load_decoder(self, placement: Placement) -> PackedDecoder:
        raise JobError("Only transformers runs this model. Set `backend: transformers`.")

    def model_class_name(self) -> str:
        return plain_type(read_json(self.folder / "config.json")).auto_class

    def reference(self, placement: Placement) -> Reference:
        return self.reference_of(self.plain_model(placement), PlainReference)

    @cached_property
    def text_token(self) -> int:
        """Any token of plain text. A model's own padding may lie outside its vocabulary."""
        return int(self.tokenizer.encode("a", add_special_tokens=False)[0])

    def video_defaults(self) -> tuple[float, int]:
        if self._native:
            return self._native.video_defaults()
        part = getattr(self.processor, "video_processor", None)
        return getattr(part, "fps", None) or 2.0, getattr(part, "num_frames", 0) or DEFAULT_FRAMES

    def answer_text(self, token_ids: Sequence[int]) -> str:
        if self._native:
            return self._native.answer_text(token_ids)
        return super().answer_text(token_ids)

    def check_adapter(self) -> None:
        """It is checked against transformers' own layers, when they are loaded."""

    @cached_property
    def _native(self) -> Family | None:
        """The back end must change neither which frames are seen nor which tags are kept."""
        entry = FAMILIES.get(self.config.model_type)
        return entry.family_class()(self.folder, self._processor_settings) if entry else None

    def chat_template(self) -> str | None:
        for owner in (self.processor, self.chat_tokenizer):
            template = getattr(owner, "chat_template", None)
            if isinstance(template, dict):
                template = template.get("default")
            if template:
                return str(template)
        return None

    def chat_format(self, template: str | None) -> ChatFormat:
        return PlainChat(self.chat_tokenizer, template, self.placeholders(), self.context_tokens)

    @cached_property
    def processor(self) -> Any:
        processor = transformers.AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)
        tokenizer = getattr(processor, "tokenizer", processor)
        if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            raise JobError("The model's files hold no tokenizer.")
        return processor

    @property
    def context_tokens(self) -> int:
        for config in (self.config.get_text_config(), self.config):
            for name in CONTEXT_NAMES:
                length = getattr(config, name, None)
                if length and length > 0:
                    return int(length)
        return UNSTATED_CONTEXT

    @property
    def end_tokens(self) -> frozenset[int]:
        return super().end_tokens or frozenset({self.tokenizer.eos_token_id} - {None})

    def _chat_for(self, messages: Sequence[Message[Any]]) -> PlainChat:
        has_video = any(item.modality == "video" for item in items_of(messages))
        chat = self._video_chat if has_video else self.chat
        assert isinstance(chat, PlainChat)
        return chat

    @cached_property
    def _video_chat(self) -> ChatFormat:
        """SmolVLM's published template drops videos, so its processor swaps in another."""
        if self.config.model_type != "smolvlm":
            return self.chat
        from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

        return self.chat_format(DEFAULT_CHAT_TEMPLATE)

    def _adds_special_tokens(self, text: str) -> bool:
        """As in transformers: a tokenizer's template writes them, and a processor's may not."""
        if not self.chat_template():
            return True
        start = self.chat_tokenizer.bos_token
        return bool(self.modalities) and not (start and text.startswith(start))

    @cached_property
    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """Those that the tokenizer puts before a text, and after it."""
        encoding = self.chat_tokenizer("a", return_special_tokens_mask=True)
        own = np.flatnonzero(np.array(encoding["special_tokens_mask"]) == 0)
        return encoding["input_ids"][: own[0]], encoding["input_ids"][own[-1] + 1 :]

    def _embedding_id(self, modality: str, inputs: ModelInputs) -> int:
        for name in (modality, "image"):  # some models spell a clip with the token for images
            token = getattr(self.config, f"{name}_token_id", None)
            if token is not None and token in inputs["input_ids"]:
                return int(token)
        raise RowError(f"the processor gave the {modality} no tokens for its embeddings")

    def _call_processor(self, text: str, items: Sequence[DecodedItem], **arguments: Any) -> Any:
        for modality, settings in self.settings.items():
            if settings:
                arguments[GROUPS[modality]] = dict(settings)
        for item in items:
            if item.modality not in self.modalities:
                raise RowError(f"the model's processor takes no {item.modality}")
            if item.modality == "image":
                arguments.setdefault("images", []).append(item.media)
            elif item.modality == "video":
                self._add_video(item.media, arguments)
            else:
                samples = item.media[:]
                self._check_heard_whole(samples)
                arguments.setdefault("audio", []).append(samples)
                arguments["sampling_rate"] = AUDIO_RATE
        if text:
            arguments["text"] = text
        return self._escaping_processor(**arguments, return_tensors="pt")

    def _add_video(self, video: Any, arguments: dict[str, Any]) -> None:
        least_frames = getattr(self.processor.video_processor, "temporal_patch_size", 1)
        own = video_arguments(video, least_frames)
        for name in ("videos", "video_metadata"):
            arguments.setdefault(name, []).extend(own[name])
        arguments["do_sample_frames"] = False

    def _check_heard_whole(self, samples: Samples) -> None:
        """Some processors silently drop what lies past their window. Then another end is lost."""
        part = getattr(self.processor, "feature_extractor", None)
        window = getattr(part, "n_samples", None) or getattr(part, "max_length", None) or 0
        if len(samples) <= (window or 20 * AUDIO_RATE):
            return
        tail = min(len(samples) - window, AUDIO_RATE)
        changed = samples.copy()
        changed[-tail:] += np.random.default_rng(0).uniform(-0.5, 0.5, tail)
        features = []
        for recording in (samples, changed):
            arguments: dict[str, Any] = {"audio": [recording], "sampling_rate": AUDIO_RATE}
            if "audio" in self.placeholders():
                arguments["text"] = self.placeholders()["audio"]
            features.append(_tensors(self.processor(**arguments, return_tensors="pt")))
        if all(map(torch.equal, features[0].values(), features[1].values())):
            limit = f"{window / AUDIO_RATE:g} s" if window else "its window"
            raise RowError(
                f"the recording lasts {len(samples) / AUDIO_RATE:.1f} s, and the model's processor "
                f"would drop all after {limit}; cut it into parts"
            )

    @cached_property
    def _escaping_processor(self) -> Any:
        """Its tokenizer drops the escapes in users' text once it has found the control tokens."""
        processor = transformers.AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)
        backend = getattr(processor, "tokenizer", processor).backend_tokenizer
        steps = [normalizers.Replace(SPLIT_TOKEN, ""), normalizers.Replace(LITERAL_BREAK, BREAK)]
        if backend.normalizer:
            steps.append(backend.normalizer)
        backend.normalizer = normalizers.Sequence(steps)
        return processor

    def _check_stays_text(self, escaped: str) -> None:
        """A `normalized` token is looked for after the escapes are gone."""
        for token in self.chat_tokenizer.added_tokens_decoder.values():
            spelling = token.content
            if token.normalized and spelling[0] + SPLIT_TOKEN + spelling[1:] in escaped:
                raise RowError(
                    f"the text holds {spelling}, which this model's tokenizer can't take as text"
                )


def drawn(modality: str, seed: int = 0) -> Any:
    """A wide picture takes few tiles."""
    random = np.random.default_rng(seed)
    if modality == "audio":
        return random.uniform(-0.5, 0.5, AUDIO_RATE).astype(np.float32)
    frames = random.integers(0, 256, (4, 64, 192, 3), np.uint8)
    if modality == "image":
        return Image.fromarray(frames[0])
    return Video(frames, [0.0, 1.0, 2.0, 3.0], 4.0)


def inputs_of(item: Processed) -> ModelInputs:
    return {name: torch.from_numpy(array.copy()) for name, array in item.arrays.items()}


def item_embeddings(model: Any, item: Processed) -> Tensor:
    """The model calls its own `get_image_features` or the like, and shapes what that gives."""
    inputs = inputs_of(item)
    embedding_id = item.layout.token_ids[embedding_places(item.layout.runs)[0]]
    embeddings: Tensor = decoder_arguments(model, inputs)["inputs_embeds"][0]
    return embeddings[inputs["input_ids"][0] == embedding_id]


def _tensors(output: Any) -> ModelInputs:
    return {name: value for name, value in output.items() if isinstance(value, Tensor)}
