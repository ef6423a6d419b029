"""Pixels travel as bytes, a quarter of their size as floats, and are normalised on the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmbatch.models.hardware import Placement, to_device

KEEP_BYTES = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
"""Processor settings that leave the pixels as bytes."""


class Pixels(NamedTuple):
    """Some of an item's tiles or patches, with how to normalise them."""

    values: NDArray[Any]  # [rows, channels, height, width]
    scaling: NDArray[np.float32]  # [2, channels, 1, 1]: a shift and a divisor

    @classmethod
    def of(cls, arrays: dict[str, NDArray[Any]]) -> "Pixels":
        """From what `pack_pixels` gave."""
        return cls(arrays["pixels"], arrays["scaling"])

    def rows(self, start: int, stop: int) -> "Pixels":
        return Pixels(self.values[start:stop], self.scaling)


def pack_pixels(pixels: Tensor, setting: Callable[[str], Any]) -> dict[str, NDArray[Any]]:
    """The bytes, with the shift and divisor of the processor whose `setting`s are given."""
    scale = 1.0 / setting("rescale_factor") if setting("do_rescale") else 1.0
    mean = 0
    std = 1
    if setting("do_normalize"):
        mean = setting("image_mean")
        std = setting("image_std")
    scaling = np.empty((2, pixels.shape[1], 1, 1), np.float32)
    scaling[0, :, 0, 0] = mean
    scaling[1, :, 0, 0] = std
    scaling *= np.float32(scale)
    return {"pixels": pixels.to(torch.uint8).contiguous().numpy(), "scaling": scaling}


def unpack_pixels(pieces: Sequence[Pixels], placement: Placement) -> Tensor:
    """The rows of all pieces, normalised."""
    counts = [len(piece.values) for piece in pieces]
    scaling = np.repeat(np.stack([piece.scaling for piece in pieces], 1), counts, 1)
    shift, divisor = to_device(scaling, placement.device)
    pixels = joined_on_device([piece.values for piece in pieces], placement.device)
    return pixels.float().sub_(shift).div_(divisor).to(placement.dtype)


def joined_on_device(arrays: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """Bytes or float32s, end to end. They are joined in pinned memory, which spares a copy."""
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    dtype = torch.uint8 if arrays[0].dtype == np.uint8 else torch.float32
    joined = torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")
    np.concatenate(arrays, out=joined.numpy())
    return to_device(joined, device)
