"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: a grid of embeddings, with positions on three axes."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import torch

from mmbatch.models.families.base import EMBEDDINGS, Embeddings, Encoder, Family
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.layout import Ints, ItemLayout, embedding_places, spread_positions
from mmbatch.models.inputs.pixels import KEEP_BYTES, Pixels, pack_pixels
from mmbatch.models.inputs.processed import Processed
from mmbatch.models.inputs.processor_settings import video_arguments
from mmbatch.models.nn.decoder import Decoder
from mmbatch.models.nn.packs import encode_in_packs
from mmbatch.models.nn.qwen_vision import Frame, Qwen2Vision, Qwen3Vision, Qwen25Vision

START = "<|vision_start|>"
END = "<|vision_end|>"


class Qwen2VL(Family):
    """An image or a whole video is one run."""

    encoder_class: ClassVar[type[Qwen2Vision]] = Qwen2Vision

    def placeholders(self) -> dict[str, str]:
        return {name: self._wrapped(self._token(name)) for name in ("image", "video")}

    def process(self, modality: str, media: Any) -> Processed:
        setting = partial(self.setting, modality)
        settings = self.settings[modality] | KEEP_BYTES
        if modality == "image":
            output = self.processor.image_processor([media], **settings)
            expansion = self._wrapped(self.processor.replace_image_token(output, 0))
            patches = output["pixel_values"]
            seconds = 0.0
        else:
            frames_a_step = setting("temporal_patch_size")
            output = self.processor.video_processor(
                **settings | video_arguments(media, frames_a_step)
            )
            seconds = frames_a_step / output["video_metadata"][0].sampled_fps
            expansion = self._wrapped(self.processor.replace_video_token(output, 0))
            patches = output["pixel_values_videos"]
        grid = output[f"{modality}_grid_thw"]
        layout = self.lay_out(expansion, getattr(self.config, f"{modality}_token_id"))
        layout = self._with_positions(layout, grid[0].tolist(), seconds)
        arrays = pack_pixels(patches.view(len(patches), 3, 1, -1), setting)
        return Processed(modality, layout, {**arrays, "grid": grid.numpy()})

    def load_encoder(self, placement: Placement, modality: str) -> Encoder:
        config = self.config.vision_config
        vision = self.encoder_class(config, self.weights(placement).under("model.visual", "visual"))
        return partial(_encode, vision, placement, config.spatial_merge_size)

    def load_decoder(self, placement: Placement) -> Decoder:
        weights = self.weights(placement)
        config = self.config.text_config
        head = weights.head(tied=self.config.tie_word_embeddings)
        axes = self._rope_axes(config.rope_parameters.get("mrope_section"))
        return Decoder(config, weights.under("model.language_model", "model"), head, axes)

    def _token(self, modality: str) -> str:
        return str(getattr(self.processor, f"{modality}_token"))

    def _wrapped(self, tokens: str) -> str:
        """The template writes the wrappers, but they belong to the item's runs."""
        wraps = START in (self.chat_template() or START) and START not in tokens
        return f"{START}{tokens}{END}" if wraps else tokens

    def _with_positions(self, layout: ItemLayout, grid: list[int], seconds: float) -> ItemLayout:
        steps, height, width = grid
        merge = self.config.vision_config.spatial_merge_size
        times = self._times(steps // len(layout.runs), seconds)
        axes = np.meshgrid(
            times, np.arange(height // merge), np.arange(width // merge), indexing="ij"
        )
        block = np.stack(axes, -1).reshape(-1, 3)
        blocks = [(int(embedding_places([run])[0]), block) for run in layout.runs]
        positions = spread_positions(len(layout.token_ids), blocks)
        return dataclasses.replace(layout, positions=tuple(positions.ravel().tolist()))

    def _times(self, steps: int, seconds_a_step: float) -> Ints:
        return np.arange(steps)

    def _rope_axes(self, sections: list[int] | None) -> list[int]:
        axes: list[int] = []
        for section, size in enumerate(sections or [16, 24, 24]):
            axes += [section % 3] * size
        return axes


class Qwen25VL(Qwen2VL):
    """The time axis follows real time, so the same frames at another rate get other positions."""

    encoder_class = Qwen25Vision

    def _times(self, steps: int, seconds_a_step: float) -> Ints:
        # In float32, because transformers truncates that product.
        interval = self.config.vision_config.tokens_per_second * np.float32(seconds_a_step)
        return np.asarray(np.arange(steps, dtype=np.float32) * interval, dtype=np.int64)


class Qwen3VL(Qwen2VL):
    """Each pair of frames is a run after its timestamp. The encoder also feeds early layers."""

    encoder_class = Qwen3Vision

    def video_defaults(self) -> tuple[float, int]:
        return self.setting("video", "fps"), self.setting("video", "max_frames")

    def _rope_axes(self, sections: list[int] | None) -> list[int]:
        """The axes take turns. Once an axis has had its share, time takes its turns."""
        sizes = sections or [24, 20, 20]
        axes = []
        for frequency in range(self.config.text_config.head_dim // 2):
            turn, axis = divmod(frequency, 3)
            axes.append(axis if turn < sizes[axis] else 0)
        return axes


def _encode(
    vision: Qwen2Vision, placement: Placement, merge: int, items: Sequence[Processed]
) -> list[Embeddings]:
    """No frame attends to another, so a video's frames may be in several packs."""
    frames_by_item = [_frames_of(item, merge) for item in items]
    frames = [frame for of_item in frames_by_item for frame in of_item]
    encoded = iter(encode_in_packs(vision, frames, placement))
    return [{EMBEDDINGS: torch.cat(list(islice(encoded, len(one))))} for one in frames_by_item]


def _frames_of(item: Processed, merge: int) -> list[Frame]:
    steps, height, width = item.arrays["grid"][0].tolist()
    pixels = Pixels.of(item.arrays)
    patches = height * width
    return [
        Frame(pixels.rows(step * patches, (step + 1) * patches), height, width, patches // merge**2)
        for step in range(steps)
    ]
