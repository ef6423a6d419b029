"""SmolVLM2: an image is cut into tiles, and each tile is one run."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from mmbatch.models.chat import ChatFormat
from mmbatch.models.decoder import Decoder
from mmbatch.models.errors import JobError
from mmbatch.models.families.base import Encoder, Family
from mmbatch.models.hardware import Placement
from mmbatch.models.pixels import KEEP_BYTES, pack_pixels, unpack_pixels
from mmbatch.models.processed import Processed
from mmbatch.models.siglip import Siglip
from mmbatch.models.weights import Weights


class SmolVLM(Family):
    def load_chat(self) -> ChatFormat:
        side = self.config.vision_config.image_size
        if self.setting("image", "max_image_size") != {"longest_edge": side}:
            raise JobError(
                f"This model's tiles are {side} pixels wide, so `processor.max_image_size` can't "
                "change. `processor.size` sets how many tiles an image gets."
            )
        processor = self.processor
        placeholders = {"image": processor.image_token}
        return ChatFormat(processor.tokenizer, processor.chat_template, placeholders)

    def process(self, modality: str, media: Any) -> Processed:
        settings = {**self.settings[modality], **KEEP_BYTES, "do_pad": False}
        output = self.processor.image_processor(
            [[media]], **settings | {"return_row_col_info": True}
        )
        expansion = self.processor.replace_image_token(output, 0)
        arrays = pack_pixels(output["pixel_values"][0], partial(self.setting, modality))
        return Processed(modality, self.lay_out(expansion, self.config.image_token_id), arrays)

    def load_encoder(self, placement: Placement) -> Encoder:
        return TileEncoder(self.config, Weights(self.folder, placement).under("model"))

    def load_decoder(self, placement: Placement) -> Decoder:
        weights = Weights(self.folder, placement)
        head = weights.head(self.config.tie_word_embeddings)
        return Decoder(self.config.text_config, weights.under("model.text_model"), head)


class TileEncoder:
    def __init__(self, config: Any, weights: Weights) -> None:
        self._placement = weights.placement
        self._vision = Siglip(config.vision_config, weights.under("vision_model"))
        self._projection = weights.linear("connector.modality_projection.proj")
        self._merge = config.scale_factor
        # One tile's activations fit a CPU's cache; a GPU needs many to be busy.
        self._tiles_at_once = 1 if weights.placement.device.type == "cpu" else 32

    def __call__(self, items: Sequence[Processed]) -> list[Tensor]:
        tiles = (tile for item in items for tile in unpack_pixels(item.arrays, self._placement))
        encoded = []
        while group := list(islice(tiles, self._tiles_at_once)):
            encoded.append(self._encode(torch.stack(group)))
        per_item = torch.cat(encoded).split([len(item.arrays["pixels"]) for item in items])
        return [embeddings.flatten(0, 1) for embeddings in per_item]

    def _encode(self, tiles: Tensor) -> Tensor:
        patches = self._vision(tiles)
        side, merge = math.isqrt(patches.shape[1]) // self._merge, self._merge
        squares = patches.view(len(tiles), side, merge, side, merge, -1).transpose(2, 3)
        return self._projection(squares.flatten(3).flatten(0, 2)).view(len(tiles), side**2, -1)
