"""Finds where a sound track has no samples, so that what follows keeps its time."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np

from mmbatch.models.inputs.processed import AUDIO_RATE, Samples
from mmbatch.pipeline.media.container import BROADCAST_FORMATS, LONGEST_GAP

SMALLEST_HOLE = 0.1  # in seconds; clocks are rounded


class Gap(NamedTuple):
    seconds: float

    def silence(self) -> Iterator[Samples]:
        count = round(self.seconds * AUDIO_RATE)
        for start in range(0, count, AUDIO_RATE):
            yield np.zeros(min(AUDIO_RATE, count - start), np.float32)


def with_gaps(container: Any, frames: Iterator[Any]) -> Iterator[Any]:
    """The frames, with a `Gap` wherever one comes late: also the first, after the picture's."""
    longest = (container.duration or math.inf) / av.time_base
    if container.format.name in BROADCAST_FORMATS:
        longest = LONGEST_GAP
    due = (container.start_time or 0) / av.time_base
    for frame in frames:
        if frame.time is not None and abs(frame.time - due) >= SMALLEST_HOLE:
            if 0 < frame.time - due <= longest:
                yield Gap(frame.time - due)
            due = frame.time
        due += frame.samples / frame.sample_rate
        yield frame
