"""Whisper's encoder, on tuned kernels."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.kernels.selection import make_encoder_attention
from mmbatch.models.nn.encoder_layer import EncoderLayer, LayerForm, LayerNorm
from mmbatch.models.nn.weights import Weights

EPSILON = 1e-5
STRIDES = (1, 2)  # of the two convolutions


class SpeechEncoder:
    def __init__(self, config: Any, weights: Weights) -> None:
        if config.activation_function != "gelu":
            raise JobError(
                f"The encoder's activation {config.activation_function} is not supported."
            )
        heads = config.encoder_attention_heads
        form = LayerForm("self_attn_layer_norm", "final_layer_norm", "", heads, EPSILON, "gelu")
        self._attention = make_encoder_attention(weights.placement, config.d_model // heads)
        self._convolutions = [weights.linear(name, many_rows=True) for name in ("conv1", "conv2")]
        self._positions = weights["embed_positions.weight"]
        self._layers = [
            EncoderLayer.of_form(form, weights.under(f"layers.{index}"))
            for index in range(config.encoder_layers)
        ]
        self._norm = LayerNorm(weights.under("layer_norm"), EPSILON)

    def __call__(self, features: Tensor) -> Tensor:
        """[windows, mel bands, frames] to [windows, positions, features]."""
        windows = len(features)
        hidden = features.mT
        for layer, stride in zip(self._convolutions, STRIDES, strict=True):
            # A convolution is a product with each three neighbouring frames.
            neighbours = F.pad(hidden, (0, 0, 1, 1)).unfold(1, 3, stride).flatten(2).flatten(0, 1)
            hidden = layer.gelu(neighbours, exact=True).unflatten(0, (windows, -1))
        hidden = hidden.add_(self._positions).flatten(0, 1)
        attend = partial(self._attention.in_tiles, tiles=windows)
        for block in self._layers:
            hidden = block(hidden, attend)
        return self._norm(hidden).view(windows, -1, hidden.shape[1])
