"""Decodes a recording, or a video's sound track, to one channel at the models' rate."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import av
import numpy as np

from mmbatch.models.errors import RowError
from mmbatch.models.inputs.processed import AUDIO_RATE, Samples
from mmbatch.pipeline.media.container import check_seconds, open_container, packets_of
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.settings import Limits


def decode_audio(content: Content, limits: Limits) -> Samples:
    pieces, count = [], 0
    with open_container(content, limits) as container:
        if not container.streams.audio:
            raise RowError("the file has no sound track")
        packets = packets_of(
            container, container.streams.best("audio") or container.streams.audio[0]
        )
        for frame in _resampled(frame for packet in packets for frame in packet.decode()):
            # The mean: FFmpeg's own mix of two equal channels is 1.41 times as loud.
            pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1))
            count += frame.samples
            check_seconds(count / AUDIO_RATE, limits)
    if not count:
        raise RowError("the recording has no samples")
    samples = np.concatenate(pieces, dtype=np.float32)
    if not np.isfinite(samples).all():
        raise RowError("the recording has samples that are not numbers")
    return samples


def _resampled(frames: Iterator[Any]) -> Iterator[Any]:
    """Recordings that were joined may change their rate or channels midway."""
    for _, alike in groupby(
        frames, lambda one: (one.format.name, one.layout.name, one.sample_rate)
    ):
        resampler = av.AudioResampler("flt", rate=AUDIO_RATE)
        for frame in alike:
            frame.pts = None
            yield from resampler.resample(frame)
        yield from resampler.resample(None)
