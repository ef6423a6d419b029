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
from mmbatch.pipeline.media.container import check_seconds, open_container, packet_time, packets_of
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.settings import Limits, VideoSettings

KEPT_PIXELS = 300_000_000  # over all kept frames; every model shrinks them far below this


@dataclass(frozen=True)
class _Index:
    """From the packets alone. Frame counts and rates in a header are often absent or wrong."""

    times: list[int]  # of all frames, in ticks, ascending
    keyframes: list[int]  # likewise
    tick: Fraction  # in seconds
    duration: Fraction  # in seconds


def decode_video(content: Content, settings: VideoSettings, limits: Limits) -> Video:
    with open_container(content, limits) as container:
        index = _read_index(container, limits)
    wanted = _wanted_times(index, settings)
    for keyframes in (index.keyframes, []):  # some containers can't seek to a keyframe exactly
        with open_container(content, limits) as container:
            frames = _stack(_frames_at(container, wanted, keyframes), len(wanted))
        if frames is not None:
            timestamps = [float((time - index.times[0]) * index.tick) for time in wanted]
            return Video(frames, timestamps, float(index.duration))
    raise RowError("the clip is damaged: some of its frames can't be decoded")


def _wanted_times(index: _Index, settings: VideoSettings) -> list[int]:
    """The times of the frames to keep, ascending. A clip with too few gives all it has."""
    if settings.frames and len(index.times) <= _capped(settings.frames, settings):
        return index.times
    wanted = set()
    for seconds in _moments(index.duration, settings):
        moment = index.times[0] + seconds / index.tick
        on_screen = bisect_right(index.times, moment) - 1
        wanted.add(index.times[on_screen])
    return sorted(wanted)


def _capped(count: int, settings: VideoSettings) -> int:
    return min(count, settings.max_frames or count)


def _moments(duration: Fraction, settings: VideoSettings) -> list[Fraction]:
    """Seconds to show: steps of 1/fps from zero, or the middles of equal parts of the clip."""
    count = settings.frames
    if count is None:
        step = 1 / Fraction(settings.fps or 1).limit_denominator(10**6)
        count = max(1, math.ceil(duration / step))
        if count == _capped(count, settings):
            return [number * step for number in range(count)]
    count = _capped(count, settings)
    return [duration * (2 * number + 1) / (2 * count) for number in range(count)]


def _video_stream(container: InputContainer) -> Any:
    for stream in container.streams.video:
        is_cover_art = stream.disposition & av.stream.Disposition.attached_pic
        if not is_cover_art:
            return stream
    raise RowError("the file has no video track")


def _read_index(container: InputContainer, limits: Limits) -> _Index:
    stream = _video_stream(container)
    if stream.width * stream.height > limits.pixels:
        raise RowError(f"a frame has more than limits.pixels ({limits.pixels})")
    lengths = {}
    keyframes = []
    for packet in packets_of(container, stream):
        time = packet_time(packet)
        if time is None:
            continue
        if packet.is_keyframe:
            keyframes.append(time)
        if not packet.is_discard:  # trimmed away by an edit list
            lengths[time] = packet.duration or 0
    if not lengths:
        raise RowError("the clip has no frames")
    times = sorted(lengths)
    span = times[-1] - times[0]
    mean_length = Fraction(span, max(len(times) - 1, 1))
    last_length = lengths[times[-1]] or mean_length or 1
    duration = (span + last_length) * stream.time_base
    check_seconds(float(duration), limits)
    return _Index(times, sorted(keyframes), stream.time_base, duration)


def _frames_at(container: InputContainer, wanted: list[int], keyframes: list[int]) -> Iterator[Any]:
    """Seeks whenever a keyframe lies between here and the next frame. Stops if it misses one."""
    stream = _video_stream(container)
    decoded = _timed_frames(container, stream)
    frame = None
    for time in wanted:
        before = bisect_right(keyframes, time) - 1
        if before > 0 and (frame is None or keyframes[before] > frame.pts):
            container.seek(keyframes[before], stream=stream)
            decoded = _timed_frames(container, stream)
            frame = None
        while frame is None or frame.pts < time:
            frame = next(decoded, None)
            if frame is None:
                return
        if keyframes and frame.pts != time:
            return
        yield frame


def _timed_frames(container: InputContainer, stream: Any) -> Iterator[Any]:
    for frame in container.decode(stream):
        if frame.pts is not None:
            yield frame


def _stack(frames: Iterator[Any], count: int) -> NDArray[np.uint8] | None:
    """Upright RGB at the first frame's size. None if there are fewer than `count`."""
    stacked = None
    for number, frame in enumerate(frames):
        if stacked is None:
            shrink = min(1.0, math.sqrt(KEPT_PIXELS / (count * frame.width * frame.height)))
            width = max(1, int(frame.width * shrink))
            height = max(1, int(frame.height * shrink))
            turns = round(frame.rotation / 90)
            shape = (width, height) if turns % 2 else (height, width)
            stacked = np.empty((count, *shape, 3), np.uint8)
        pixels = frame.to_ndarray(format="rgb24", width=width, height=height)
        stacked[number] = np.rot90(pixels, turns)
        if number + 1 == count:
            return stacked
    return None
