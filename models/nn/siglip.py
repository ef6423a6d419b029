"""The SigLIP vision transformer, on tuned kernels."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mmbatch.models.kernels.selection import make_encoder_attention
from mmbatch.models.nn.encoder_layer import EncoderLayer, LayerForm, LayerNorm
from mmbatch.models.nn.weights import Weights


class Siglip:
    def __init__(self, config: Any, weights: Weights, *, in_buckets: bool = True) -> None:
        """Idefics3 and SmolVLM find their patches' positions `in_buckets`."""
        self._patch_size = config.patch_size
        self._patches = weights.linear("embeddings.patch_embedding", many_rows=True)
        table = weights["embeddings.position_embedding.weight"]
        self._positions = table
        if in_buckets:
            self._positions = table[_position_ids(math.isqrt(len(table))).to(table.device)]
        head_size = config.hidden_size // config.num_attention_heads
        self._attention = make_encoder_attention(weights.placement, head_size)
        self._layers = siglip_layers(config, weights, config.num_hidden_layers)
        self._norm = LayerNorm(weights.under("post_layernorm"), config.layer_norm_eps)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Normalised, unpadded tiles of [tiles, 3, side, side] to [tiles, patches, features]."""
        tiles = len(pixels)
        hidden = self._patches(patches_of(pixels, self._patch_size))
        hidden.unflatten(0, (tiles, -1)).add_(self._positions)
        attend = partial(self._attention.in_tiles, tiles=tiles)
        for layer in self._layers:
            hidden = layer(hidden, attend)
        return self._norm(hidden).view(tiles, -1, hidden.shape[1])


def siglip_layers(config: Any, weights: Weights, count: int) -> list[EncoderLayer]:
    heads = config.num_attention_heads
    epsilon = config.layer_norm_eps
    form = LayerForm("layer_norm1", "layer_norm2", "mlp.", heads, epsilon, config.hidden_act)
    return [EncoderLayer.of_form(form, weights.under(f"encoder.layers.{n}")) for n in range(count)]


def patches_of(tiles: Tensor, size: int) -> Tensor:
    """[tiles, 3, side, side] to a row for each patch."""
    patches = tiles.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
    return patches.flatten(3).flatten(0, 2)


def _position_ids(side: int) -> Tensor:
    """Patches go to buckets by their fraction of the tile. Rounding can put two into one."""
    fractions = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    buckets = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return (buckets[:, None] * side + buckets).flatten()
