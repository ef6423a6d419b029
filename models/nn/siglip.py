"""The SigLIP vision transformer, on tuned kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.kernels.selection import make_encoder_attention
from mmbatch.models.nn.encoder_layer import EncoderLayer, LayerForm, LayerNorm
from mmbatch.models.nn.weights import Weights


class Siglip:
    def __init__(self, config: Any, weights: Weights) -> None:
        if config.hidden_act != "gelu_pytorch_tanh":
            raise JobError(f"The vision encoder's activation {config.hidden_act} is not supported.")
        self._patch_size = config.patch_size
        self._patches = weights.linear("embeddings.patch_embedding", many_rows=True)
        table = weights["embeddings.position_embedding.weight"]
        self._positions = table[_position_ids(math.isqrt(len(table))).to(table.device)]
        heads = config.num_attention_heads
        attention = make_encoder_attention(weights.placement, config.hidden_size // heads)
        form = LayerForm(
            "layer_norm1", "layer_norm2", "mlp.", heads, config.layer_norm_eps, exact_gelu=False
        )
        self._layers = [
            EncoderLayer(form, weights.under(f"encoder.layers.{index}"), attention)
            for index in range(config.num_hidden_layers)
        ]
        self._norm = LayerNorm(weights.under("post_layernorm"), config.layer_norm_eps)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Normalised, unpadded tiles of [tiles, 3, side, side] to [tiles, patches, features]."""
        tiles = len(pixels)
        size = self._patch_size
        patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
        hidden = self._patches(patches.flatten(3).flatten(0, 2))
        hidden.unflatten(0, (tiles, -1)).add_(self._positions)
        for layer in self._layers:
            hidden = layer(hidden, tiles)
        return self._norm(hidden).view(tiles, -1, hidden.shape[1])


def _position_ids(side: int) -> Tensor:
    """Patches go to buckets by their fraction of the tile. Rounding can put two into one."""
    fractions = torch.arange(side, dtype=torch.float32) * (1.0 / torch.tensor(side))
    buckets = torch.bucketize(fractions, torch.arange(1 / side, 1.0, 1 / side), right=True)
    return (buckets[:, None] * side + buckets).flatten()
