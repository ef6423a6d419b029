"""Phi-4-multimodal: images and audio, each one run, and a LoRA that the row's modalities pick."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.families.base import EMBEDDINGS, Embeddings, Encoder, Family
from mmbatch.models.families.phi4 import official
from mmbatch.models.families.phi4.reference import Phi4Reference, adapter_for
from mmbatch.models.families.reference import Reference
from mmbatch.models.hardware import Placement, to_device
from mmbatch.models.inputs.chat import LaidOutItem, TemplateOptions
from mmbatch.models.inputs.layout import Prompt, embedding_count
from mmbatch.models.inputs.message import Message, items_of
from mmbatch.models.inputs.processed import AUDIO_RATE, Processed
from mmbatch.models.nn.decoder import Decoder
from mmbatch.models.nn.lora import Adapter
from mmbatch.models.nn.weights import Weights

ADAPTERS = ("vision", "speech")
logger = logging.getLogger("mmbatch")


class Phi4(Family):
    """transformers' layout, with the adapters in `vision-lora/` and `speech-lora/`."""

    def placeholders(self) -> dict[str, str]:
        return {"image": self.processor.image_token, "audio": self.processor.audio_token}

    def prompt(
        self, messages: Sequence[Message[LaidOutItem]], options: TemplateOptions = None
    ) -> Prompt:
        adapter = adapter_for({item.modality for item in items_of(messages)})
        return dataclasses.replace(super().prompt(messages, options), adapter=adapter)

    def context_seconds(self) -> float:
        extractor = self.processor.audio_processor
        frames_per_token = extractor.audio_compression_rate * extractor.audio_downsample_rate
        frames = self.context_tokens * frames_per_token / extractor.audio_feat_stride
        return float(frames * extractor.hop_length / AUDIO_RATE)

    def process(self, modality: str, media: Any) -> Processed:
        if modality == "image":
            # Floats: the global view is resized after normalisation, and overshoots a byte.
            settings = self.settings["image"] | {"return_tensors": "pt"}
            output = self.processor.image_processor([media], **settings)
            expansion = self.processor.replace_image_token(output, 0)
            token = self.processor.image_token_id
        else:
            extractor = self.processor.audio_processor
            samples = np.pad(media[:], (0, max(0, extractor.win_length - len(media))))
            output = extractor([samples], sampling_rate=AUDIO_RATE, return_tensors="pt")
            expansion = self.processor.replace_audio_token(output, 0)
            token = self.processor.audio_token_id
        arrays = {name: value.numpy() for name, value in output.items()}
        return Processed(modality, self.lay_out(expansion, token), arrays)

    def load_encoder(self, placement: Placement, modality: str) -> Encoder:
        from transformers.models.phi4_multimodal import modeling_phi4_multimodal as modeling

        build = getattr(modeling, f"Phi4Multimodal{modality.title()}Embedding")
        weights = self.weights(placement).under(f"model.embed_tokens_extend.{modality}_embed")
        encode = {"image": _encode_image, "audio": _encode_audio}[modality]
        # One at a time: padding beside a longer clip would change a clip's embeddings.
        encode_one = partial(encode, weights.encoder_module(build, self.config), placement)
        return lambda items: list(map(encode_one, items))

    def load_decoder(self, placement: Placement) -> Decoder:
        weights = self.weights(placement)
        head = weights.head(tied=self.config.tie_word_embeddings)
        return Decoder(
            self.config, weights.under("model"), head, adapters=self._adapters(placement)
        )

    def reference(self, placement: Placement) -> Reference:
        weights = self.weights(placement)
        model = weights.under("model").module(transformers.Phi4MultimodalModel, self.config)
        head = weights.head(tied=self.config.tie_word_embeddings)
        return Phi4Reference(self, model, head, self._adapters(placement))

    def _adapters(self, placement: Placement) -> dict[str, Adapter]:
        adapters = {}
        for name in ADAPTERS:
            folder = self.folder / f"{name}-lora"
            if not folder.is_dir():
                logger.warning(
                    "The model has no %s folder, so it runs without that LoRA.", folder.name
                )
                continue
            weights = Weights(folder / "adapter_model.safetensors", placement)
            settings = json.loads((folder / "adapter_config.json").read_bytes())
            adapters[name] = _adapter(weights.under("base_model.model.model", "model"), settings)
        return adapters


class OfficialPhi4(Phi4):
    """The official repository's layout, read without its remote code."""

    @cached_property
    def config(self) -> Any:
        return official.read_config(self.folder, self.tokenizer)

    @cached_property
    def tokenizer(self) -> Any:
        return official.read_tokenizer(self.folder)

    @cached_property
    def processor(self) -> Any:
        return official.read_processor(self.folder, self.tokenizer)

    @property
    def end_tokens(self) -> frozenset[int]:
        return super().end_tokens | set(self.config.eos_token_id)

    def native_name(self, stored_name: str) -> str:
        return official.native_name(stored_name)

    def _adapters(self, placement: Placement) -> dict[str, Adapter]:
        weights = self.weights(placement)
        adapters = {}
        for name in ADAPTERS:
            settings = getattr(self.config, f"{name}_lora", None)
            if settings:
                adapters[name] = _adapter(weights.under(f"{name}.model"), settings)
        return adapters


def _adapter(weights: Weights, settings: dict[str, Any]) -> Adapter:
    plain = not any(
        settings.get(key) for key in ("use_dora", "use_rslora", "alpha_pattern", "rank_pattern")
    )
    layers = ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")
    if not plain or not any(f"layers.0.{layer}.lora_A.weight" in weights for layer in layers):
        raise JobError("An adapter of the model is not a plain LoRA on its decoder's layers.")
    return Adapter(weights, settings["lora_alpha"] / settings["r"])


def _inputs(item: Processed, placement: Placement) -> dict[str, Tensor]:
    return {name: to_device(array.copy(), placement.device) for name, array in item.arrays.items()}


def _encode_image(module: Any, placement: Placement, item: Processed) -> Embeddings:
    """transformers' module writes into a prompt's embeddings, so it gets a prompt of this image."""
    inputs = _inputs(item, placement)
    count = embedding_count(item.layout.runs)
    del inputs["num_img_tokens"]
    token_ids = torch.full(
        (1, count), module.config.vision_config.image_token_id, device=placement.device
    )
    blank = token_ids.new_zeros((1, count, module.config.hidden_size), dtype=placement.dtype)
    return {EMBEDDINGS: module(token_ids, blank, **inputs)[0]}


def _encode_audio(module: Any, placement: Placement, item: Processed) -> Embeddings:
    """Beside an image a clip is projected differently. Both come from one pass of the encoder."""
    features = _inputs(item, placement)["audio_input_features"].to(placement.dtype)
    hidden = module.encoder(features, None)[0, : embedding_count(item.layout.runs)]
    alone = module.down_proj_for_speech(F.gelu(module.up_proj_for_speech(hidden)))
    widened = F.gelu(module.up_proj_for_vision_speech(hidden))
    return {EMBEDDINGS: alone, "vision": module.down_proj_for_vision_speech(widened)}
