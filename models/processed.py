"""An item on its way to the encoder: decoded, then processed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmbatch.models.layout import ItemLayout

AUDIO_RATE = 16_000
Samples = NDArray[np.float32]
"""Decoded audio: one channel at `AUDIO_RATE`."""


@dataclass(frozen=True)
class Video:
    """The frames that were kept of a clip."""

    frames: NDArray[np.uint8]  # [frames, height, width, RGB]
    timestamps: list[float]  # seconds from the first frame of the clip
    duration: float


@dataclass(frozen=True)
class Processed:
    modality: str
    layout: ItemLayout
    arrays: dict[str, NDArray[Any]]  # the encoder's input, in its smallest exact form

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())
