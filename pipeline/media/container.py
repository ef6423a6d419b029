"""Opens video and audio containers, safely, and notices those that were cut short."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import av
from av.container import InputContainer

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.content import Openable, open_content
from mmbatch.pipeline.media.framing import is_cut_short
from mmbatch.pipeline.settings import Limits

# No playlists (concat, hls, dash): they would open other files and URLs.
FORMATS = (
    "mov,matroska,avi,flv,mpeg,mpegts,asf,ogg,gif,apng,wav,w64,aiff,caf,au,flac,mp3,aac,ac3,amr"
)
ESTIMATED_LENGTH = ("mp3", "aac", "ac3", "amr", "mpeg", "mpegts", "asf", "ogg")
# Their stated length is the last clock less the first, which is any number if they were joined.
BROADCAST_FORMATS = ("mpeg", "mpegts")
LONGEST_GAP = 10  # seconds; players take a longer one in a broadcast for a jump of its clock
MISSING_SECONDS = 0.25


@contextmanager
def open_container(content: bytes | Openable, limits: Limits) -> Iterator[InputContainer]:
    with open_content(content) as stream:
        if is_cut_short(stream):
            raise RowError("the file is cut short")
        stream.seek(0)
        options = {"format_whitelist": FORMATS, "protocol_whitelist": "none"}
        options["merge_pmt_versions"] = "1"  # joined MPEG-TS may number its sound track anew
        try:
            container = av.open(stream, "r", container_options=options, metadata_errors="ignore")
        except (av.FFmpegError, OSError, EOFError):
            raise RowError(
                "the file is cut short, or no video or audio in a known format"
            ) from None
        with container:
            if container.format.name not in BROADCAST_FORMATS:
                check_seconds(_stated_seconds(container), limits)
            try:
                yield container
            except av.FFmpegError as error:
                raise RowError(f"the file is damaged: {error.strerror}") from None


def check_seconds(seconds: float, limits: Limits) -> None:
    if seconds > limits.seconds:
        raise RowError(
            f"it lasts {seconds:.0f} s or more, over limits.seconds ({limits.seconds:g})"
        )


def packets_of(container: InputContainer, wanted: Any) -> Iterator[Any]:
    """One stream's packets. Once all are read, a file that ends before its stated length fails."""
    end = 0.0
    ticks = [float(stream.time_base or 0) for stream in container.streams]  # fractions are slow
    for packet in demuxed(container):
        time = packet_time(packet)
        if time is not None:
            tick = ticks[packet.stream_index]
            # Some containers give the last frame no length.
            length = (packet.duration or 0) * tick or _frame_seconds(packet.stream)
            end = max(end, time * tick + length)
        if packet.stream.index == wanted.index:
            if packet.is_corrupt and container.format.name.startswith(("mov", "matroska", "avi")):
                raise RowError("the file is cut short or damaged")
            yield packet
    stated = _stated_seconds(container)
    if container.format.name not in ESTIMATED_LENGTH and end < stated - MISSING_SECONDS:
        raise RowError(f"the file is cut short: it holds {end:.1f} of its {stated:.1f} seconds")


def demuxed(container: InputContainer, *streams: Any) -> Iterator[Any]:
    """If a track began after the file was opened, PyAV raises after the last packet."""
    with suppress(IndexError):
        yield from container.demux(*streams)


def packet_time(packet: Any) -> int | None:
    """When it is shown, in its stream's time base. None for a packet without data or a time."""
    if not packet.size:
        return None
    time: int | None = packet.pts
    if time is None:
        time = packet.dts
    return time


def _stated_seconds(container: InputContainer) -> float:
    return (container.duration or 0) / av.time_base


def _frame_seconds(stream: Any) -> float:
    if stream.type == "video" and stream.guessed_rate:
        return float(1 / stream.guessed_rate)
    return 0.0
