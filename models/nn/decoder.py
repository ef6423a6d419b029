"""A Llama-style decoder over a packed batch of tokens. Its weights' names say which variety."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.kernels.rowwise import Rotation, Rowwise
from mmbatch.models.kernels.selection import make_linear, make_rowwise
from mmbatch.models.nn.lora import AdaptedLinear, Adapter, AdapterMasks
from mmbatch.models.nn.packed import Batch, PackedDecoder
from mmbatch.models.nn.rope import Rope
from mmbatch.models.nn.weights import Weights


class DecoderLayer:
    def __init__(self, config: Any, weights: Weights, adapters: Mapping[str, Adapter]) -> None:
        def linear(*names: str, fused: str = "") -> AdaptedLinear:
            if f"{fused}.weight" in weights:
                return AdaptedLinear(weights, adapters, fused)
            return AdaptedLinear(weights, adapters, *names)

        self._heads = config.num_attention_heads
        self._kv_heads = config.num_key_value_heads
        self._head_size = head_size(config)
        self._epsilon = config.rms_norm_eps
        self._steps = make_rowwise(weights.placement)
        self._attention_norm = weights["input_layernorm.weight"]
        self._qkv = linear(
            "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", fused="self_attn.qkv_proj"
        )
        self._head_norms = None
        if "self_attn.q_norm.weight" in weights:
            query = weights["self_attn.q_norm.weight"]
            key = weights["self_attn.k_norm.weight"]
            self._head_norms = torch.stack([query] * self._heads + [key] * self._kv_heads)
        self._out = linear("self_attn.o_proj")
        self._mlp_norm = weights["post_attention_layernorm.weight"]
        self._gate_and_up = linear("mlp.gate_proj", "mlp.up_proj", fused="mlp.gate_up_proj")
        self._down = linear("mlp.down_proj")

    def project(
        self, hidden: Tensor, rotation: Rotation, masks: AdapterMasks
    ) -> tuple[Tensor, Tensor]:
        """Queries, and keys with values, as `PagedStep` takes them."""
        heads = self._qkv(self._steps.normalise(hidden, self._attention_norm, self._epsilon), masks)
        heads = heads.unflatten(1, (-1, self._head_size))
        queries_and_keys = heads[:, : self._heads + self._kv_heads]
        if self._head_norms is None:
            self._steps.rotate_(queries_and_keys, rotation)
        else:
            norms = self._head_norms
            self._steps.normalise_and_rotate_(queries_and_keys, norms, self._epsilon, rotation)
        return heads[:, : self._heads], heads[:, self._heads :].unflatten(1, (2, -1))

    def finish(self, hidden: Tensor, attended: Tensor, masks: AdapterMasks) -> Tensor:
        hidden = self._out.add_to(hidden, attended, masks)
        normed = self._steps.normalise(hidden, self._mlp_norm, self._epsilon)
        return self._down.add_to(hidden, self._steps.gate(self._gate_and_up(normed, masks)), masks)


class Decoder(PackedDecoder):
    def __init__(
        self,
        config: Any,
        weights: Weights,
        head: Tensor | None,
        rope_axes: list[int] | None = None,
        adapters: Mapping[str, Adapter] | None = None,
    ) -> None:
        """`head` is the output layer's weight; None ties it to the token embeddings."""
        if config.hidden_act != "silu":
            raise JobError(f"The decoder's activation {config.hidden_act} is not supported.")
        self.placement = weights.placement
        self.context_tokens = context_tokens(config)
        self.heads = config.num_attention_heads
        self.kv_shape = (config.num_hidden_layers, config.num_key_value_heads, head_size(config))
        self._embeddings = weights["embed_tokens.weight"]
        self.vocabulary_size = len(self._embeddings)
        self.rope = Rope(config, head_size(config), weights.placement, rope_axes)
        adapters = adapters or {}
        self._layers: list[DecoderLayer] = []
        for index in range(config.num_hidden_layers):
            prefix = f"layers.{index}"
            layer_adapters = {name: adapter.under(prefix) for name, adapter in adapters.items()}
            self._layers.append(DecoderLayer(config, weights.under(prefix), layer_adapters))
        self._steps = Rowwise()  # the last norm sees few rows, so the portable kernel serves
        self._norm = weights["norm.weight"]
        self._epsilon = config.rms_norm_eps
        self._head = make_linear(self._embeddings if head is None else head, None)

    def regime(self, sequence_length: int) -> int:
        return self.rope.regime(sequence_length)

    def __call__(self, batch: Batch) -> Tensor:
        hidden = F.embedding(batch.token_ids, self._embeddings)
        masks = batch.adapters
        deepstack: list[Tensor] = []
        if batch.media is not None:
            media, *deepstack = batch.media.split(hidden.shape[1], 1)
            hidden.index_copy_(0, batch.media_rows, media)
        rotation = self.rope(batch.positions, batch.regimes)
        for index, layer in enumerate(self._layers):
            if 0 < index <= len(deepstack):
                hidden.index_add_(0, batch.media_rows, deepstack[index - 1])
            attended = batch.attention(index, *layer.project(hidden, rotation, masks))
            if layer is self._layers[-1]:
                # The other rows have written their KV, and nothing more depends on them.
                rows = batch.logit_rows
                if not len(rows):
                    return hidden.new_empty(0, self.vocabulary_size)
                hidden = hidden[rows]
                attended = attended[rows]
                masks = {name: mask[rows] for name, mask in masks.items()}
            hidden = layer.finish(hidden, attended, masks)
        return self._head(self._steps.normalise(hidden, self._norm, self._epsilon))


def head_size(config: Any) -> int:
    stated = getattr(config, "head_dim", None)
    return int(stated or config.hidden_size // config.num_attention_heads)


def context_tokens(config: Any) -> int:
    """Within its window a sliding layer is a full one, so the context ends at the window."""
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None)
    if window and (not layer_types or "sliding_attention" in layer_types):
        return int(min(config.max_position_embeddings, window))
    return int(config.max_position_embeddings)
