"""Plain transformers, one row at a time: what `mmbatch verify` compares with."""

from pathlib import Path
from typing import Any

import transformers

from mmbatch.models.hardware import Placement


class Reference:
    def __init__(
        self, folder: Path, processor_settings: dict[str, Any], placement: Placement
    ) -> None:
        self._settings, self._placement = processor_settings, placement
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=placement.dtype
        ).to(placement.device)

    def inputs(self, chat: list[dict[str, Any]]) -> Any:
        images = [part["image"] for turn in chat for part in turn["content"] if "image" in part]
        return self.processor(
            text=self.processor.apply_chat_template(chat, add_generation_prompt=True),
            images=images or None,
            return_tensors="pt",
            **self._settings,
        ).to(self._placement.device, self._placement.dtype)

    def answer(self, chat: list[dict[str, Any]], max_tokens: int) -> tuple[str, int]:
        """The greedy answer, and the number of prompt tokens."""
        inputs = self.inputs(chat)
        length = inputs["input_ids"].shape[1]
        tokens = self.model.generate(
            **inputs, max_new_tokens=max_tokens, do_sample=False, use_cache=True
        )
        return self.processor.decode(tokens[0, length:], skip_special_tokens=True).strip(), length
