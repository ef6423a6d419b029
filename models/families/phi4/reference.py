"""Phi-4 in plain transformers, which switches no adapter, and errs past LongRoPE's limit."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.families.base import Family
from mmbatch.models.families.reference import Reference, TransformersMessages, parts_of
from mmbatch.models.nn.lora import Adapter


def adapter_for(modalities: set[str]) -> str:
    if "image" in modalities:
        return "vision"
    if "audio" in modalities:
        return "speech"
    return ""


def see_whole_crops(model: Any) -> None:
    """transformers marks the vision layers as causal. Its SDPA obeys that wherever an image has
    no padding to mask, though its eager attention never does.
    """
    for layer in model.embed_tokens_extend.image_embed.img_processor.encoder.layers:
        layer.self_attn.is_causal = False


class Phi4Reference(Reference):
    """Hooks add the row's LoRA, and every token comes from a full forward pass."""

    def __init__(
        self, family: Family, model: Any, head: Tensor | None, adapters: dict[str, Adapter]
    ) -> None:
        super().__init__(model, family.processor, family.settings["image"])
        self._family = family
        self._active = ""
        self._head = model.embed_tokens.weight if head is None else head
        see_whole_crops(model)
        for name, adapter in adapters.items():
            for path, layer in model.named_modules():
                if f"{path}.lora_A.weight" in adapter.weights:
                    down = adapter.weights[f"{path}.lora_A.weight"]
                    up = adapter.weights[f"{path}.lora_B.weight"]
                    layer.register_forward_hook(partial(self._add, name, down, up * adapter.scale))

    def text(self, chat: TransformersMessages) -> str:
        self._active = adapter_for({part["type"] for part in parts_of(chat)})
        return self._family.chat.render(chat, self.template_options)

    @torch.inference_mode()
    def generate(self, inputs: Any, max_tokens: int) -> Any:
        from transformers import RepetitionPenaltyLogitsProcessor

        token_ids = inputs.pop("input_ids")
        inputs.pop("attention_mask", None)
        hidden = self.model.embed_tokens_extend(
            token_ids, self.model.embed_tokens(token_ids), **inputs
        )
        penalise = RepetitionPenaltyLogitsProcessor(self.repetition_penalty or 1.0)
        for _ in range(max_tokens):
            last = self.model(inputs_embeds=hidden, use_cache=False).last_hidden_state[:, -1:]
            token = penalise(token_ids, F.linear(last, self._head)[:, 0]).argmax(-1, keepdim=True)
            token_ids = torch.cat([token_ids, token], 1)
            if int(token) in self._family.end_tokens:
                break
            hidden = torch.cat([hidden, self.model.embed_tokens(token)], 1)
        return token_ids

    def _add(
        self, name: str, down: Tensor, up: Tensor, _: Any, inputs: Any, output: Tensor
    ) -> Tensor:
        if name != self._active:
            return output
        return output + F.linear(F.linear(inputs[0], down), up)
