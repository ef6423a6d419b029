"""SmolVLM2: each tile of an image, and each frame of a video, is one run."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from blake3 import blake3
from numpy.typing import NDArray
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.families.base import EMBEDDINGS, Embeddings, Encoder, Family
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.chat import ChatFormat, LaidOutItem, TemplateOptions
from mmbatch.models.inputs.layout import Prompt
from mmbatch.models.inputs.message import Message, items_of
from mmbatch.models.inputs.pixels import KEEP_BYTES, Pixels, pack_pixels, unpack_pixels
from mmbatch.models.inputs.processed import Processed
from mmbatch.models.inputs.processor_settings import video_arguments
from mmbatch.models.kernels.per_core import map_groups
from mmbatch.models.nn.decoder import Decoder
from mmbatch.models.nn.siglip import Siglip
from mmbatch.models.nn.weights import Weights

RECENT_TILES = 64
DIGESTS = "digests"


class SmolVLM(Family):
    def placeholders(self) -> dict[str, str]:
        return {"image": self.processor.image_token, "video": self.processor.video_token}

    def check_processor(self) -> None:
        super().check_processor()
        side = self.config.vision_config.image_size
        if self.setting("image", "max_image_size") != {"longest_edge": side}:
            raise JobError(
                f"This model's tiles are {side} pixels wide, so `processor.max_image_size` can't "
                "change. `processor.size` sets how many tiles an image gets."
            )

    def prompt(
        self, messages: Sequence[Message[LaidOutItem]], options: TemplateOptions = None
    ) -> Prompt:
        has_video = any(item.modality == "video" for item in items_of(messages))
        chat = self._video_chat if has_video else self.chat
        return chat.prompt(messages, options)

    @cached_property
    def _video_chat(self) -> ChatFormat:
        """The published template drops videos, so the processor swaps in this one for them."""
        return self.chat_format(self.recall("video template", _video_template))

    def video_defaults(self) -> tuple[float, int]:
        return self.setting("video", "fps") or 1.0, self.setting("video", "num_frames") or 64

    def process(self, modality: str, media: Any) -> Processed:
        settings = {**self.settings[modality], **KEEP_BYTES, "do_pad": False}
        if modality == "image":
            settings["return_row_col_info"] = True
            output = self.processor.image_processor([[media]], **settings)
            expansion = self.processor.replace_image_token(output, 0)
        else:
            output = self.processor.video_processor(**settings | video_arguments(media))
            expansion = self.processor.replace_video_token(output, 0)
        arrays = pack_pixels(output["pixel_values"][0], partial(self.setting, modality))
        arrays[DIGESTS] = _digests(Pixels.of(arrays))  # here, so that no device waits for it
        return Processed(modality, self.lay_out(expansion, self.config.image_token_id), arrays)

    def load_encoder(self, placement: Placement, modality: str) -> Encoder:
        return TileEncoder(self.config, self.weights(placement).under("model"))

    def load_decoder(self, placement: Placement) -> Decoder:
        weights = self.weights(placement)
        head = weights.head(tied=self.config.tie_word_embeddings)
        return Decoder(self.config.text_config, weights.under("model.text_model"), head)


class TileEncoder:
    def __init__(self, config: Any, weights: Weights) -> None:
        self._placement = weights.placement
        self._vision = Siglip(config.vision_config, weights.under("vision_model"))
        self._projection = weights.linear("connector.modality_projection.proj")
        self._merge = config.scale_factor
        self._recent: dict[bytes, Tensor] = {}

    def __call__(self, items: Sequence[Processed]) -> list[Embeddings]:
        """Equal tiles, such as a border's or a still clip's, are encoded once."""
        keys_by_item = []
        used: list[bytes] = []
        new: dict[bytes, Pixels] = {}
        for item in items:
            keys = [digest.tobytes() for digest in item.arrays[DIGESTS]]
            pixels = Pixels.of(item.arrays)
            for number, key in enumerate(keys):
                if key not in self._recent:
                    new[key] = pixels.rows(number, number + 1)
            keys_by_item.append(keys)
            used += keys
        encoded = self._encode_all(list(new.values()))
        known = self._recent | dict(zip(new, encoded, strict=True))
        latest = [*self._recent, *used][-RECENT_TILES:]
        self._recent = {key: known[key] for key in latest}
        return [{EMBEDDINGS: torch.cat([known[key] for key in keys])} for keys in keys_by_item]

    def _encode_all(self, tiles: list[Pixels]) -> list[Tensor]:
        # One tile's activations fit a CPU's cache; a GPU needs many to be busy.
        size = 1 if self._placement.device.type == "cpu" else 32
        groups = [tiles[start : start + size] for start in range(0, len(tiles), size)]
        encoded: list[Tensor] = []
        for group in map_groups(self._encode_group, groups, self._placement):
            encoded += group.unbind()
        return encoded

    def _encode_group(self, group: list[Pixels]) -> Tensor:
        return self._encode(unpack_pixels(group, self._placement))

    def _encode(self, tiles: Tensor) -> Tensor:
        patches = self._vision(tiles)
        side = math.isqrt(patches.shape[1]) // self._merge
        merge = self._merge
        squares = patches.view(len(tiles), side, merge, side, merge, -1).transpose(2, 3)
        return self._projection(squares.flatten(3).flatten(0, 2)).view(len(tiles), side**2, -1)


def _video_template() -> str:
    from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

    return str(DEFAULT_CHAT_TEMPLATE)


def _digests(tiles: Pixels) -> NDArray[np.uint8]:
    """For each tile, a hash of all that the encoder gets of it."""
    scaling = tiles.scaling.tobytes()
    digests = [blake3(scaling + tile.tobytes()).digest() for tile in tiles.values]
    return np.stack([np.frombuffer(digest, np.uint8) for digest in digests])
