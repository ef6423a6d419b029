"""Phi-4-multimodal: images and audio, each one run, and a LoRA that the row's modalities pick."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray

from mmbatch.models.errors import JobError
from mmbatch.models.families.base import EMBEDDINGS, Embeddings, Encoder, Family
from mmbatch.models.families.phi4 import official
from mmbatch.models.families.phi4.reference import Phi4Reference, adapter_for
from mmbatch.models.families.phi4.vision import FILLED, OVERVIEW, ImageEncoder
from mmbatch.models.families.reference import Reference
from mmbatch.models.hardware import Placement, to_device
from mmbatch.models.inputs.chat import LaidOutItem, TemplateOptions
from mmbatch.models.inputs.layout import Prompt, embedding_count
from mmbatch.models.inputs.message import Message, items_of
from mmbatch.models.inputs.pixels import pack_pixels
from mmbatch.models.inputs.processed import AUDIO_RATE, Processed
from mmbatch.models.nn.decoder import Decoder
from mmbatch.models.nn.lora import Adapter
from mmbatch.models.nn.weights import Weights

ADAPTERS = ("vision", "speech")
# The overview is resized in floats, and overshoots a byte. So levels stay 0 to 255, but as floats.
KEEP_LEVELS = {"do_rescale": True, "rescale_factor": 1.0, "do_normalize": False}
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
            settings = self.settings["image"] | KEEP_LEVELS | {"return_tensors": "pt"}
            output = self.processor.image_processor([media], **settings)
            expansion = self.processor.replace_image_token(output, 0)
            token = self.processor.image_token_id
            arrays = self._image_arrays(output)
        else:
            extractor = self.processor.audio_processor
            samples = np.pad(media[:], (0, max(0, extractor.win_length - len(media))))
            output = extractor([samples], sampling_rate=AUDIO_RATE, return_tensors="pt")
            expansion = self.processor.replace_audio_token(output, 0)
            token = self.processor.audio_token_id
            arrays = {"features": output["audio_input_features"].numpy()}
        return Processed(modality, self.lay_out(expansion, token), arrays)

    def _image_arrays(self, output: Any) -> dict[str, NDArray[Any]]:
        """The processor's first view is the overview, and the others are the crops."""
        views = output["image_pixel_values"][0]
        masks = output["image_attention_mask"][0, 1:].numpy() != 0
        rows, columns = (output["image_sizes"][0] // views.shape[-1]).tolist()
        filled = np.stack([masks[:, :, 0].sum(1), masks[:, 0].sum(1)], 1)
        return {
            **pack_pixels(views[1:], partial(self.setting, "image")),
            OVERVIEW: views[:1].numpy().copy(),  # a view would keep all the floats alive
            FILLED: filled.reshape(rows, columns, 2),
        }

    def load_encoder(self, placement: Placement, modality: str) -> Encoder:
        weights = self.weights(placement).under(f"model.embed_tokens_extend.{modality}_embed")
        if modality == "image":
            return ImageEncoder(self.config.vision_config, weights)
        from transformers.models.phi4_multimodal import modeling_phi4_multimodal as modeling

        module = weights.encoder_module(modeling.Phi4MultimodalAudioEmbedding, self.original_config)
        # One at a time: padding beside a longer clip would change a clip's embeddings.
        return lambda items: [_encode_audio(module, placement, item) for item in items]

    def load_decoder(self, placement: Placement) -> Decoder:
        weights = self.weights(placement)
        head = weights.head(tied=self.config.tie_word_embeddings)
        return Decoder(
            self.config, weights.under("model"), head, adapters=self._adapters(placement)
        )

    def reference(self, placement: Placement) -> Reference:
        from transformers import Phi4MultimodalModel

        weights = self.weights(placement)
        model = weights.under("model").module(Phi4MultimodalModel, self.original_config)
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
    def original_config(self) -> Any:
        return official.read_config(self.folder, self.original_tokenizer)

    @cached_property
    def original_tokenizer(self) -> Any:
        return official.read_tokenizer(self.folder)

    @cached_property
    def processor(self) -> Any:
        return official.read_processor(self.folder, self.original_tokenizer)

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


def _encode_audio(module: Any, placement: Placement, item: Processed) -> Embeddings:
    """Beside an image a clip is projected differently. Both come from one pass of the encoder."""
    features = to_device(item.arrays["features"].copy(), placement.device).to(placement.dtype)
    hidden = module.encoder(features, None)[0, : embedding_count(item.layout.runs)]
    alone = module.down_proj_for_speech(F.gelu(module.up_proj_for_speech(hidden)))
    widened = F.gelu(module.up_proj_for_vision_speech(hidden))
    return {EMBEDDINGS: alone, "vision": module.down_proj_for_vision_speech(widened)}
