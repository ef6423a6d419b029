"""Puts the tuned kernels into a model of transformers. On a GPU, torch's own are the fast ones."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from mmbatch.models.hardware import Placement
from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.selection import make_encoder_attention, make_linear

ENCODER_ATTENTION = "mmbatch_encoder"
_IN_A_BLOCK = re.compile(r"\b(blocks?|layers?|encoders|h)\.\d+\.")
_ROUTER = re.compile(r"\b(gate|router|wg)\b")  # small, and some models read its weight themselves

_attention_for = functools.cache(make_encoder_attention)


def tune_decoder(model: Any, placement: Placement) -> None:
    layers = _linear_layers(model.get_decoder())
    head = model.get_output_embeddings()
    if type(head) is torch.nn.Linear:
        layers.append(head)
    for layer in layers:
        _replace(layer, functools.partial(make_linear, int8=placement.int8_decoder), placement)


def tune_encoders(model: Any, placement: Placement) -> None:
    in_decoder = set(model.get_decoder().modules())
    make = functools.partial(make_linear, many_rows=True, int8=placement.int8)
    for layer in _linear_layers(model):
        if layer not in in_decoder:
            _replace(layer, make, placement)
    if placement.device.type != "cpu":
        return
    _attention_for.cache_clear()  # so that this run's report names the kernel
    others = (model.config, model.config.get_text_config(), model.get_decoder().config)
    for module in model.modules():
        config = getattr(module, "config", None)
        is_of_encoder = module not in in_decoder and all(config is not other for other in others)
        if config and is_of_encoder and getattr(config, "_attn_implementation", "") == "sdpa":
            config._attn_implementation_internal = ENCODER_ATTENTION


def _linear_layers(module: Any) -> list[torch.nn.Linear]:
    return [
        layer
        for name, layer in module.named_modules()
        if type(layer) is torch.nn.Linear and _IN_A_BLOCK.search(name) and not _ROUTER.search(name)
    ]


def _replace(
    layer: torch.nn.Linear, make: Callable[[Tensor, Tensor | None], Linear], placement: Placement
) -> None:
    if layer.weight.dtype != placement.dtype or "forward" in vars(layer):
        return
    kernel = make(layer.weight.data, None if layer.bias is None else layer.bias.data)
    if type(kernel) is Linear:
        return

    def forward(x: Tensor) -> Tensor:
        if not x.numel():  # an expert that no token chose
            return x.new_empty(*x.shape[:-1], layer.out_features)
        return kernel(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)

    layer.forward = forward  # type: ignore[method-assign,assignment]
    # The kernel has the only copy. Code that computes with this one is found out by its NaNs.
    hollow = layer.weight.new_full((), torch.nan).expand(layer.weight.shape)
    layer.weight = torch.nn.Parameter(hollow, requires_grad=False)


def _encoder_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """The tuned kernel where every token sees all others, and else transformers' own."""
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    is_plain = attention_mask is None and options.get("position_bias") is None and not is_causal
    if not (is_plain and query.shape == key.shape == value.shape and query.dtype == value.dtype):
        attended, _ = sdpa_attention_forward(module, query, key, value, attention_mask, **options)
        return attended, None
    size = query.shape[-1]
    scale = options.get("scaling")
    if scale is not None and scale != size**-0.5:
        query = query * (scale * size**0.5)
    kernel = _attention_for(Placement(query.device, query.dtype), size)
    return kernel(query, key, value).transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(ENCODER_ATTENTION, _encoder_attention)
transformers.AttentionMaskInterface.register(ENCODER_ATTENTION, sdpa_mask)
