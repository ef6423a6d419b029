"""Reads how a checkpoint is quantised, and says whether mmbatch can dequantise it."""

import math
from pathlib import Path
from typing import Any

from mmbatch.models.nn.files.layout import read_json, tensor_shapes, weight_files

CONFIG_KEYS = ("quantization_config", "compression_config")
FP8_METHODS = ("fp8", "fbgemm_fp8")
COMPRESSED = "compressed-tensors"
FORMATS = ("dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
NUMBERS = (("float", 8), ("int", 8), ("int", 4))
STRATEGIES = ("tensor", "channel", "group", "block", None)


def settings_of(folder: Path) -> dict[str, Any]:
    """Empty for a model with float weights."""
    config = read_json(folder / "config.json")
    for section in (config, config.get("text_config") or {}):
        for key in CONFIG_KEYS:
            if section.get(key):
                return dict(section[key])
    return {}


def weight_schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Of compressed-tensors: how each group of layers keeps its weights."""
    schemes: list[dict[str, Any]] = []
    for group in (settings.get("config_groups") or {}).values():
        if not isinstance(group, dict):  # the name of a preset, with its layers
            schemes.append({"format": "preset"})
        elif group.get("weights"):
            stored_as = group.get("format") or settings.get("format", "dense")
            schemes.append({"type": "int", "num_bits": 8, **group["weights"], "format": stored_as})
    return schemes


def obstacle(folder: Path) -> str | None:
    """Why mmbatch can't dequantise the model, if it is quantised and mmbatch can't."""
    settings = settings_of(folder)
    method = settings.get("quant_method")
    if not settings or method in FP8_METHODS:
        return None
    if method != COMPRESSED:
        return f"it is quantised with {method or 'an unnamed method'}"
    if settings.get("transform_config"):
        return f"it is quantised with {method}, with transforms"
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return f"it is quantised with {method}, in a sparse format"
    for scheme in weight_schemes(settings):
        if scheme["format"] not in FORMATS:
            return f"it is quantised with {method}, in the format {scheme['format']}"
        number = (scheme["type"], scheme["num_bits"])
        if number not in NUMBERS or scheme.get("strategy") not in STRATEGIES:
            return f"it is quantised with {method}, to {number[0]}{number[1]}"
    return None


def memory_note(folder: Path) -> str | None:
    """For a model that is dequantised."""
    settings = settings_of(folder)
    if not settings or obstacle(folder):
        return None
    least_bits = min((scheme["num_bits"] for scheme in weight_schemes(settings)), default=8)
    stored_bytes = 0
    weights = 0
    for file in weight_files(folder):
        stored_bytes += file.stat().st_size
        for name, shape in tensor_shapes(file).items():
            if name.endswith("_packed"):
                weights += math.prod(shape) * 32 // least_bits
            elif not name.endswith(("_scale", "_zero_point")):
                weights += math.prod(shape)
    return (
        f"The model is quantised ({settings['quant_method']}), and is dequantised as it loads. "
        f"Its {_size(stored_bytes)} of weights take about {_size(2 * weights)} of memory in "
        f"bfloat16 or float16, and {_size(4 * weights)} in float32."
    )


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
