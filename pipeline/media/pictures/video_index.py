"""Finds the times of a clip's frames, and decodes none. Arrays keep that small for a long film."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.container import (
    BROADCAST_FORMATS,
    LONGEST_GAP,
    check_seconds,
    open_container,
    packet_time,
    packets_of,
)
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.joins import Segment, segments_of
from mmbatch.pipeline.settings import Limits

LIVE_FORMATS = (*BROADCAST_FORMATS, "flv", "matroska,webm")  # their clock may start again


@dataclass(frozen=True)
class Index:
    """From the packets alone. Frame counts and rates in a header are often absent or wrong."""

    times: Sequence[int]  # of all frames, in ticks, ascending
    keyframes: Sequence[int]  # likewise
    tick: Fraction  # in seconds
    duration: Fraction  # in seconds
    # Of joined recordings: the number of each one's first packet, and the ticks added to its clock.
    shifts: dict[int, int] = field(default_factory=dict)


class IndexedClip(NamedTuple):
    files: list[Segment]  # several, if they were joined
    indexes: list[Index]  # of each
    whole: Index  # on one clock, from zero


class _Recording:
    """Packets on one clock."""

    def __init__(self, first_packet: int) -> None:
        self.first_packet = first_packet
        self.times = array("q")
        self.keyframes = array("q")
        self._last = -math.inf
        self._last_length = 0

    def add(self, time: int, length: int) -> None:
        self.times.append(time)
        if time >= self._last:
            self._last, self._last_length = time, length

    def end(self, times: Sequence[int]) -> Fraction:
        """`times` are its own, in order."""
        mean_length = Fraction(times[-1] - times[0], max(len(times) - 1, 1))
        return Fraction(times[-1] + (self._last_length or mean_length or 1))


def index_clip(content: Content, limits: Limits) -> IndexedClip:
    indexes = []
    seconds = 0.0
    files = list(segments_of(content))
    for file in files:
        with open_container(file, limits) as container:
            indexes.append(_read_index(container, limits))
        seconds += indexes[-1].duration
        check_seconds(seconds, limits)
    return IndexedClip(files, indexes, _end_to_end(indexes))


def video_stream(container: InputContainer) -> Any:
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


def _end_to_end(indexes: list[Index]) -> Index:
    tick = Fraction(1, math.lcm(*(index.tick.denominator for index in indexes)))
    times = array("q")
    duration = Fraction(0)
    for index in indexes:
        start, scale = math.ceil(duration / tick), int(index.tick / tick)
        times.extend(start + (time - index.times[0]) * scale for time in index.times)
        duration = start * tick + index.duration
    return Index(times, [], tick, duration)


def _read_index(container: InputContainer, limits: Limits) -> Index:
    """Joined recordings are laid end to end."""
    stream = video_stream(container)
    if stream.width * stream.height > limits.pixels:
        raise RowError(f"a frame has more than limits.pixels ({limits.pixels})")
    recordings = [one for one in _recordings(container, stream) if one.times]
    if not recordings:
        raise RowError("the clip has no frames")
    times = array("q")
    keyframes = array("q")
    shifts = {}
    end = Fraction(min(recordings[0].times))
    for recording in recordings:
        own_times = _in_order(recording.times)
        shift = math.ceil(end) - own_times[0]
        if times:
            shifts[recording.first_packet] = shift
        times.extend(time + shift for time in own_times)
        keyframes.extend(time + shift for time in recording.keyframes)
        end = recording.end(own_times) + shift
    duration = (end - times[0]) * stream.time_base
    return Index(times, _in_order(keyframes), stream.time_base, duration, shifts)


def _in_order(times: Sequence[int]) -> Sequence[int]:
    """Each only once."""
    ordered = np.sort(np.asarray(times, np.int64))
    is_new = np.ones(len(ordered), bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    return array("q", ordered[is_new].tobytes())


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
            recordings[-1].add(time, packet.duration or 0)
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
