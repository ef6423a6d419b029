"""An item on its way to the encoder: decoded, then processed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmbatch.models.inputs.layout import ItemLayout, embedding_count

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
    windows: int = 1  # how often the prompt is computed for it

    @property
    def units(self) -> int:
        """In step with the encoder's work on it."""
        return embedding_count(self.layout.runs) or self.windows

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())
