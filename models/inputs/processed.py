"""An item on its way to the encoder: decoded, then processed."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mmbatch.models.inputs.layout import ItemLayout, embedding_count
from mmbatch.models.inputs.spool import Spool

AUDIO_RATE = 16_000
Samples = NDArray[np.float32]
"""Decoded audio: one channel at `AUDIO_RATE`."""
WINDOW_TIMES = "times"
"""Among a recording's arrays, for timestamps: each window's start and end, in seconds."""
Recording = Samples | Spool
"""A slice of either is `Samples`."""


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
    # The encoder's input, in its smallest exact form: arrays, or for a long recording a `Spool`.
    arrays: dict[str, Any]
    windows: int = 1  # how often the prompt is computed for it

    @property
    def units(self) -> int:
        """In step with the encoder's work on it."""
        return embedding_count(self.layout.runs) or self.windows

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def some_windows(self, start: int, stop: int) -> Self:
        """Of a recording whose arrays have a row for each window."""
        arrays = {name: array[start:stop] for name, array in self.arrays.items()}
        return replace(self, arrays=arrays, windows=min(stop, self.windows) - start)

    def starting_at(self, seconds: float) -> Self:
        """For a stretch, whose times are to be those of its whole file."""
        if WINDOW_TIMES not in self.arrays:
            return self
        times = self.arrays[WINDOW_TIMES] + seconds
        return replace(self, arrays=self.arrays | {WINDOW_TIMES: times})

    def keep_on_host(self) -> None:
        """Its receiver runs on this host, so spools need not be copied to it."""
        for array in self.arrays.values():
            if isinstance(array, Spool):
                array.stays_on_host = True
