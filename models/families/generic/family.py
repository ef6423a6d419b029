"""The family of any model whose language model fits transformers' attention interface."""

import copy
import dataclasses
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers

from mmbatch.models.errors import RowError
from mmbatch.models.families.base import EMBEDDINGS, Embeddings, Encoder
from mmbatch.models.families.generic.decoder import GenericDecoder
from mmbatch.models.families.generic.survey import Unfit
from mmbatch.models.families.generic.tuning import tune_decoder, tune_encoders
from mmbatch.models.families.plain import PlainFamily, inputs_of, item_embeddings
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.layout import embedding_places
from mmbatch.models.inputs.processed import Processed
from mmbatch.models.nn.pretrained import NO_HUB_KERNELS

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}


class GenericFamily(PlainFamily):
    """It is right only for a checkpoint that has passed the check in `pipeline.plain.fitness`."""

    _loaded: Any = None

    def check_configuration(self) -> None:
        """Raises `Unfit` for what shows without the weights."""
        text = self.config.get_text_config()
        if self.config.is_encoder_decoder:
            raise Unfit("it is an encoder-decoder")
        others = set(getattr(text, "layer_types", None) or ()) - ATTENTION_LAYERS
        if others:
            raise Unfit(f"it has layers of the kind {min(others)}")
        if getattr(text, "attn_temperature_tuning", False):  # it begins after thousands of tokens
            raise Unfit("it scales attention by a token's place in the batch")
        if not self._skeleton.get_decoder()._can_set_attn_implementation():
            raise Unfit("its layers don't use transformers' attention interface")

    def model(self, placement: Placement) -> Any:
        """The one copy of the weights, which the encoder and the decoder share."""
        if self._loaded is None:
            self._loaded = self.plain_model(placement).requires_grad_(False)
        return self._loaded

    def load_encoder(self, placement: Placement, modality: str) -> Encoder:
        model = self.model(placement)
        tune_encoders(model, placement)
        return partial(_encode, model)

    def load_decoder(self, placement: Placement) -> GenericDecoder:
        tune_decoder(self.model(placement), placement)
        return self.untuned_decoder(placement)

    def untuned_decoder(self, placement: Placement) -> GenericDecoder:
        """It leaves the model as it is."""
        model = self.model(placement)
        return GenericDecoder(model, placement, self.text_token, self.context_tokens)

    def process(self, modality: str, media: Any) -> Processed:
        processed = super().process(modality, media)
        if not any("grid" in name for name in processed.arrays):
            return processed
        if not hasattr(self._skeleton.base_model, "get_rope_index"):
            return processed
        layout = dataclasses.replace(processed.layout, positions=self._positions(processed))
        return dataclasses.replace(processed, layout=layout)

    def _positions(self, item: Processed) -> tuple[int, ...]:
        """M-RoPE's, from the model's own rule. One token of text follows the item."""
        inputs = inputs_of(item)
        inputs["input_ids"] = F.pad(inputs["input_ids"], (0, 1), value=self.text_token)
        inputs["mm_token_type_ids"] = F.pad(inputs["mm_token_type_ids"], (0, 1))
        inputs.pop("attention_mask", None)
        positions = self._skeleton.base_model.get_rope_index(**inputs)[0][:, 0].T
        first_place = int(embedding_places(item.layout.runs)[0])
        token_ids = item.layout.token_ids
        start = inputs["input_ids"][0].tolist().index(token_ids[first_place]) - first_place
        positions = positions[start : start + len(token_ids) + 1] - start
        own = positions[:-1]
        is_whole = own.shape[1] == 3 and torch.equal(own, own.long())
        if not (is_whole and (positions[-1] == own.max() + 1).all()):
            raise RowError(
                f"the engine can't give this {item.modality} its positions; "
                "set `backend: transformers`"
            )
        return tuple(own.long().flatten().tolist())

    @cached_property
    def _skeleton(self) -> Any:
        """The model without weights."""
        model_class = getattr(transformers, self.model_class_name())
        config = copy.deepcopy(self.config)
        with torch.device("meta"):
            return model_class.from_config(config, trust_remote_code=False, **NO_HUB_KERNELS)


def _encode(model: Any, items: Sequence[Processed]) -> list[Embeddings]:
    return [{EMBEDDINGS: item_embeddings(model, item)} for item in items]
