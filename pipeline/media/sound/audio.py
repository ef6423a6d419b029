"""Decodes a recording, or a video's sound track, to one channel at the models' rate."""

import gc
import logging
import math
from collections import deque
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import av
import numpy as np

from mmbatch.models.errors import RowError
from mmbatch.models.inputs.processed import AUDIO_RATE, Samples
from mmbatch.pipeline.media.container import check_seconds, open_container, packets_of
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.joins import ID3V1_SIZE, Segment, segments_of
from mmbatch.pipeline.media.sound.downmix import Channels, downmixed
from mmbatch.pipeline.media.sound.gaps import SMALLEST_HOLE, Gap, with_gaps
from mmbatch.pipeline.settings import Limits

AUDIBLE_LEVELS = (2e-3, 1e-4)  # -54 dB, above an unused input's hiss; failing that, -80 dB
ENOUGH_SECONDS = 3.0  # of sound, for the default track to be taken without a look at the others
NEARLY_SILENT = 1 / 10  # as a share of another track's seconds of sound
BARE_FORMATS = ("mp3", "aac", "ac3")  # frames in a row, with no clock that shows a hole
OPEN_ENDED_FORMATS = (*BARE_FORMATS, "amr", "mpeg", "mpegts")  # they state no exact length
LARGEST_BARE_FRAME = 4096
SHORTEST_PACKET = 0.01
logger = logging.getLogger("mmbatch")


def decode_audio(content: Content, limits: Limits) -> Samples:
    return np.concatenate(list(stream_audio(content, limits)))


def stream_audio(
    content: Content,
    limits: Limits,
    context_seconds: float = math.inf,
    track: int | str | None = None,
    *,
    keeps_time: bool = False,
) -> Iterator[Samples]:
    """In pieces of about half a second. `context_seconds` is the most that the model can take.

    `keeps_time` puts silence where the track has a gap, which is otherwise closed.
    """
    sample_count = 0
    has_track = False
    damage = _Damage()
    for segment in segments_of(content):
        if track is None:
            stream = _chosen_track(segment, limits, context_seconds)
        else:
            stream = _named_track(segment, limits, track)
        if stream is None:
            continue
        has_track = True
        for samples in _track_samples(segment, stream, limits, damage, keeps_time=keeps_time):
            sample_count += len(samples)
            check_seconds(sample_count / AUDIO_RATE, limits)
            check_fits(sample_count / AUDIO_RATE, context_seconds)
            yield samples
    if not has_track:
        raise RowError("the file has no sound track")
    damage.report(sample_count / AUDIO_RATE)
    if not sample_count:
        raise RowError("the recording has no samples")


class _Damage:
    """The seconds of a recording that could not be decoded."""

    def __init__(self) -> None:
        self.lost = 0.0
        self.skipped = 0.0  # by the clock, where a pause can't be told from damage

    def report(self, decoded: float) -> None:
        whole = decoded + self.lost
        cause = f"the file is damaged: {self.lost:.2f} of its {whole:.1f} seconds can't be decoded"
        if self.lost > min(whole / 5, 2 + whole / 100):
            raise RowError(cause)
        if self.lost:
            logger.warning("%s, and were left out.", cause)
        if self.skipped > 1:
            logger.warning("the sound track has gaps of %.0f seconds in all.", self.skipped)


def check_fits(seconds: float, context_seconds: float) -> None:
    if seconds > context_seconds:
        raise RowError(
            f"it lasts {seconds:.0f} s or more, and the model's context length holds "
            f"{context_seconds:.0f} s; split it, or transcribe it with Whisper"
        )


def _named_track(segment: Segment, limits: Limits, track: int | str) -> int | None:
    with open_container(segment, limits) as container:
        described = []
        for number, stream in enumerate(container.streams.audio):
            tag = (stream.language or "und").lower()
            if track in (number, tag):
                return int(stream.index)
            described.append(f"{number} ({tag:.12})")
    if not described:
        return None
    raise RowError(f"audio.track is {track}, but the sound tracks are {', '.join(described)}")


def _chosen_track(segment: Segment, limits: Limits, context_seconds: float) -> int | None:
    """The default track, unless it is nearly silent beside another."""
    with open_container(segment, limits) as container:
        if not container.streams.audio:
            return None
        if len(container.streams) == 1 and container.format.name not in OPEN_ENDED_FORMATS:
            check_fits((container.duration or 0) / av.time_base, context_seconds)
        default = container.streams.best("audio") or container.streams.audio[0]
        tracks = [default.index]
        for stream in container.streams.audio:
            if stream.index != default.index and stream.codec_context:
                tracks.append(stream.index)
    if len(tracks) == 1:
        return tracks[0]
    heard = [_audible_seconds(segment, tracks[0], limits, ENOUGH_SECONDS)]
    if heard[0][0] >= ENOUGH_SECONDS:
        return tracks[0]
    for track in tracks[1:]:
        heard.append(_audible_seconds(segment, track, limits, ENOUGH_SECONDS / NEARLY_SILENT))
    for seconds in np.transpose(heard):
        if seconds.any():
            return tracks[int(np.argmax(seconds > NEARLY_SILENT * seconds.max()))]
    return tracks[0]


def _audible_seconds(segment: Segment, track: int, limits: Limits, enough: float) -> list[float]:
    """How long the track is above each of `AUDIBLE_LEVELS`, counted until that is `enough`."""
    seconds = np.zeros(len(AUDIBLE_LEVELS))
    damage = _Damage()
    decoded = 0.0
    for samples in _track_samples(segment, track, limits, damage):
        decoded += len(samples) / AUDIO_RATE
        check_seconds(decoded, limits)
        seconds += (samples.std() > np.array(AUDIBLE_LEVELS)) * len(samples) / AUDIO_RATE
        if seconds[0] >= enough:
            break
    if damage.lost > decoded:  # a ruined track must not pass for a silent one
        damage.report(decoded)
    return list(seconds)


def _track_samples(
    segment: Segment, track: int, limits: Limits, damage: _Damage, *, keeps_time: bool = False
) -> Iterator[Samples]:
    """A stream may change its rate or channels midway."""
    with open_container(segment, limits) as container:
        frames = _decoded(container, track, damage)
        if keeps_time:
            frames = with_gaps(container, frames)
        for kind, alike in groupby(frames, _kind_of):
            if isinstance(kind, Gap):
                yield from kind.silence()
            else:
                yield from downmixed(_resampled(alike))


def _kind_of(frame: Any) -> Gap | tuple[str, str, int]:
    if isinstance(frame, Gap):
        return frame
    return frame.format.name, frame.layout.name, frame.sample_rate


def _resampled(frames: Iterator[Any]) -> Iterator[Channels]:
    resampler = av.AudioResampler("flt", rate=AUDIO_RATE)
    for frame in _joined(frames):
        yield from map(_channels, resampler.resample(frame))
    yield from map(_channels, resampler.resample(None))
    # Its filter graph is in a reference cycle, and holds threads until that is collected.
    del resampler
    gc.collect(1)


def _joined(frames: Iterator[Any]) -> Iterator[Any]:
    """Into frames of a second or so. On a codec's short ones, the calls cost more than the work."""
    waiting = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        waiting.write(frame)
        if waiting.samples >= frame.sample_rate:
            yield waiting.read()
    if waiting.samples:
        yield waiting.read()


def _channels(frame: Any) -> Channels:
    channels: Channels = frame.to_ndarray().reshape(frame.samples, -1)
    if not np.isfinite(channels).all():
        raise RowError("the recording has samples that are not numbers")
    return channels


def _decoded(container: Any, track: int, damage: _Damage) -> Iterator[Any]:
    """Skips the packets that don't decode, as a player does."""
    tally = _Tally(container)
    for packet in packets_of(container, container.streams[track]):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            tally.add(packet, None)
            continue
        tally.add(packet, sum(frame.samples / frame.sample_rate for frame in frames))
        yield from frames
    damage.lost += tally.lost_seconds()
    damage.skipped += tally.skipped


class _Tally:
    """Works out how much of a track is missing. Demuxers pass over ruined bytes without a word."""

    def __init__(self, container: Any) -> None:
        self._container = container
        self._is_bare = container.format.name in BARE_FORMATS
        self._has_clock = container.format.name not in (*BARE_FORMATS, "flac")
        self._is_alone = len(container.streams) == 1
        self._good_seconds = 0.0
        self._good_bytes = 0
        self._lost = 0.0
        self._last_has_failed = False
        self._first_position: int | None = None
        self._next_position = 0
        self._next_time = math.inf
        self._passed_over = deque([0], 2)  # in bytes; Ogg's clock jumps a page after a hole
        self.skipped = 0.0

    def add(self, packet: Any, seconds: float | None) -> None:
        """`seconds` is None for a packet that failed."""
        if not packet.size:
            return
        length = seconds or float((packet.duration or 0) * packet.time_base)
        self._last_has_failed = seconds is None
        if seconds is None:
            self._lost += length or SHORTEST_PACKET
        elif not self._is_bare or packet.size <= LARGEST_BARE_FRAME:
            self._good_seconds += seconds
            self._good_bytes += packet.size
        if self._first_position is None:
            self._first_position = packet.pos
            self._next_position = packet.pos or 0
        position = max(self._next_position, packet.pos or 0)
        if position > self._next_position:
            self._passed_over.append(position - self._next_position)
        if self._has_clock and packet.pts is not None:
            time = float(packet.pts * packet.time_base)
            self._add_hole(time - self._next_time, max(self._passed_over))
            self._next_time = time
        self._next_time += length
        self._next_position = position + packet.size

    def lost_seconds(self) -> float:
        name = self._container.format.name
        if self._last_has_failed and name not in OPEN_ENDED_FORMATS:
            raise RowError("the file is cut short or damaged")
        unheard = (self._container.duration or 0) / av.time_base - self._good_seconds
        if self._is_bare:
            other_bytes = self._container.size - (self._first_position or 0) - self._good_bytes
            # What follows the length that an MP3 states is no sound.
            most = unheard if name == "mp3" else math.inf
            unheard = min(self._seconds_of(other_bytes - ID3V1_SIZE), most)
        elif name != "flac":  # only its stated length is exact
            unheard = 0.0
        return max(self._lost, unheard if unheard > SHORTEST_PACKET else 0.0)

    def _add_hole(self, seconds: float, byte_count: int) -> None:
        """A jump of the clock is damage if bytes that could have filled it were passed over."""
        if seconds < SMALLEST_HOLE or self._seconds_of(byte_count) < seconds / 2:
            return
        if self._is_alone:
            self._lost += seconds
        else:  # the bytes may be another track's
            self.skipped += seconds

    def _seconds_of(self, byte_count: int) -> float:
        return byte_count * self._good_seconds / max(self._good_bytes, 1)
