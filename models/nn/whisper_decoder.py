"""Whisper's decoder, for a batch of windows in step."""

from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.kernels.selection import make_linear
from mmbatch.models.nn.encoder_layer import LayerNorm
from mmbatch.models.nn.weights import Weights
from mmbatch.models.nn.whisper_encoder import EPSILON


def lacks_language(start_tokens: list[int]) -> bool:
    """Until it is known, the language's place holds the first token again."""
    return start_tokens[1] == start_tokens[0]


class _CrossAttention:
    """Attention to the encoder's output itself, with the key and value weights moved to the
    queries' side. So no window is projected, no keys are kept, and a step reads half as much.
    """

    def __init__(self, weights: Weights, heads: int) -> None:
        self._query = weights.linear("q_proj")
        self.out = weights.linear("out_proj")
        self._key = weights["k_proj.weight"].unflatten(0, (heads, -1))
        self._value = weights["v_proj.weight"].unflatten(0, (heads, -1))
        self._value_bias = weights["v_proj.bias"]

    def __call__(self, x: Tensor, windows: Tensor) -> Tensor:
        heads, size, width = self._key.shape
        queries = self._query(x).view(-1, heads, size).transpose(0, 1) * size**-0.5
        queries = (queries @ self._key).transpose(0, 1).reshape(len(windows), 1, -1, width)
        heard = F.scaled_dot_product_attention(queries, windows[:, None], windows[:, None], scale=1)
        values: Tensor = heard.reshape(-1, heads, width).transpose(0, 1) @ self._value.mT
        return values.transpose(0, 1).flatten(1) + self._value_bias


class _Layer:
    def __init__(self, weights: Weights, heads: int) -> None:
        self._heads = heads
        self._attention_norm = LayerNorm(weights.under("self_attn_layer_norm"), EPSILON)
        self._cross_norm = LayerNorm(weights.under("encoder_attn_layer_norm"), EPSILON)
        self._mlp_norm = LayerNorm(weights.under("final_layer_norm"), EPSILON)
        self._qkv = weights.under("self_attn").linear("q_proj", "k_proj", "v_proj")
        self._out = weights.linear("self_attn.out_proj")
        self._cross_attention = _CrossAttention(weights.under("encoder_attn"), heads)
        self._up = weights.linear("fc1")
        self._down = weights.linear("fc2")

    def __call__(
        self, hidden: Tensor, past: Tensor | None, windows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`past`, and the second result, are KV as [2, windows, heads, tokens, size]."""
        count = len(hidden) // len(windows)
        qkv = self._qkv(self._attention_norm(hidden))
        qkv = qkv.view(len(windows), count, 3, self._heads, -1)
        queries, kv = qkv.permute(2, 0, 3, 1, 4).split([1, 2])
        if past is not None:
            kv = torch.cat([past, kv], 3)
        seen = hidden.new_ones((count, kv.shape[3]), dtype=torch.bool).tril(kv.shape[3] - count)
        attended = F.scaled_dot_product_attention(queries[0], kv[0], kv[1], seen)
        hidden = self._out.add_to(hidden, attended.transpose(1, 2).reshape(hidden.shape))
        heard = self._cross_attention(self._cross_norm(hidden), windows)
        hidden = self._cross_attention.out.add_to(hidden, heard)
        widened = self._up.gelu(self._mlp_norm(hidden), exact=True)
        return self._down.add_to(hidden, widened), kv


class SpeechDecoder:
    """`begin`, then `advance` until none is left."""

    def __init__(self, config: Any, generation: Any, weights: Weights) -> None:
        self.placement = weights.placement
        self.context_tokens = int(config.max_target_positions)
        head = weights.head("proj_out", tied=config.tie_word_embeddings)
        weights = weights.under("model.decoder")
        self._tokens = weights["embed_tokens.weight"]
        self._positions = weights["embed_positions.weight"]
        self._layers = [
            _Layer(weights.under(f"layers.{index}"), config.decoder_attention_heads)
            for index in range(config.decoder_layers)
        ]
        self._norm = LayerNorm(weights.under("layer_norm"), EPSILON)
        self._head = make_linear(self._tokens if head is None else head, None)
        self.generation = generation
        self._languages = sorted(getattr(generation, "lang_to_id", {}).values())
        self._cache: list[Tensor] = []
        self._windows = torch.empty(0)

    def opening_logits(self, windows: Tensor) -> Tensor:
        """Those after the first token, which name the language. This ends any earlier batch."""
        self._windows = windows.to(self.placement.device)
        self._cache = []
        first_tokens = torch.full((len(windows), 1), self.generation.decoder_start_token_id)
        return self._logits(first_tokens.to(self.placement.device)).float()

    def begin(self, windows: Tensor, start_tokens: list[list[int]]) -> tuple[Tensor, list[float]]:
        """The first logits, and for each window the model's belief that it holds no speech.

        A window whose start tokens leave the language open gets the likeliest.
        """
        opening = self.opening_logits(windows)
        no_speech = opening.softmax(-1)[:, self.generation.no_timestamps_token_id - 1]
        token_ids = torch.tensor(start_tokens).to(self.placement.device)
        if any(map(lacks_language, start_tokens)):
            languages = torch.tensor(self._languages).to(self.placement.device)
            likeliest = languages[opening[:, languages].argmax(-1)]
            is_open = token_ids[:, 1] == token_ids[:, 0]
            token_ids[:, 1] = torch.where(is_open, likeliest, token_ids[:, 1])
        logits = self._suppress(self._logits(token_ids[:, 1:]))
        logits[:, self.generation.begin_suppress_tokens or []] = -torch.inf
        return logits, no_speech.tolist()

    def advance(self, kept: list[int], tokens: list[int]) -> Tensor:
        """The next logits of the windows at the places `kept`, each after its new token."""
        if len(kept) < len(self._windows):
            rows = torch.tensor(kept).to(self.placement.device)
            self._windows = self._windows[rows]
            self._cache = [kv[:, rows] for kv in self._cache]
        return self._suppress(self._logits(torch.tensor(tokens)[:, None].to(self.placement.device)))

    def _logits(self, token_ids: Tensor) -> Tensor:
        done = self._cache[0].shape[3] if self._cache else 0
        hidden = self._tokens[token_ids] + self._positions[done : done + token_ids.shape[1]]
        hidden = hidden.flatten(0, 1)
        earlier = self._cache
        self._cache = []
        for layer, past in zip_longest(self._layers, earlier):
            hidden, kv = layer(hidden, past, self._windows)
            self._cache.append(kv)
        return self._head(self._norm(hidden.view(*token_ids.shape, -1)[:, -1]))

    def _suppress(self, logits: Tensor) -> Tensor:
        logits[:, self.generation.suppress_tokens or []] = -torch.inf
        return logits
