"""The SigLIP vision transformer, on tuned kernels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.kernels.attention import Attention, make_attention
from mmbatch.models.weights import Weights


class LayerNorm:
    def __init__(self, weights: Weights, epsilon: float) -> None:
        self._weight, self._bias, self._epsilon = weights["weight"], weights["bias"], epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self._weight, self._bias, self._epsilon)


class SiglipLayer:
    def __init__(self, config: Any, weights: Weights, attention: Attention) -> None:
        self._heads = config.num_attention_heads
        self._attention = attention
        self._attention_norm = LayerNorm(weights.under("layer_norm1"), config.layer_norm_eps)
        self._qkv = weights.under("self_attn").linear("q_proj", "k_proj", "v_proj", many_rows=True)
        self._out = weights.linear("self_attn.out_proj", many_rows=True)
        self._mlp_norm = LayerNorm(weights.under("layer_norm2"), config.layer_norm_eps)
        self._up = weights.linear("mlp.fc1", many_rows=True)
        self._down = weights.linear("mlp.fc2", many_rows=True)

    def __call__(self, hidden: Tensor, tiles: int) -> Tensor:
        qkv = self._qkv(self._attention_norm(hidden))
        qkv = qkv.view(tiles, len(hidden) // tiles, 3, self._heads, -1).permute(2, 0, 3, 1, 4)
        attended = self._attention(*qkv).transpose(1, 2).reshape(hidden.shape)
        hidden = self._out.add_to(hidden, attended)
        return self._down.add_to(hidden, self._up.gelu(self._mlp_norm(hidden)))


class Siglip:
    def __init__(self, config: Any, weights: Weights) -> None:
        if config.hidden_act != "gelu_pytorch_tanh":
            raise JobError(f"The vision encoder's activation {config.hidden_act} is not supported.")
        self._patch_size = config.patch_size
        self._patches = weights.linear("embeddings.patch_embedding", many_rows=True)
        table = weights["embeddings.position_embedding.weight"]
        self._positions = table[_position_ids(math.isqrt(len(table))).to(table.device)]
        attention = make_attention(weights.placement)
        self._layers = [
            SiglipLayer(config, weights.under(f"encoder.layers.{index}"), attention)
            for index in range(config.num_hidden_layers)
        ]
        self._norm = LayerNorm(weights.under("post_layernorm"), config.layer_norm_eps)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Normalised, unpadded tiles of [tiles, 3, side, side] to [tiles, patches, features]."""
        tiles, size = len(pixels), self._patch_size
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
