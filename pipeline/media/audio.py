"""Decodes a recording, or a video's sound track, to one channel at the models' rate."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter
from typing import Any

import av
import numpy as np

from mmbatch.models.errors import RowError
from mmbatch.models.inputs.processed import AUDIO_RATE, Samples
from mmbatch.pipeline.media.container import check_seconds, open_container, packets_of
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.settings import Limits


def decode_audio(content: Content, limits: Limits) -> Samples:
    pieces = []
    sample_count = 0
    with open_container(content, limits) as container:
        if not container.streams.audio:
            raise RowError("the file has no sound track")
        stream = container.streams.best("audio") or container.streams.audio[0]
        for frame in _resampled(_decoded(packets_of(container, stream))):
            # The mean: FFmpeg's own mix of two equal channels is 1.41 times as loud.
            pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1))
            sample_count += frame.samples
            check_seconds(sample_count / AUDIO_RATE, limits)
    if not sample_count:
        raise RowError("the recording has no samples")
    samples = np.concatenate(pieces, dtype=np.float32)
    if not np.isfinite(samples).all():
        raise RowError("the recording has samples that are not numbers")
    return samples


def _decoded(packets: Iterator[Any]) -> Iterator[Any]:
    for packet in packets:
        yield from packet.decode()


def _resampled(frames: Iterator[Any]) -> Iterator[Any]:
    """Recordings that were joined may change their rate or channels midway."""
    format_of = attrgetter("format.name", "layout.name", "sample_rate")
    for _, alike in groupby(frames, format_of):
        resampler = av.AudioResampler("flt", rate=AUDIO_RATE)
        for frame in alike:
            frame.pts = None
            yield from resampler.resample(frame)
        yield from resampler.resample(None)
