"""A decoder layer's attention, over the paged KV cache."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mmbatch.models.kernels.paged import AttentionForm
from mmbatch.models.kernels.rowwise import Rotation
from mmbatch.models.kernels.selection import make_rowwise
from mmbatch.models.nn.layers.norm import QWEN3_5_TYPES, Norm
from mmbatch.models.nn.lora import AdaptedLinear, Adapter
from mmbatch.models.nn.packed import Batch
from mmbatch.models.nn.weights import Weights


class SelfAttention:
    def __init__(
        self,
        config: Any,
        weights: Weights,
        adapters: Mapping[str, Adapter],
        cache_layer: int,
        window: int | None,
    ) -> None:
        self._heads = config.num_attention_heads
        self._kv_heads = config.num_key_value_heads
        self._head_size = head_size(config)
        self._is_gated = config.model_type in QWEN3_5_TYPES
        self._cache_layer = cache_layer
        self._form = AttentionForm(window=window)
        self._steps = make_rowwise(weights.placement)
        names = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]
        if "self_attn.qkv_proj.weight" in weights:
            names = ["self_attn.qkv_proj"]
        self._qkv = AdaptedLinear(weights, adapters, *names)
        self._head_norms = None
        if "self_attn.q_norm.weight" in weights:
            queries = [weights["self_attn.q_norm.weight"]] * self._heads
            keys = [weights["self_attn.k_norm.weight"]] * self._kv_heads
            self._head_norms = Norm(config, torch.stack(queries + keys))
        self.out = AdaptedLinear(weights, adapters, "self_attn.o_proj")

    def __call__(self, x: Tensor, batch: Batch, rotation: Rotation) -> Tensor:
        """What `out` takes."""
        heads = self._qkv(x, batch.adapters).unflatten(1, (-1, self._head_size))
        gates = None
        if self._is_gated:  # each query is followed by the gate of its result
            gates = heads[:, 1 : 2 * self._heads : 2].sigmoid()
            heads = torch.cat([heads[:, : 2 * self._heads : 2], heads[:, 2 * self._heads :]], 1)
        queries_and_keys = heads[:, : self._heads + self._kv_heads]
        if self._head_norms:
            self._head_norms.apply_and_rotate_(queries_and_keys, rotation)
        else:
            self._steps.rotate_(queries_and_keys, rotation)
        queries = heads[:, : self._heads]
        keys_and_values = heads[:, self._heads :].unflatten(1, (2, -1))
        attended = batch.attention(self._cache_layer, queries, keys_and_values, self._form)
        return attended if gates is None else attended.mul_(gates.flatten(1))


def head_size(config: Any) -> int:
    stated = getattr(config, "head_dim", None)
    return int(stated or config.hidden_size // config.num_attention_heads)


def sliding_window(config: Any, layer: int) -> int | None:
    """As in transformers, a type of model that has no windows ignores the key."""
    window = config.sliding_window if hasattr(type(config), "sliding_window") else None
    if not window or window >= config.max_position_embeddings:
        return None
    has_layer_types = hasattr(type(config), "layer_types") and config.layer_types
    if has_layer_types and config.layer_types[layer] != "sliding_attention":
        return None
    return int(window)
