"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: a grid of embeddings, with positions on three axes."""

import dataclasses
import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from mmbatch.models.families.base import EMBEDDINGS, Embeddings, Encoder, Family
from mmbatch.models.hardware import Placement, to_device
from mmbatch.models.inputs.layout import Ints, ItemLayout, embedding_places, spread_positions
from mmbatch.models.inputs.pixels import KEEP_BYTES, pack_pixels, unpack_pixels
from mmbatch.models.inputs.processed import Processed
from mmbatch.models.inputs.processor_settings import video_arguments
from mmbatch.models.nn.decoder import Decoder

START = "<|vision_start|>"
END = "<|vision_end|>"


class Qwen2VL(Family):
    """An image or a whole video is one run."""

    vision_class: ClassVar[str] = "Qwen2VisionTransformerPretrainedModel"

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
        name = self.config.model_type
        modeling = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
        weights = self.weights(placement).under("model.visual", "visual")
        vision = weights.encoder_module(
            getattr(modeling, self.vision_class), self.config.vision_config
        )
        return partial(_encode, vision, placement)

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

    vision_class = "Qwen2_5_VisionTransformerPretrainedModel"

    def _times(self, steps: int, seconds_a_step: float) -> Ints:
        # In float32, because transformers truncates that product.
        interval = self.config.vision_config.tokens_per_second * np.float32(seconds_a_step)
        return np.asarray(np.arange(steps, dtype=np.float32) * interval, dtype=np.int64)


class Qwen3VL(Qwen2VL):
    """Each pair of frames is a run after its timestamp. The encoder also feeds early layers."""

    vision_class = "Qwen3VLVisionModel"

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


def _encode(vision: Any, placement: Placement, items: Sequence[Processed]) -> list[Embeddings]:
    results = []
    for item in items:
        grid = to_device(item.arrays["grid"].copy(), placement.device)
        output = vision(unpack_pixels(item.arrays, placement).flatten(1), grid_thw=grid)
        deepstack = output.get("deepstack_features") or []
        results.append({EMBEDDINGS: torch.cat([output.pooler_output, *deepstack], -1)})
    return results
