"""SigLIP and CLIP: an image or a text becomes one vector, and nothing is generated."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mmbatch.models.errors import JobError, RowError
from mmbatch.models.families.base import EMBEDDINGS, SIDE_INPUT, Embeddings, Encoder, Family
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.chat import LaidOutItem, TemplateOptions
from mmbatch.models.inputs.layout import ItemLayout, PlacedItem, Prompt, Run
from mmbatch.models.inputs.message import Message, items_of
from mmbatch.models.inputs.perceptual_hash import perceptual_hash
from mmbatch.models.inputs.pixels import KEEP_BYTES, Pixels, pack_pixels, unpack_pixels
from mmbatch.models.inputs.processed import Processed
from mmbatch.models.kernels.per_core import map_groups
from mmbatch.models.nn.towers import ClipImages, SiglipImages, TextTower
from mmbatch.models.nn.weights import Weights

PERCEPTUAL_HASH = f"{SIDE_INPUT}perceptual_hash"
CPU_ROWS = 800  # of patches at once, whose activations fit a core's cache
GPU_PICTURES = 128


class DualEncoder(Family):
    """An item has a vector of length one for each of its pictures."""

    @abstractmethod
    def image_tower(self, weights: Weights) -> Callable[[Tensor], Tensor]: ...

    @abstractmethod
    def text_tower(self, weights: Weights) -> TextTower: ...

    def placeholders(self) -> dict[str, str]:
        return {}

    def check(self) -> None:
        if self.adapter:
            raise JobError(
                "An `adapter` can't be applied to this model. Merge it into the weights."
            )
        self.check_processor_once()

    def check_template_variables(self, variables: dict[str, Any]) -> None:
        """It has no template. As a cascade's cheap stage, it gets those of the other stage."""

    def check_processor(self) -> None:
        side = self.config.vision_config.image_size
        shape = self.process("image", Image.new("RGB", (2 * side, side))).arrays["pixels"].shape
        if shape[2:] != (side, side):
            raise JobError(
                f"This model takes {side} x {side} pixels, and `processor` gives others."
            )

    @cached_property
    def processor(self) -> Any:
        """Without the tokenizer, which only text needs."""
        from transformers import AutoImageProcessor

        of_images = AutoImageProcessor.from_pretrained(self.folder, trust_remote_code=False)
        return SimpleNamespace(image_processor=of_images)

    @property
    def context_tokens(self) -> int:
        """Pictures are encoded one by one, and `token_ids_of` checks a text."""
        return sys.maxsize

    def video_defaults(self) -> tuple[float, int]:
        return 1.0, 8

    def process(self, modality: str, media: Any) -> Processed:
        pictures = [media] if modality == "image" else list(map(Image.fromarray, media.frames))
        output = self.processor.image_processor(pictures, **self.settings["image"] | KEEP_BYTES)
        arrays = pack_pixels(output["pixel_values"], partial(self.setting, "image"))
        arrays[PERCEPTUAL_HASH] = perceptual_hash(pictures[len(pictures) // 2])
        layout = ItemLayout((0,) * len(pictures), (Run(0, len(pictures)),))
        return Processed(modality, layout, arrays)

    def prompt(
        self, messages: Sequence[Message[LaidOutItem]], options: TemplateOptions = None
    ) -> Prompt:
        """The last message's items; or if it has none, its text."""
        items = items_of(messages[-1:])
        if not items:
            return Prompt(self.token_ids_of("".join(map(str, messages[-1].parts))))
        token_ids: list[int] = []
        placed = []
        for item in items:
            placed.append(PlacedItem(item.key, (item.layout.runs[0].shifted(len(token_ids)),)))
            token_ids += item.layout.token_ids
        return Prompt(token_ids, tuple(placed))

    def token_ids_of(self, text: str) -> list[int]:
        encoded = self.original_tokenizer(text, split_special_tokens=True, verbose=False)
        token_ids = list(encoded["input_ids"])
        most = self.config.text_config.max_position_embeddings
        if len(token_ids) > most:
            raise RowError(f"the text has {len(token_ids):,} tokens, and the model takes {most}")
        return token_ids

    def load_encoder(self, placement: Placement, modality: str) -> Encoder:
        config = self.config.vision_config
        at_once = GPU_PICTURES
        if placement.device.type == "cpu":
            at_once = max(1, CPU_ROWS // (config.image_size // config.patch_size) ** 2)
        return partial(_encode, self.image_tower(self.weights(placement)), placement, at_once)

    def load_decoder(self, placement: Placement) -> NoReturn:
        raise JobError("This model writes no text.")

    def logit_scale(self, placement: Placement) -> float:
        """From a cosine to a logit. SigLIP's bias is the same for all choices, so it cancels."""
        return float(self.weights(placement).in_float32("logit_scale").exp())


class SiglipFamily(DualEncoder):
    def image_tower(self, weights: Weights) -> SiglipImages:
        return SiglipImages(self.config.vision_config, weights)

    def text_tower(self, weights: Weights) -> TextTower:
        pad_id = self.original_tokenizer.pad_token_id
        return TextTower(self.config.text_config, weights, "text_model.head", pad_id)


class ClipFamily(DualEncoder):
    def image_tower(self, weights: Weights) -> ClipImages:
        return ClipImages(self.config.vision_config, weights)

    def text_tower(self, weights: Weights) -> TextTower:
        return TextTower(self.config.text_config, weights, "text_projection", pad_id=None)


def _encode(
    tower: Callable[[Tensor], Tensor],
    placement: Placement,
    at_once: int,
    items: Sequence[Processed],
) -> list[Embeddings]:
    counts = [len(item.layout.token_ids) for item in items]
    pictures = [
        Pixels.of(item.arrays).rows(number, number + 1)
        for item, count in zip(items, counts, strict=True)
        for number in range(count)
    ]
    groups = [pictures[start : start + at_once] for start in range(0, len(pictures), at_once)]
    encoded = map_groups(lambda group: tower(unpack_pixels(group, placement)), groups, placement)
    vectors = F.normalize(torch.cat(encoded).float(), dim=1).split(counts)
    return [
        {EMBEDDINGS: own, PERCEPTUAL_HASH: torch.tensor(item.arrays[PERCEPTUAL_HASH])}
        for item, own in zip(items, vectors, strict=True)
    ]
