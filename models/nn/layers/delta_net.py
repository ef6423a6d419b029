"""Gated DeltaNet: the recurrent layer that stands in for attention in Qwen3.5."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.kernels.recurrent.states import StateShape
from mmbatch.models.kernels.rowwise import Rotation
from mmbatch.models.nn.lora import AdaptedLinear
from mmbatch.models.nn.packed import Batch
from mmbatch.models.nn.weights import Weights


class DeltaNet:
    def __init__(self, config: Any, weights: Weights, shape: StateShape, cache_layer: int) -> None:
        weights = weights.under("linear_attn")
        self._cache_layer = cache_layer
        self._epsilon = config.rms_norm_eps
        self._project = weights.decoder_linear("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
        self._widths = [shape.channels, shape.heads * shape.value_size, shape.heads, shape.heads]
        self._taps = weights.in_float32("conv1d.weight").flatten(1).T.contiguous()
        self._decay_rates = -weights.in_float32("A_log").exp()
        self._time_bias = weights.in_float32("dt_bias")
        self._norm = weights.in_float32("norm.weight")
        self.out = AdaptedLinear(weights, {}, "out_proj")

    def __call__(self, x: Tensor, batch: Batch, rotation: Rotation) -> Tensor:
        """What `out` takes. The layer knows its tokens' order, and needs no rotation."""
        assert batch.recurrence
        inputs, gates, strengths, times = self._project(x).split(self._widths, 1)
        log_decays = self._decay_rates * F.softplus(times.float() + self._time_bias)
        strengths = strengths.float().sigmoid()
        read = batch.recurrence(self._cache_layer, inputs, self._taps, log_decays, strengths)
        normed = torch.rms_norm(read, read.shape[-1:], self._norm, self._epsilon)
        return normed.flatten(1).mul_(F.silu(gates.float())).to(x.dtype)


def recurrent_layers(config: Any) -> list[int]:
    layer_types = getattr(config, "layer_types", None) or []
    return [index for index, kind in enumerate(layer_types) if kind == "linear_attention"]


def state_shape(config: Any) -> StateShape | None:
    """None for a model with no recurrent layer."""
    layers = len(recurrent_layers(config))
    if not layers:
        return None
    return StateShape(
        layers=layers,
        heads=config.linear_num_value_heads,
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        tail_tokens=config.linear_conv_kernel_dim - 1,
    )
