"""The towers of SigLIP and CLIP, on tuned kernels. Each gives one vector for an image or a text."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.kernels.selection import make_encoder_attention
from mmbatch.models.nn.encoder_layer import MLP, LayerNorm
from mmbatch.models.nn.siglip import Siglip, patches_of, siglip_layers
from mmbatch.models.nn.weights import Weights


class SiglipImages:
    def __init__(self, config: Any, weights: Weights) -> None:
        weights = weights.under("vision_model")
        self._patches = Siglip(config, weights, in_buckets=False)
        head = weights.under("head")
        by_head = (3, config.num_attention_heads, -1)
        queries, keys, self._values = head["attention.in_proj_weight"].unflatten(0, by_head)
        query_bias, _, self._value_bias = head["attention.in_proj_bias"].unflatten(0, by_head)
        query = queries @ head["probe"].flatten() + query_bias
        self._probes = torch.einsum("hd,hdf->fh", query, keys) / query.shape[1] ** 0.5
        self._out = head.linear("attention.out_proj")
        self._norm = LayerNorm(head.under("layernorm"), config.layer_norm_eps)
        self._mlp = MLP.plain(head, "mlp.fc1", "mlp.fc2", config.hidden_act)

    def __call__(self, pixels: Tensor) -> Tensor:
        """The one query is constant, so no patch needs its key or its value projected."""
        patches = self._patches(pixels)
        pooled = (patches @ self._probes).softmax(1).transpose(1, 2) @ patches
        attended = torch.einsum("ihf,hdf->ihd", pooled, self._values) + self._value_bias
        hidden = self._out(attended.flatten(1).contiguous())
        return self._mlp.narrow.add_to(hidden, self._mlp.widen(self._norm(hidden)))


class ClipImages:
    def __init__(self, config: Any, weights: Weights) -> None:
        vision = weights.under("vision_model")
        self._patch_size = config.patch_size
        self._patches = vision.linear("embeddings.patch_embedding", many_rows=True)
        self._first = vision["embeddings.class_embedding"]
        self._positions = vision["embeddings.position_embedding.weight"]
        self._first_norm = LayerNorm(vision.under("pre_layrnorm"), config.layer_norm_eps)
        head_size = config.hidden_size // config.num_attention_heads
        self._attention = make_encoder_attention(weights.placement, head_size)
        self._layers = siglip_layers(config, vision, config.num_hidden_layers)
        self._norm = LayerNorm(vision.under("post_layernorm"), config.layer_norm_eps)
        self._projection = weights.linear("visual_projection")

    def __call__(self, pixels: Tensor) -> Tensor:
        count = len(pixels)
        patches = self._patches(patches_of(pixels, self._patch_size)).unflatten(0, (count, -1))
        tokens = torch.cat([self._first.expand(count, 1, -1), patches], 1) + self._positions
        hidden = self._first_norm(tokens).flatten(0, 1)
        attend = partial(self._attention.in_tiles, tiles=count)
        for layer in self._layers:
            hidden = layer(hidden, attend)
        return self._projection(self._norm(hidden.unflatten(0, (count, -1))[:, 0]))


class TextTower:
    def __init__(self, config: Any, weights: Weights, projection: str, pad_id: int | None) -> None:
        """SigLIP reads every text padded to its full length with `pad_id`. CLIP is causal."""
        text = weights.under("text_model")
        self._tokens = text["embeddings.token_embedding.weight"]
        self._positions = text["embeddings.position_embedding.weight"]
        self._layers = siglip_layers(config, text, config.num_hidden_layers)
        self._norm = LayerNorm(text.under("final_layer_norm"), config.layer_norm_eps)
        self._projection = weights.linear(projection)
        self._pad_id = pad_id

    def __call__(self, texts: Sequence[list[int]]) -> Tensor:
        is_causal = self._pad_id is None
        length = max(map(len, texts)) if is_causal else len(self._positions)
        padded = [text + [self._pad_id or 0] * (length - len(text)) for text in texts]
        token_ids = torch.tensor(padded, device=self._tokens.device)
        hidden = (self._tokens[token_ids] + self._positions[:length]).flatten(0, 1)

        def attend(qkv: Tensor) -> Tensor:
            queries, keys, values = qkv.unflatten(0, (len(texts), -1)).permute(2, 0, 3, 1, 4)
            attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=is_causal)
            return attended.transpose(1, 2).reshape(len(qkv), -1)

        for layer in self._layers:
            hidden = layer(hidden, attend)
        ends = [len(text) if is_causal else length for text in texts]
        last_rows = [number * length + end - 1 for number, end in enumerate(ends)]
        return self._projection(self._norm(hidden[last_rows]))
