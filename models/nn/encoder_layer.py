"""The transformer layer that SigLIP and Whisper's encoder share, on tuned kernels."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.kernels.attention import EncoderAttention
from mmbatch.models.nn.weights import Weights


class LayerForm(NamedTuple):
    attention_norm: str
    mlp_norm: str
    mlp: str  # what the names of fc1 and fc2 begin with
    heads: int
    epsilon: float
    exact_gelu: bool


class LayerNorm:
    def __init__(self, weights: Weights, epsilon: float) -> None:
        self._weight = weights["weight"]
        self._bias = weights["bias"]
        self._epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self._weight, self._bias, self._epsilon)


class EncoderLayer:
    def __init__(self, form: LayerForm, weights: Weights, attention: EncoderAttention) -> None:
        self._form = form
        self._attention = attention
        self._attention_norm = LayerNorm(weights.under(form.attention_norm), form.epsilon)
        self._qkv = weights.under("self_attn").bulk_linear("q_proj", "k_proj", "v_proj")
        self._out = weights.bulk_linear("self_attn.out_proj")
        self._mlp_norm = LayerNorm(weights.under(form.mlp_norm), form.epsilon)
        self._up = weights.bulk_linear(f"{form.mlp}fc1")
        self._down = weights.bulk_linear(f"{form.mlp}fc2")

    def __call__(self, hidden: Tensor, tiles: int) -> Tensor:
        """`hidden` is [tiles * tokens, features], and is overwritten."""
        qkv = self._qkv(self._attention_norm(hidden))
        qkv = qkv.view(tiles, len(hidden) // tiles, 3, self._form.heads, -1).permute(2, 0, 3, 1, 4)
        attended = self._attention(*qkv).transpose(1, 2).reshape(hidden.shape)
        hidden = self._out.add_to(hidden, attended)
        widened = self._up.gelu(self._mlp_norm(hidden), exact=self._form.exact_gelu)
        return self._down.add_to(hidden, widened)
