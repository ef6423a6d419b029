"""A Llama-style decoder over a packed batch. Its configuration and weights say which variety."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.nn.layers.delta_net import DeltaNet, recurrent_layers, state_shape
from mmbatch.models.nn.layers.mlp import make_mlp
from mmbatch.models.nn.layers.norm import Norm
from mmbatch.models.nn.layers.self_attention import SelfAttention, head_size, sliding_window
from mmbatch.models.nn.lora import Adapter, AdapterMasks
from mmbatch.models.nn.packed import Batch, PackedDecoder
from mmbatch.models.nn.rope import Rope
from mmbatch.models.nn.weights import Weights


class DecoderLayer:
    def __init__(
        self, config: Any, weights: Weights, adapters: Mapping[str, Adapter], index: int
    ) -> None:
        self.mixer_norm = Norm(config, weights["input_layernorm.weight"])
        self.mixer = _make_mixer(config, weights, adapters, index)
        self._mlp_norm = Norm(config, weights["post_attention_layernorm.weight"])
        self.mlp = make_mlp(config, weights, adapters, index)

    def finish(self, hidden: Tensor, mixed: Tensor, masks: AdapterMasks) -> Tensor:
        """The part of the layer that takes each token alone."""
        hidden = self.mixer.out.add_to(hidden, mixed, masks)
        return self.mlp.add_to(hidden, self._mlp_norm(hidden), masks)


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
        layers = range(config.num_hidden_layers)
        attention_layers = len(layers) - len(recurrent_layers(config))
        self.kv_shape = (max(attention_layers, 1), config.num_key_value_heads, head_size(config))
        self.state_shape = state_shape(config)
        windows = [sliding_window(config, index) for index in layers]
        self.shortest_window = min(filter(None, windows), default=None)
        embeddings = weights["embed_tokens.weight"]
        self._embeddings = _narrowed_if_exact(embeddings)
        self.vocabulary_size = len(embeddings)
        self.rope = Rope(config, head_size(config), weights.placement, rope_axes)
        adapters = adapters or {}
        self._layers: list[DecoderLayer] = []
        for index in layers:
            prefix = f"layers.{index}"
            layer_adapters = {name: adapter.under(prefix) for name, adapter in adapters.items()}
            self._layers.append(DecoderLayer(config, weights.under(prefix), layer_adapters, index))
        self.suits_graphs = all(layer.mlp.suits_graphs for layer in self._layers)
        self._norm = Norm(config, weights["norm.weight"])
        self._head = weights.decoder_layer(embeddings if head is None else head)

    def regime(self, sequence_length: int) -> int:
        return self.rope.regime(sequence_length)

    def __call__(self, batch: Batch) -> Tensor:
        hidden = F.embedding(batch.token_ids, self._embeddings).to(self.placement.dtype)
        masks = batch.adapters
        deepstack: list[Tensor] = []
        if batch.media is not None:
            media, *deepstack = batch.media.split(hidden.shape[1], 1)
            hidden.index_copy_(0, batch.media_rows, media)
        rotation = self.rope(batch.positions, batch.regimes)
        for index, layer in enumerate(self._layers):
            if 0 < index <= len(deepstack):
                hidden.index_add_(0, batch.media_rows, deepstack[index - 1])
            mixed = layer.mixer(layer.mixer_norm(hidden), batch, rotation)
            if layer is self._layers[-1]:
                # The other rows have written their KV, and nothing more depends on them.
                rows = batch.logit_rows
                if not len(rows):
                    return hidden.new_empty(0, self.vocabulary_size)
                hidden = hidden[rows]
                mixed = mixed[rows]
                masks = {name: mask[rows] for name, mask in masks.items()}
            hidden = layer.finish(hidden, mixed, masks)
        return self._head(self._norm(hidden))


def context_tokens(config: Any) -> int:
    return int(config.max_position_embeddings)


def _narrowed_if_exact(table: Tensor) -> Tensor:
    """Most models were trained in bfloat16, so on a CPU in float32 half of each number is zeros."""
    if not table.is_cpu or table.dtype != torch.float32:
        return table
    is_exact = not any((rows.view(torch.int32) & 0xFFFF).any() for rows in table.split(4096))
    return table.bfloat16() if is_exact else table


def _make_mixer(
    config: Any, weights: Weights, adapters: Mapping[str, Adapter], index: int
) -> SelfAttention | DeltaNet:
    """The KV cache and the states each count only their own kind of layer."""
    recurrent = recurrent_layers(config)
    recurrent_before = sum(other < index for other in recurrent)
    shape = state_shape(config)
    if shape and index in recurrent:
        return DeltaNet(config, weights, shape, recurrent_before)
    window = sliding_window(config, index)
    return SelfAttention(config, weights, adapters, index - recurrent_before, window)
