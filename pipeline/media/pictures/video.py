"""Picks a clip's frames by their timestamps, and decodes little else."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import dropwhile
from typing import Any

from av.container import InputContainer
from av.stream import Disposition

from mmbatch.models.errors import RowError
from mmbatch.models.inputs.processed import Video
from mmbatch.pipeline.media.container import (
    BROADCAST_FORMATS,
    check_seconds,
    demuxed,
    open_container,
    packet_time,
    packets_of,
)
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.joins import Segment, segments_of
from mmbatch.pipeline.media.pictures.frames import Frame, Track, stacked
from mmbatch.pipeline.settings import Limits, VideoSettings

KEPT_PIXELS = 300_000_000  # over all kept frames; every model shrinks them far below this
LIVE_FORMATS = (*BROADCAST_FORMATS, "flv", "matroska,webm")  # their clock may start again
LONGEST_GAP = 10  # seconds; players take a longer one in a broadcast for a jump of its clock


@dataclass(frozen=True)
class _Index:
    """From the packets alone. Frame counts and rates in a header are often absent or wrong."""

    times: list[int]  # of all frames, in ticks, ascending
    keyframes: list[int]  # likewise
    tick: Fraction  # in seconds
    duration: Fraction  # in seconds
    # Of joined recordings: the number of each one's first packet, and the ticks added to its clock.
    shifts: dict[int, int] = field(default_factory=dict)


@dataclass
class _Recording:
    """Packets on one clock."""

    first_packet: int
    lengths: dict[int, int] = field(default_factory=dict)  # of the frames, by their times
    keyframes: list[int] = field(default_factory=list)

    def end(self) -> Fraction:
        last = max(self.lengths)
        mean_length = Fraction(last - min(self.lengths), max(len(self.lengths) - 1, 1))
        return Fraction(last + (self.lengths[last] or mean_length or 1))


def decode_video(content: Content, settings: VideoSettings, limits: Limits) -> Video:
    indexes = []
    seconds = 0.0
    files = list(segments_of(content))
    for file in files:
        with open_container(file, limits) as container:
            indexes.append(_read_index(container, limits))
        seconds += indexes[-1].duration
        check_seconds(seconds, limits)
    whole = _end_to_end(indexes)
    wanted = _wanted_times(whole, settings)
    numbers = [bisect_left(whole.times, time) for time in wanted]
    for may_skip in (True, False):  # some containers can't seek to a keyframe exactly
        with closing(_numbered_frames(files, indexes, numbers, limits, may_skip=may_skip)) as found:
            frames = stacked(found, len(wanted), most_pixels(len(wanted), settings))
        if frames is not None:
            return Video(
                frames, [float(time * whole.tick) for time in wanted], float(whole.duration)
            )
    raise RowError("the clip is damaged: some of its frames can't be decoded")


def most_pixels(frame_count: int, settings: VideoSettings) -> int:
    """Over all the kept frames."""
    return min(KEPT_PIXELS, frame_count * (settings.max_pixels or KEPT_PIXELS))


def _end_to_end(indexes: list[_Index]) -> _Index:
    """The frames of joined files on one clock, from zero."""
    tick = Fraction(1, math.lcm(*(index.tick.denominator for index in indexes)))
    times: list[int] = []
    duration = Fraction(0)
    for index in indexes:
        start, scale = math.ceil(duration / tick), int(index.tick / tick)
        times += [start + (time - index.times[0]) * scale for time in index.times]
        duration = start * tick + index.duration
    return _Index(times, [], tick, duration)


def _numbered_frames(
    files: list[Segment],
    indexes: list[_Index],
    numbers: list[int],
    limits: Limits,
    *,
    may_skip: bool,
) -> Generator[Frame, None, None]:
    """`numbers` count through all the files. A frame that can't be reached is left out."""
    first = 0
    for file, index in zip(files, indexes, strict=True):
        own = numbers[bisect_left(numbers, first) : bisect_left(numbers, first + len(index.times))]
        wanted = [index.times[number - first] for number in own]
        first += len(index.times)
        if wanted:
            with open_container(file, limits) as container:
                track = Track(container, _video_stream(container), limits)
                reader = _Reader(container, track, index.shifts)
                yield from _frames_at(reader, wanted, index.keyframes if may_skip else [])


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
    """The first that is best: readable, moving, and marked as the default."""

    def merits(stream: Any) -> tuple[bool, bool, bool]:
        is_still = stream.frames == 1 or stream.disposition & Disposition.timed_thumbnails
        is_default = bool(stream.disposition & Disposition.default)
        return stream.codec_context is not None, not is_still, is_default

    cover_art = Disposition.attached_pic
    streams = [stream for stream in container.streams.video if not stream.disposition & cover_art]
    if not streams:
        raise RowError("the file has no video track")
    stream = max(streams, key=merits)
    if stream.codec_context is None:
        raise RowError("the video track is in an unknown codec")
    return stream


def _read_index(container: InputContainer, limits: Limits) -> _Index:
    """Joined recordings are laid end to end."""
    stream = _video_stream(container)
    if stream.width * stream.height > limits.pixels:
        raise RowError(f"a frame has more than limits.pixels ({limits.pixels})")
    recordings = [one for one in _recordings(container, stream) if one.lengths]
    if not recordings:
        raise RowError("the clip has no frames")
    times: list[int] = []
    keyframes: list[int] = []
    shifts = {}
    end = Fraction(min(recordings[0].lengths))
    for recording in recordings:
        shift = math.ceil(end) - min(recording.lengths)
        if times:
            shifts[recording.first_packet] = shift
        times += sorted(time + shift for time in recording.lengths)
        keyframes += [time + shift for time in recording.keyframes]
        end = recording.end() + shift
    duration = (end - times[0]) * stream.time_base
    return _Index(times, sorted(keyframes), stream.time_base, duration, shifts)


def _recordings(container: InputContainer, stream: Any) -> list[_Recording]:
    recordings = [_Recording(0)]
    may_be_joined = container.format.name in LIVE_FORMATS
    is_broadcast = container.format.name in BROADCAST_FORMATS
    previous = None
    for number, packet in enumerate(packets_of(container, stream)):
        time = packet_time(packet)
        if time is None:
            continue
        if may_be_joined and previous and _clock_breaks(previous, packet, broadcast=is_broadcast):
            recordings.append(_Recording(number))
        previous = packet
        if packet.is_keyframe:
            recordings[-1].keyframes.append(time)
        if not packet.is_discard:  # trimmed away by an edit list
            recordings[-1].lengths[time] = packet.duration or 0
    return recordings


def _clock_breaks(previous: Any, packet: Any, *, broadcast: bool) -> bool:
    """Frames may be shown in another order than they are stored, but not across a keyframe."""
    step = (packet_time(packet) or 0) - (packet_time(previous) or 0)
    if not broadcast:
        return bool(packet.is_keyframe) and step < 0
    if packet.is_keyframe and step <= 0:
        return True
    if packet.dts is not None and previous.dts is not None and packet.dts < previous.dts:
        return True
    gap = abs(step) - (previous.duration or 0)
    return bool(gap * packet.time_base > LONGEST_GAP)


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


def _frames_at(reader: _Reader, wanted: list[int], keyframes: list[int]) -> Iterator[Frame]:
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
