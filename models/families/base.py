"""What a family adapter provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.dataclasses import validate_typed_dict
from torch import Tensor

from mmbatch.models.chat import ChatFormat
from mmbatch.models.decoder import Decoder
from mmbatch.models.errors import JobError, cause_of, suggest
from mmbatch.models.hardware import Placement
from mmbatch.models.layout import ItemLayout, find_runs
from mmbatch.models.processed import Processed

Encoder = Callable[[Sequence[Processed]], list[Tensor]]
"""Gives each item's embeddings as [rows, features], in the order of its runs."""

PROCESSOR_PARTS = {"image": ("image_processor", "images_kwargs")}


class Family(ABC):
    """How to process, lay out and encode one family's items. Every part loads on first use."""

    def __init__(self, folder: Path, processor_settings: dict[str, Any]) -> None:
        self.folder = folder
        self._processor_settings = processor_settings

    @abstractmethod
    def load_chat(self) -> ChatFormat: ...

    @abstractmethod
    def process(self, modality: str, media: Any) -> Processed:
        """Turn one decoded item into the encoder's input and the item's layout."""

    @abstractmethod
    def load_encoder(self, placement: Placement) -> Encoder: ...

    @abstractmethod
    def load_decoder(self, placement: Placement) -> Decoder: ...

    @cached_property
    def config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def processor(self) -> Any:
        return transformers.AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def chat(self) -> ChatFormat:
        return self.load_chat()

    @property
    def context_tokens(self) -> int:
        return int(self.config.get_text_config().max_position_embeddings)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        if (self.folder / "generation_config.json").exists():
            generation = transformers.GenerationConfig.from_pretrained(self.folder)
        else:
            generation = transformers.GenerationConfig.from_model_config(self.config)
        ends = generation.eos_token_id
        return frozenset([ends] if isinstance(ends, int) else ends or [])

    @cached_property
    def settings(self) -> dict[str, dict[str, Any]]:
        """The job's `processor` settings by modality. Unknown or ill-typed ones are refused."""
        given = self._processor_settings
        by_modality, known = {}, set()
        for modality, (attribute, group) in PROCESSOR_PARTS.items():
            schema = getattr(self.processor, attribute).valid_kwargs
            names = set(schema.__annotations__)
            known |= {group, *names}
            own = {name: given[name] for name in given if name in names} | given.get(group, {})
            try:
                validate_typed_dict(schema, own)
            except Exception as error:
                raise JobError(f"A `processor` setting is wrong. {cause_of(error)}") from error
            by_modality[modality] = own
        for name in given:
            if name not in known:
                raise JobError(f"The model's processor has no '{name}'. {suggest(name, known)}")
        return by_modality

    def setting(self, modality: str, name: str) -> Any:
        """A processor setting: the job's, or else the model's."""
        part = getattr(self.processor, PROCESSOR_PARTS[modality][0])
        return self.settings[modality].get(name, getattr(part, name))

    def lay_out(self, expansion: str, embedding_id: int) -> ItemLayout:
        """The layout of the text that the processor puts in place of an item."""
        before, token_ids, after = self.chat.cut_item(expansion)
        wrappers = self.chat.control_ids - {embedding_id}
        return ItemLayout(
            tuple(token_ids), find_runs(token_ids, embedding_id, wrappers), before, after
        )
