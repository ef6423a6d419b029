"""The arithmetic that a workload needs, and how fast this machine multiplies matrices."""

import time
from typing import Any

import torch
from transformers import AutoConfig

from mmbatch.models.hardware import Placement, choose_placement
from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.selection import make_linear

SECONDS = 1.0
GPU_SIDE = 8192
GPU_CALLS = 20  # between two waits


def product_rate() -> float:
    """FLOP a second in the default precision: the faster of torch's kernel and the tuned one."""
    placement = choose_placement()
    if placement.device.type == "cuda":
        return _gpu_product_rate(placement)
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


def _gpu_product_rate(placement: Placement) -> float:
    x = torch.randn(GPU_SIDE, GPU_SIDE, device=placement.device, dtype=placement.dtype)
    layer = Linear(torch.randn_like(x), None)
    float(layer(x)[0, 0])
    started = time.perf_counter()
    calls = 0
    while time.perf_counter() - started < SECONDS:
        for _ in range(GPU_CALLS):
            layer(x)
        torch.cuda.synchronize()
        calls += GPU_CALLS
    return 2 * GPU_SIDE**3 * calls / (time.perf_counter() - started)


def needed_flop(report: dict[str, Any]) -> float | None:
    """For SmolVLM and Qwen2.5-VL, with each distinct item and prefix once.

    The decoder's attention is left out.
    """
    config = AutoConfig.from_pretrained(report["job"]["model"])
    if config.model_type == "smolvlm":
        unit = _smolvlm_unit(config)
    elif config.model_type == "qwen2_5_vl":
        unit = _qwen_unit(config, report["encoder_units"] / max(1, report["media_encoded"]))
    else:
        return None
    text = config.text_config
    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    heads = 2 * (text.num_attention_heads + text.num_key_value_heads) * head_size
    token = text.num_hidden_layers * text.hidden_size * (heads + 3 * text.intermediate_size)
    # A row's last token is never fed back.
    fed = report["prefill_tokens"] + max(0, report["output_tokens"] - report["rows_answered"])
    logits = report["output_tokens"] * text.hidden_size * text.vocab_size
    return 2.0 * (report["encoder_units"] * unit + fed * token + logits)


def _smolvlm_unit(config: Any) -> float:
    """Multiplications for one row of embeddings."""
    vision = config.vision_config
    patches = (vision.image_size // vision.patch_size) ** 2
    width = vision.hidden_size
    layer = width * (4 * width + 2 * vision.intermediate_size + 2 * patches)
    ends = width * (3 * vision.patch_size**2 + config.text_config.hidden_size)
    return config.scale_factor**2 * (vision.num_hidden_layers * layer + ends)


def _qwen_unit(config: Any, units_an_image: float) -> float:
    """The same. Most layers attend within a window, and a few to the whole image."""
    vision = config.vision_config
    merged = vision.spatial_merge_size**2
    width = vision.hidden_size
    patches = merged * units_an_image
    window = min(patches, (vision.window_size // vision.patch_size) ** 2)
    whole_layers = len(vision.fullatt_block_indexes)
    attended = whole_layers * patches + (vision.depth - whole_layers) * window
    layers = width * (vision.depth * (4 * width + 3 * vision.intermediate_size) + 2 * attended)
    pixels = 3 * vision.temporal_patch_size * vision.patch_size**2
    merger = merged * width * (merged * width + vision.out_hidden_size)
    return merged * (layers + width * pixels) + merger
