"""Phi-4's image encoder: SigLIP on packs of crops, without the patches that only pad an image."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.families.base import EMBEDDINGS, Embeddings
from mmbatch.models.hardware import to_device
from mmbatch.models.inputs.layout import Ints
from mmbatch.models.inputs.pixels import Pixels, unpack_pixels
from mmbatch.models.inputs.processed import Processed
from mmbatch.models.kernels.segments import Segments, make_segment_attention
from mmbatch.models.nn.packs import encode_in_packs
from mmbatch.models.nn.siglip import patches_of, siglip_layers
from mmbatch.models.nn.weights import Weights

OVERVIEW = "overview"  # the whole image at a crop's size
FILLED = "filled"  # [rows of crops, columns, 2]: the rows and columns of patches that hold image
# The first two rows of the table that an image's embeddings are drawn from.
END_OF_ROW = 0
END_OF_CROPS = 1


class _CropPlan(NamedTuple):
    """Two by two patches make an embedding, so padding at an odd edge is computed, but unseen."""

    places: Ints  # in the crop, of the patches to compute; the seen ones come first
    seen: int
    positions: Ints  # of each computed patch
    squares: Ints  # [rows, columns, 4]: the computed patches of each embedding


class _Crop(NamedTuple):
    pixels: Pixels
    plan: _CropPlan

    @property
    def patches(self) -> int:
        return len(self.plan.places)

    @property
    def embeddings(self) -> int:
        return self.plan.squares.size // 4


class ImageEncoder:
    def __init__(self, config: Any, weights: Weights) -> None:
        self._placement = weights.placement
        self._patch_size = config.patch_size
        tower = weights.under("img_processor")
        self._patches = tower.linear("embeddings.patch_embedding", many_rows=True)
        self._positions = tower["embeddings.position_embedding.weight"]
        depth = range(config.num_hidden_layers + 1)[config.feature_layer]
        self._layers = siglip_layers(config, tower, depth)
        head_size = config.hidden_size // config.num_attention_heads
        self._attention_over = make_segment_attention(weights.placement, head_size)
        self._up = weights.linear("img_projection_up", many_rows=True)
        self._down = weights.linear("img_projection_down", many_rows=True)
        marks = [weights[f"{name}_img_feature_extensor"].flatten() for name in ("sub", "global")]
        self._marks = self._project(torch.stack(marks))

    def __call__(self, items: Sequence[Processed]) -> list[Embeddings]:
        overviews = [self._overview(item) for item in items]
        grids = [self._crops(item) for item in items]
        crops = [crop for grid in grids for row in grid for crop in row]
        # Apart, because crops come as bytes and overviews as floats.
        table = [self._marks]
        for pieces in (overviews, crops):
            table += encode_in_packs(self._encode, pieces, self._placement)
        firsts = np.cumsum([len(rows) for rows in table]).tolist()
        crop_firsts = iter(firsts[len(items) :])
        orders = []
        for overview, grid, first in zip(overviews, grids, firsts, strict=False):
            tiled = np.block([[_numbers(crop, next(crop_firsts)) for crop in row] for row in grid])
            whole = _numbers(overview, first)
            orders.append(np.concatenate([_in_rows(tiled), [END_OF_CROPS], _in_rows(whole)]))
        joined = torch.cat(table)
        on_device = to_device(np.concatenate(orders), self._placement.device)
        per_item = on_device.split_with_sizes([len(order) for order in orders])
        return [{EMBEDDINGS: joined.index_select(0, order)} for order in per_item]

    def _overview(self, item: Processed) -> _Crop:
        pixels = Pixels.of(item.arrays)._replace(values=item.arrays[OVERVIEW])
        side = pixels.values.shape[-1] // self._patch_size
        return self._crop(pixels, side, side)

    def _crops(self, item: Processed) -> list[list[_Crop]]:
        """Row by row."""
        pixels = Pixels.of(item.arrays)
        columns = item.arrays[FILLED].shape[1]
        crops = [
            self._crop(pixels.rows(number, number + 1), height, width)
            for number, (height, width) in enumerate(item.arrays[FILLED].reshape(-1, 2).tolist())
        ]
        return [crops[start : start + columns] for start in range(0, len(crops), columns)]

    def _crop(self, pixels: Pixels, height: int, width: int) -> _Crop:
        side = pixels.values.shape[-1] // self._patch_size
        return _Crop(pixels, _plan(side, math.isqrt(len(self._positions)), height, width))

    def _encode(self, crops: list[_Crop]) -> Tensor:
        device = self._placement.device
        pixels = unpack_pixels([crop.pixels for crop in crops], self._placement)
        patches = patches_of(pixels, self._patch_size)
        per_crop = len(patches) // len(crops)
        places = []
        squares = []
        computed = 0
        for number, crop in enumerate(crops):
            places.append(number * per_crop + crop.plan.places)
            squares.append(computed + crop.plan.squares.ravel())
            computed += crop.patches
        positions = [crop.plan.positions for crop in crops]

        def rows_of(table: Tensor, numbers: list[Ints]) -> Tensor:
            return table.index_select(0, to_device(np.concatenate(numbers), device))

        hidden = self._patches(rows_of(patches, places)).add_(rows_of(self._positions, positions))
        lengths = np.array([crop.patches for crop in crops])
        seen = np.array([crop.plan.seen for crop in crops])
        attention = self._attention_over(Segments(lengths, seen))
        for layer in self._layers:
            hidden = layer(hidden, attention)
        return self._project(rows_of(hidden, squares).unflatten(0, (-1, 4)).mean(1))

    def _project(self, features: Tensor) -> Tensor:
        return self._down(self._up.gelu(features, exact=True))


@functools.lru_cache(maxsize=256)
def _plan(side: int, table_side: int, height: int, width: int) -> _CropPlan:
    """For a crop of `side` by `side` patches, whose image fills `height` by `width` of them."""
    numbers = np.arange(side * side).reshape(side, side)
    seen = numbers[:height, :width].ravel()
    rows = math.ceil(height / 2)
    columns = math.ceil(width / 2)
    pooled = np.pad(numbers, (0, side % 2), "reflect")[: 2 * rows, : 2 * columns]
    places = np.concatenate([seen, np.setdiff1d(pooled, seen)])
    computed_as = np.zeros(side * side, np.int64)
    computed_as[places] = np.arange(len(places))
    squares = computed_as[pooled].reshape(rows, 2, columns, 2).swapaxes(1, 2)
    positions = np.zeros(len(places), np.int64)  # padding takes the first
    stretched = _buckets(height, table_side)[:, None] * table_side + _buckets(width, table_side)
    positions[: len(seen)] = stretched.ravel()
    return _CropPlan(places, len(seen), positions, squares.reshape(rows, columns, 4))


def _buckets(count: int, table_side: int) -> Ints:
    """In float32 as in transformers, since rounding settles where some patches fall."""
    fractions = np.arange(count, dtype=np.float32) * (np.float32(1) / np.float32(count))
    boundaries = (np.arange(1, table_side) / table_side).astype(np.float32)
    return np.searchsorted(boundaries, fractions, side="right")


def _numbers(crop: _Crop, first: int) -> Ints:
    """Where each of its embeddings is in the table, as a grid."""
    return first + np.arange(crop.embeddings).reshape(crop.plan.squares.shape[:2])


def _in_rows(numbers: Ints) -> Ints:
    return np.pad(numbers, ((0, 0), (0, 1)), constant_values=END_OF_ROW).ravel()
