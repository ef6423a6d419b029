"""Pixels travel as bytes, a quarter of their size as floats, and are normalised on the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmbatch.models.hardware import Placement, to_device

KEEP_BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
"""Processor settings that leave the pixels as bytes."""


def pack_pixels(pixels: Tensor, setting: Callable[[str], Any]) -> dict[str, NDArray[Any]]:
    """The bytes, with the shift and divisor of the processor whose `setting`s are given."""
    scale = 1.0 / setting("rescale_factor") if setting("do_rescale") else 1.0
    mean = 0
    std = 1
    if setting("do_normalize"):
        mean = setting("image_mean")
        std = setting("image_std")
    return {
        "pixels": pixels.to(torch.uint8).contiguous().numpy(),
        "shift": np.asarray(mean, np.float32).reshape(-1, 1, 1) * np.float32(scale),
        "divisor": np.asarray(std, np.float32).reshape(-1, 1, 1) * np.float32(scale),
    }


def unpack_pixels(arrays: dict[str, NDArray[Any]], placement: Placement) -> Tensor:
    """Normalised pixels, from bytes whose third dimension from the end is the channel."""
    pixels, shift, divisor = (
        to_device(arrays[name].copy(), placement.device) for name in ("pixels", "shift", "divisor")
    )
    return pixels.float().sub_(shift).div_(divisor).to(placement.dtype)
