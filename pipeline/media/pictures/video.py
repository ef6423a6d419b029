"""Picks a clip's frames by their timestamps, and decodes little else."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from itertools import dropwhile
from typing import Any, NamedTuple

from av.container import InputContainer

from mmbatch.models.errors import RowError
from mmbatch.models.inputs.processed import Video
from mmbatch.pipeline.media.container import demuxed, open_container, packet_time
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.last_file import LastFile
from mmbatch.pipeline.media.pictures.frames import Frame, Track, stacked
from mmbatch.pipeline.media.pictures.video_index import Index, IndexedClip, index_clip, video_stream
from mmbatch.pipeline.settings import Limits, Stretch, VideoSettings

KEPT_PIXELS = 300_000_000  # over all kept frames; every model shrinks them far below this
ROUNDING = Fraction(1, 1000)  # a stretch's end this near to a frame's time means that time
_last: LastFile[IndexedClip] = LastFile()


class _Shown(NamedTuple):
    """What is wanted of a clip."""

    numbers: range  # of the frames that are on the screen in it
    start: Fraction  # in ticks
    duration: Fraction  # in seconds


def decode_video(
    content: Content, settings: VideoSettings, limits: Limits, stretch: Stretch | None = None
) -> Video:
    """A stretch is taken as a clip of its own, whose times count from its start."""
    if stretch:
        clip = _last.get(content, limits, lambda: index_clip(content, limits))
        shown = _shown_in(clip.whole, stretch)
    else:
        clip = index_clip(content, limits)
        shown = _Shown(range(len(clip.whole.times)), Fraction(0), clip.whole.duration)
    whole = clip.whole
    numbers = _wanted_numbers(whole, shown, settings)
    seconds = [max(float((whole.times[one] - shown.start) * whole.tick), 0.0) for one in numbers]
    for may_skip in (True, False):  # some containers can't seek to a keyframe exactly
        with closing(_numbered_frames(clip, numbers, limits, may_skip=may_skip)) as found:
            frames = stacked(found, len(numbers), most_pixels(len(numbers), settings))
        if frames is not None:
            return Video(frames, seconds, float(shown.duration))
    raise RowError("the clip is damaged: some of its frames can't be decoded")


def every_frame(clip: IndexedClip, limits: Limits) -> Iterator[tuple[float, Frame]]:
    """Each after its time in the whole clip, in seconds."""
    first = 0
    for file, index in zip(clip.files, clip.indexes, strict=True):
        start = clip.whole.times[first] * clip.whole.tick
        first += len(index.times)
        with open_container(file, limits) as container:
            track = Track(container, video_stream(container), limits)
            for frame in _Reader(container, track, index.shifts).frames():
                yield float(start + (frame.time - index.times[0]) * index.tick), frame


def most_pixels(frame_count: int, settings: VideoSettings) -> int:
    """Over all the kept frames."""
    return min(KEPT_PIXELS, frame_count * (settings.max_pixels or KEPT_PIXELS))


def _shown_in(index: Index, stretch: Stretch) -> _Shown:
    start = Fraction(round(stretch.start * 10**6), 10**6)
    end = Fraction(round(stretch.end_within(float(index.duration)) * 10**6), 10**6)
    first = bisect_right(index.times, (start + ROUNDING) / index.tick) - 1
    stop = max(bisect_left(index.times, (end - ROUNDING) / index.tick), first + 1)
    first_tick = max(start / index.tick, Fraction(index.times[first]))
    return _Shown(range(first, stop), first_tick, max(end - start, ROUNDING))


def _numbered_frames(
    clip: IndexedClip, numbers: Sequence[int], limits: Limits, *, may_skip: bool
) -> Generator[Frame, None, None]:
    """`numbers` count through all the files. A frame that can't be reached is left out."""
    first = 0
    for file, index in zip(clip.files, clip.indexes, strict=True):
        own = numbers[bisect_left(numbers, first) : bisect_left(numbers, first + len(index.times))]
        wanted = [index.times[number - first] for number in own]
        first += len(index.times)
        if wanted:
            with open_container(file, limits) as container:
                track = Track(container, video_stream(container), limits)
                reader = _Reader(container, track, index.shifts)
                yield from _frames_at(reader, wanted, index.keyframes if may_skip else [])


def _wanted_numbers(index: Index, shown: _Shown, settings: VideoSettings) -> Sequence[int]:
    """Those of the frames to keep, ascending. A clip with too few gives all it has."""
    if settings.frames and len(shown.numbers) <= _capped(settings.frames, settings):
        return shown.numbers
    wanted = set()
    for seconds in _moments(shown.duration, settings):
        on_screen = bisect_right(index.times, shown.start + seconds / index.tick) - 1
        wanted.add(min(on_screen, shown.numbers[-1]))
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


class _Reader:
    """Decodes onwards from a keyframe, with times as in the index."""

    def __init__(self, container: InputContainer, track: Track, shifts: dict[int, int]) -> None:
        self._container = container
        self._track = track
        self._shifts = shifts
        self._packets = self._demux()
        self._latest_keyframe = -math.inf  # of those that were read

    def frames(self) -> Iterator[Frame]:
        return self._decode(self._packets)

    def can_skip_to(self, keyframe: int) -> bool:
        """The decoder is a few packets ahead of its frames, and may have the keyframe already."""
        return not self._shifts or keyframe > self._latest_keyframe

    def frames_from(self, keyframe: int) -> Iterator[Frame]:
        self._track.reset()
        if self._shifts:  # the container knows no such time, so packets are passed over
            later = dropwhile(lambda one: packet_time(one[0]) != keyframe, self._packets)
            return self._decode(later)
        self._container.seek(keyframe, stream=self._track.stream)
        return self._decode(self._demux())

    def _demux(self) -> Iterator[tuple[Any, bool]]:
        """Each packet, and whether it starts another recording."""
        shift = 0
        for number, packet in enumerate(demuxed(self._container, self._track.stream)):
            shift = self._shifts.get(number, shift)
            if packet.pts is not None:
                packet.pts += shift
            if packet.dts is not None:
                packet.dts += shift
            if packet.is_keyframe:
                self._latest_keyframe = packet_time(packet) or 0
            yield packet, number in self._shifts

    def _decode(self, packets: Iterator[tuple[Any, bool]]) -> Iterator[Frame]:
        for packet, starts_recording in packets:
            if starts_recording:
                yield from self._track.drain()
            if packet.size:
                yield from self._track.decode(packet)
        yield from self._track.drain()


def _frames_at(reader: _Reader, wanted: list[int], keyframes: Sequence[int]) -> Iterator[Frame]:
    """Skips whenever a keyframe lies between here and the next frame. Stops if it misses one."""
    decoded = reader.frames()
    frame = None
    for time in wanted:
        before = bisect_right(keyframes, time) - 1
        is_ahead = before > 0 and (frame is None or keyframes[before] > frame.time)
        if is_ahead and reader.can_skip_to(keyframes[before]):
            decoded = reader.frames_from(keyframes[before])
            frame = None
        while frame is None or frame.time < time:
            frame = next(decoded, None)
            if frame is None:
                return
        if keyframes and frame.time != time:
            return
        yield frame
