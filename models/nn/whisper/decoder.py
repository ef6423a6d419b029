"""Whisper's decoder, for a batch of windows in step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.hardware import to_device
from mmbatch.models.kernels.cross_attention import make_cross_attention
from mmbatch.models.nn.encoder_layer import LayerNorm
from mmbatch.models.nn.weights import Weights
from mmbatch.models.nn.whisper.encoder import EPSILON
from mmbatch.models.nn.whisper.memory import GrowingMemory, Memory

PREFILL_TOKENS = 16  # at once; cross-attention holds each as wide as the model, for every head


def lacks_language(start_tokens: list[int]) -> bool:
    """Until it is known, the language's place holds the first token again."""
    return start_tokens[1:2] == start_tokens[:1]


class _Layer:
    def __init__(self, number: int, weights: Weights, heads: int) -> None:
        self._number = number
        self._heads = heads
        self._attention_norm = LayerNorm(weights.under("self_attn_layer_norm"), EPSILON)
        self._cross_norm = LayerNorm(weights.under("encoder_attn_layer_norm"), EPSILON)
        self._mlp_norm = LayerNorm(weights.under("final_layer_norm"), EPSILON)
        self._qkv = weights.under("self_attn").decoder_linear("q_proj", "k_proj", "v_proj")
        self._out = weights.decoder_linear("self_attn.out_proj")
        cross = weights.under("encoder_attn")
        self._cross_query = cross.decoder_linear("q_proj")
        self._cross_attention = make_cross_attention(
            cross["k_proj.weight"].unflatten(0, (heads, -1)),
            cross["v_proj.weight"].unflatten(0, (heads, -1)),
            cross["v_proj.bias"],
        )
        self._cross_out = cross.decoder_linear("out_proj")
        self._up = weights.decoder_linear("fc1")
        self._down = weights.decoder_linear("fc2")

    def __call__(self, hidden: Tensor, windows: int, memory: Memory) -> Tensor:
        """`hidden` is [windows * tokens, features]."""
        qkv = self._qkv(self._attention_norm(hidden))
        qkv = qkv.view(windows, len(hidden) // windows, 3, self._heads, -1)
        attended = memory.attend(self._number, qkv.permute(2, 0, 3, 1, 4))
        hidden = self._out.add_to(hidden, attended.transpose(1, 2).reshape(hidden.shape))
        queries = self._cross_query(self._cross_norm(hidden))
        heard = self._cross_attention(queries, memory.windows, memory.padding)
        hidden = self._cross_out.add_to(hidden, heard)
        widened = self._up.gelu(self._mlp_norm(hidden), exact=True)
        return self._down.add_to(hidden, widened)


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
            _Layer(index, weights.under(f"layers.{index}"), config.decoder_attention_heads)
            for index in range(config.decoder_layers)
        ]
        self._norm = LayerNorm(weights.under("layer_norm"), EPSILON)
        self._head = weights.decoder_layer(self._tokens if head is None else head)
        self.generation = generation
        self._languages = sorted(getattr(generation, "lang_to_id", {}).values())
        self._suppressed = self._on_device(generation.suppress_tokens or [])
        self._suppressed_first = self._on_device(generation.begin_suppress_tokens or [])
        self._memory = GrowingMemory(torch.empty(0))

    def opening_logits(self, windows: Tensor) -> Tensor:
        """Those after the first token, which name the language. This ends any earlier batch."""
        self._memory = GrowingMemory(to_device(windows, self.placement.device))
        first_tokens = [[self.generation.decoder_start_token_id]] * len(windows)
        return self._next_logits(self._on_device(first_tokens)).float()

    def begin(
        self, windows: Tensor, start_tokens: list[list[int]], glossary: Sequence[int] = ()
    ) -> tuple[Tensor, list[float]]:
        """The first logits, and for each window the model's belief that it holds no speech.

        A window whose start tokens leave the language open gets the likeliest. The `glossary`
        comes before them, and has no say in the language or that belief.
        Later steps may overwrite `windows`.
        """
        opening = self.opening_logits(windows)
        no_speech = opening.softmax(-1)[:, self.generation.no_timestamps_token_id - 1]
        token_ids = self._on_device(start_tokens)
        if any(map(lacks_language, start_tokens)):
            languages = self._on_device(self._languages)
            likeliest = languages[opening[:, languages].argmax(-1)]
            is_open = token_ids[:, 1] == token_ids[:, 0]
            token_ids[:, 1] = torch.where(is_open, likeliest, token_ids[:, 1])
        if glossary:
            self._memory = GrowingMemory(self._memory.windows)
            before = self._on_device([list(glossary)] * len(token_ids))
            for some in torch.cat([before, token_ids], 1).split(PREFILL_TOKENS, 1):
                logits = self._next_logits(some)
        elif token_ids.shape[1] > 1:
            logits = self._next_logits(token_ids[:, 1:])
        else:
            logits = opening
        logits = self.suppress(logits)
        return logits.index_fill_(1, self._suppressed_first, -torch.inf), no_speech.tolist()

    def advance(self, kept: list[int], tokens: list[int]) -> Tensor:
        """The next logits of the windows at the places `kept`, each after its new token."""
        if len(kept) < len(self._memory.windows):
            self._memory.keep(kept)
        return self.suppress(self._next_logits(self._on_device(tokens).unsqueeze(1)))

    def hand_over(self) -> GrowingMemory:
        """The batch that has begun, for a caller that goes on with it through `logits`."""
        begun = self._memory
        self._memory = GrowingMemory(torch.empty(0))
        return begun

    def logits(self, token_ids: Tensor, positions: Tensor, memory: Memory) -> Tensor:
        """Those after the last of [windows, tokens], with no token suppressed."""
        hidden = self._tokens.index_select(0, token_ids.flatten()).unflatten(0, token_ids.shape)
        hidden = hidden.add_(self._positions.index_select(0, positions)).flatten(0, 1)
        for layer in self._layers:
            hidden = layer(hidden, len(token_ids), memory)
        return self._head(self._norm(hidden.view(*token_ids.shape, -1).select(1, -1)))

    def suppress(self, logits: Tensor) -> Tensor:
        return logits.index_fill_(1, self._suppressed, -torch.inf)

    def _next_logits(self, token_ids: Tensor) -> Tensor:
        done = self._memory.tokens
        positions = torch.arange(done, done + token_ids.shape[1], device=token_ids.device)
        return self.logits(token_ids, positions, self._memory)

    def _on_device(self, numbers: list[Any]) -> Tensor:
        return to_device(np.array(numbers, np.int64), self.placement.device)
