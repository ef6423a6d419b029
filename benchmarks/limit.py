"""The arithmetic that a workload needs, and how fast this machine multiplies matrices."""

import time
from typing import Any

import torch
from transformers import AutoConfig

from mmbatch.models.hardware import choose_placement
from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.selection import make_linear

SECONDS = 1.0


def product_rate() -> float:
    """FLOP a second in the default precision: the faster of torch's kernel and the tuned one."""
    placement = choose_placement()
    x = torch.randn(2048, 768).bfloat16().to(placement.device, placement.dtype)
    weight = torch.randn(3072, 768).bfloat16().to(placement.device, placement.dtype)
    rates = []
    for layer in (Linear(weight, None), make_linear(weight, None, many_rows=True)):
        layer(x)
        started = time.perf_counter()
        calls = 0
        while time.perf_counter() - started < SECONDS:
            float(layer(x)[0, 0])
            calls += 1
        rates.append(2 * x.numel() * len(weight) * calls / (time.perf_counter() - started))
    return max(rates)


def needed_flop(report: dict[str, Any]) -> float | None:
    """For SmolVLM, with each distinct item and prefix once. The decoder's attention is left out."""
    config = AutoConfig.from_pretrained(report["job"]["model"])
    if config.model_type != "smolvlm":
        return None
    vision = config.vision_config
    text = config.text_config
    patches = (vision.image_size // vision.patch_size) ** 2
    width = vision.hidden_size
    layer = width * (4 * width + 2 * vision.intermediate_size + 2 * patches)
    patch = vision.num_hidden_layers * layer + width * (3 * vision.patch_size**2 + text.hidden_size)
    heads = 2 * (text.num_attention_heads + text.num_key_value_heads) * text.head_dim
    token = text.num_hidden_layers * text.hidden_size * (heads + 3 * text.intermediate_size)
    # A row's last token is never fed back.
    fed = report["prefill_tokens"] + max(0, report["output_tokens"] - report["rows"])
    logits = report["output_tokens"] * text.hidden_size * text.vocab_size
    return 2.0 * (report["encoder_units"] * config.scale_factor**2 * patch + fed * token + logits)
