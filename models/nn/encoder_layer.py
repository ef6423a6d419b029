"""The transformer layer that the encoders share, on tuned kernels."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.kernels.linear import Linear
from mmbatch.models.nn.weights import Weights

Step = Callable[[Tensor], Tensor]
FUSED_GELUS = {"gelu": True, "gelu_pytorch_tanh": False}  # whether each is the exact one


class LayerForm(NamedTuple):
    """Of a layer whose attention is `self_attn`, with a projection for each of its three inputs."""

    attention_norm: str
    mlp_norm: str
    mlp: str  # what the names of fc1 and fc2 begin with
    heads: int
    epsilon: float
    activation: str


class LayerNorm:
    def __init__(self, weights: Weights, epsilon: float) -> None:
        self._weight = weights["weight"]
        self._bias = weights["bias"]
        self._epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self._weight, self._bias, self._epsilon)


def activation(name: str) -> Step:
    from transformers.activations import ACT2FN  # slow, and a warm run needs no encoder

    if name not in ACT2FN:
        raise JobError(f"The encoder's activation {name} is not supported.")
    function: Step = ACT2FN[name]
    return function


class MLP(NamedTuple):
    widen: Step
    narrow: Linear

    @classmethod
    def plain(cls, weights: Weights, up: str, down: str, activation_name: str) -> "MLP":
        """Two layers, with an activation between them."""
        first = weights.bulk_linear(up)
        second = weights.bulk_linear(down)
        if activation_name in FUSED_GELUS:
            return cls(partial(first.gelu, exact=FUSED_GELUS[activation_name]), second)
        activate = activation(activation_name)
        return cls(lambda x: activate(first(x)), second)


class EncoderLayer(NamedTuple):
    heads: int
    attention_norm: Step
    qkv: Linear
    out: Linear
    mlp_norm: Step
    mlp: MLP

    @classmethod
    def of_form(cls, form: LayerForm, weights: Weights) -> "EncoderLayer":
        return cls(
            form.heads,
            LayerNorm(weights.under(form.attention_norm), form.epsilon),
            weights.under("self_attn").bulk_linear("q_proj", "k_proj", "v_proj"),
            weights.bulk_linear("self_attn.out_proj"),
            LayerNorm(weights.under(form.mlp_norm), form.epsilon),
            MLP.plain(weights, f"{form.mlp}fc1", f"{form.mlp}fc2", form.activation),
        )

    def __call__(self, hidden: Tensor, attend: Step) -> Tensor:
        """`hidden` is [rows, features], and is overwritten.

        `attend` takes [rows, 3, heads, head size], and gives [rows, features].
        """
        qkv = self.qkv(self.attention_norm(hidden)).view(len(hidden), 3, self.heads, -1)
        hidden = self.out.add_to(hidden, attend(qkv))
        return self.mlp.narrow.add_to(hidden, self.mlp.widen(self.mlp_norm(hidden)))
