"""Picks a clip's frames by their timestamps, and decodes little else."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from mmbatch.models.errors import RowError
from mmbatch.models.inputs.processed import Video
from mmbatch.pipeline.media.container import check_seconds, open_container, packets_of
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.settings import Limits, VideoSettings

KEPT_PIXELS = 300_000_000  # over all kept frames; every model shrinks them far below this


@dataclass(frozen=True)
class _Index:
    """From the packets alone. Frame counts and rates in a header are often absent or wrong."""

    times: list[int]
    keyframes: list[int]
    tick: Fraction
    duration: Fraction


def decode_video(content: Content, settings: VideoSettings, limits: Limits) -> Video:
    with open_container(content, limits) as container:
        index = _read_index(container, limits)
    moments = (
        index.times[0] + moment / index.tick for moment in _moments(index.duration, settings)
    )
    wanted = sorted({index.times[bisect_right(index.times, moment) - 1] for moment in moments})
    if settings.frames and len(index.times) <= min(
        settings.frames, settings.max_frames or math.inf
    ):
        wanted = index.times
    for keyframes in (index.keyframes, []):  # some containers can't seek to a keyframe exactly
        with open_container(content, limits) as container:
            frames = _stack(_frames_at(container, wanted, keyframes), len(wanted))
        if frames is not None:
            timestamps = [float((time - index.times[0]) * index.tick) for time in wanted]
            return Video(frames, timestamps, float(index.duration))
    raise RowError("the clip is damaged: some of its frames can't be decoded")


def _moments(duration: Fraction, settings: VideoSettings) -> list[Fraction]:
    """Seconds to show: steps of 1/fps from zero, or the middles of equal parts of the clip."""
    count = settings.frames
    if count is None:
        step = 1 / Fraction(settings.fps or 1).limit_denominator(10**6)
        count = max(1, math.ceil(duration / step))
        if count <= (settings.max_frames or count):
            return [n * step for n in range(count)]
    count = min(count, settings.max_frames or count)
    return [duration * (2 * n + 1) / (2 * count) for n in range(count)]


def _video_stream(container: InputContainer) -> Any:
    cover = av.stream.Disposition.attached_pic
    if stream := next(
        (one for one in container.streams.video if not one.disposition & cover), None
    ):
        return stream
    raise RowError("the file has no video track")


def _read_index(container: InputContainer, limits: Limits) -> _Index:
    stream = _video_stream(container)
    if stream.width * stream.height > limits.pixels:
        raise RowError(f"a frame has more than limits.pixels ({limits.pixels})")
    lengths, keyframes = {}, []
    for packet in packets_of(container, stream):
        if packet.size and (time := packet.dts if packet.pts is None else packet.pts) is not None:
            if packet.is_keyframe:
                keyframes.append(time)
            if not packet.is_discard:  # trimmed away by an edit list
                lengths[time] = packet.duration or 0
    if not (times := sorted(lengths)):
        raise RowError("the clip has no frames")
    span = times[-1] - times[0]
    last = lengths[times[-1]] or Fraction(span, max(len(times) - 1, 1)) or 1
    duration = (span + last) * stream.time_base
    check_seconds(float(duration), limits)
    return _Index(times, sorted(keyframes), stream.time_base, duration)


def _frames_at(container: InputContainer, wanted: list[int], keyframes: list[int]) -> Iterator[Any]:
    """Seeks whenever a keyframe lies between here and the next frame. Stops if it misses one."""
    stream = _video_stream(container)
    decoded, frame = container.decode(stream), None
    for time in wanted:
        before = bisect_right(keyframes, time) - 1
        if before > 0 and (frame is None or keyframes[before] > frame.pts):
            container.seek(keyframes[before], stream=stream)
            decoded, frame = container.decode(stream), None
        while frame is None or frame.pts < time:
            frame = next((one for one in decoded if one.pts is not None), None)
            if frame is None:
                return
        if keyframes and frame.pts != time:
            return
        yield frame


def _stack(frames: Iterator[Any], count: int) -> NDArray[np.uint8] | None:
    """Upright RGB at the first frame's size. None if there are fewer than `count`."""
    stacked = None
    for number, frame in enumerate(frames):
        if stacked is None:
            shrink = min(1.0, math.sqrt(KEPT_PIXELS / (count * frame.width * frame.height)))
            width, height = (max(1, int(side * shrink)) for side in (frame.width, frame.height))
            turns = round(frame.rotation / 90)
            shape = (width, height) if turns % 2 else (height, width)
            stacked = np.empty((count, *shape, 3), np.uint8)
        pixels = frame.to_ndarray(format="rgb24", width=width, height=height)
        stacked[number] = np.rot90(pixels, turns)
        if number + 1 == count:
            return stacked
    return None
