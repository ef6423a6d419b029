"""A Llama-style decoder over a packed batch of tokens."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.kernels.linear import make_linear
from mmbatch.models.kernels.paged import PagedAttention
from mmbatch.models.rope import Rope, Rotation
from mmbatch.models.weights import Weights


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, from many sequences, end to end."""

    token_ids: Tensor
    positions: Tensor
    media_rows: Tensor | None  # the rows that take `media` in place of their token's embedding
    media: Tensor | None
    logit_rows: Tensor
    attention: PagedAttention


class DecoderLayer:
    def __init__(self, config: Any, weights: Weights, head_size: int) -> None:
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._head_size = head_size
        self._epsilon = config.rms_norm_eps
        self._attention_norm = weights["input_layernorm.weight"]
        self._qkv = weights.under("self_attn").linear("q_proj", "k_proj", "v_proj")
        self._out = weights.linear("self_attn.o_proj")
        self._mlp_norm = weights["post_attention_layernorm.weight"]
        self._gate_and_up = weights.linear("mlp.gate_proj", "mlp.up_proj")
        self._down = weights.linear("mlp.down_proj")

    def project(self, hidden: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Queries, and keys with values, as `PagedAttention` takes them."""
        heads = self._qkv(_norm(hidden, self._attention_norm, self._epsilon))
        heads = heads.unflatten(1, (-1, self._head_size))
        rotation.apply_(heads[:, : self._heads + self._kv_heads])
        return heads[:, : self._heads], heads[:, self._heads :].unflatten(1, (2, -1))

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = self._out.add_to(hidden, attended)
        gate, up = self._gate_and_up(_norm(hidden, self._mlp_norm, self._epsilon)).chunk(2, -1)
        return self._down.add_to(hidden, F.silu(gate).mul_(up))


class Decoder:
    def __init__(self, config: Any, weights: Weights, head: Tensor | None) -> None:
        """`head` is the output layer's weight; None ties it to the token embeddings."""
        if config.hidden_act != "silu":
            raise JobError(f"The decoder's activation {config.hidden_act} is not supported.")
        head_size = getattr(config, "head_dim", None)
        head_size = head_size or config.hidden_size // config.num_attention_heads
        self.placement = weights.placement
        self.context_tokens: int = config.max_position_embeddings
        self.kv_shape = (config.num_hidden_layers, config.num_key_value_heads, head_size)
        self._embeddings = weights["embed_tokens.weight"]
        self.vocabulary_size = len(self._embeddings)
        self._rope = Rope(config, head_size, weights.placement)
        self._layers = [
            DecoderLayer(config, weights.under(f"layers.{index}"), head_size)
            for index in range(config.num_hidden_layers)
        ]
        self._norm, self._epsilon = weights["norm.weight"], config.rms_norm_eps
        self._head = make_linear(self._embeddings if head is None else head, None)

    def __call__(self, batch: Batch) -> Tensor:
        """Write the batch's KV, and return the logits of its `logit_rows`."""
        hidden = F.embedding(batch.token_ids, self._embeddings)
        if batch.media_rows is not None and batch.media is not None:
            hidden.index_copy_(0, batch.media_rows, batch.media)
        rotation = self._rope(batch.positions)
        for index, layer in enumerate(self._layers):
            attended = batch.attention(index, *layer.project(hidden, rotation))
            if layer is self._layers[-1]:
                # The other rows have written their KV, and nothing more depends on them.
                if not len(batch.logit_rows):
                    return hidden.new_empty(0, self.vocabulary_size)
                hidden, attended = hidden[batch.logit_rows], attended[batch.logit_rows]
            hidden = layer.finish(hidden, attended)
        return self._head(_norm(hidden, self._norm, self._epsilon))


def _norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.rms_norm(x, x.shape[-1:], weight, epsilon)
