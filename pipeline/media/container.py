"""Opens video and audio containers, safely, and notices those that were cut short."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any, BinaryIO

import av
from av.container import InputContainer

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.content import Content, open_content
from mmbatch.pipeline.media.framing import is_cut_short
from mmbatch.pipeline.settings import Limits

# No playlists (concat, hls, dash): they would open other files and URLs.
FORMATS = (
    "mov,matroska,avi,flv,mpeg,mpegts,asf,ogg,gif,apng,wav,w64,aiff,caf,au,flac,mp3,aac,ac3,amr"
)
ESTIMATED_LENGTH = ("mp3", "aac", "ac3", "amr", "mpeg", "mpegts", "asf", "ogg")
# Their stated length is the last clock less the first, which is any number if they were joined.
BROADCAST_FORMATS = ("mpeg", "mpegts")
MISSING_SECONDS = 0.25
# How Matroska, FLV and Ogg start. FFmpeg stops, or loses its way, where one starts again.
FILE_HEADERS = (
    re.compile(rb"\x1a\x45\xdf\xa3.{1,40}?\x42\x82.{1,8}?(webm|matroska)", re.DOTALL),
    re.compile(rb"FLV\x01[\0-\x05]\0\0\0\x09\0{4}"),
    re.compile(rb"OggS\0\x02\0{8}.{4}\0{4}", re.DOTALL),
)
# MPEG-TS repeats a table of its programmes. The group is the first one's number and address.
PROGRAMME_TABLE = rb"\x47\x40\0[\x10-\x1f]\0\0\xb0.{4}\0\0(?:\0\0..)?+(.{4})"
HEADER_BYTES = 128
SEARCHED_AT_ONCE = 1 << 20
MATROSKA_SIZE = re.compile(rb"\x18\x53\x80\x67\x01(?!\xff)(.{7})", re.DOTALL)
OGG_LATER_PAGE = re.compile(rb"OggS\0[\0\x04]")


@contextmanager
def open_container(content: Content, limits: Limits) -> Iterator[InputContainer]:
    with open_content(content) as stream:
        if is_cut_short(stream):
            raise RowError("the file is cut short")
        stream.seek(0)
        options = {"format_whitelist": FORMATS, "protocol_whitelist": "none"}
        options["merge_pmt_versions"] = "1"  # joined MPEG-TS may number its tracks anew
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


def joined_files(content: Content) -> list[range]:
    """Where each file lies, if several with headers of their own were written end to end."""
    with open_content(content) as stream:
        head = stream.read(HEADER_BYTES)
        size = stream.seek(0, io.SEEK_END)
        if b"\x47" in (head[:1], head[4:5]):  # MPEG-TS, with or without a time before each packet
            return _programmes(stream, size)
        header = next((one for one in FILE_HEADERS if one.match(head)), None)
        borders = [0]
        while header and borders[-1] < size:
            borders.append(_find(stream, header, _least_end(stream, borders[-1], size), size))
    return [range(*pair) for pair in pairwise(borders)] or [range(size)]


def _programmes(stream: BinaryIO, size: int) -> list[range]:
    """FFmpeg plays on through joined MPEG-TS, unless the programme changes."""
    table = re.compile(PROGRAMME_TABLE, re.DOTALL)
    borders = []
    position = _find(stream, table, 0, size)
    while position < size:
        borders.append(position)
        stream.seek(position)
        programme = re.escape(table.findall(stream.read(HEADER_BYTES))[0])
        another = PROGRAMME_TABLE.replace(b"(.{4})", b"(?!" + programme + b").{4}")
        position = _find(stream, re.compile(another, re.DOTALL), position, size)
    return [range(*pair) for pair in pairwise([0, *borders[1:], size])]


def _least_end(stream: BinaryIO, start: int, size: int) -> int:
    """Past the headers that a file may hold: one for each Ogg track, or a Matroska attachment's."""
    stream.seek(start)
    head = stream.read(HEADER_BYTES)
    if head.startswith(b"OggS"):
        return _find(stream, OGG_LATER_PAGE, start, size)
    stated = MATROSKA_SIZE.search(head)
    if stated:
        return start + stated.end() + int.from_bytes(stated[1])
    return start + 1


def _find(stream: BinaryIO, pattern: re.Pattern[bytes], start: int, size: int) -> int:
    """The position of the next match, or else `size`."""
    for position in range(start, size, SEARCHED_AT_ONCE):
        stream.seek(position)
        found = pattern.search(stream.read(SEARCHED_AT_ONCE + HEADER_BYTES))
        if found:
            return position + found.start()
    return size


def check_seconds(seconds: float, limits: Limits) -> None:
    if seconds > limits.seconds:
        raise RowError(
            f"it lasts {seconds:.0f} s or more, over limits.seconds ({limits.seconds:g})"
        )


def packets_of(container: InputContainer, wanted: Any) -> Iterator[Any]:
    """One stream's packets. Once all are read, a file that ends before its stated length fails."""
    end = 0.0
    for packet in demuxed(container):
        time = packet_time(packet)
        if time is not None and packet.time_base:
            length = float((packet.duration or 0) * packet.time_base)
            if not length:  # some containers give the last frame none
                length = _frame_seconds(packet.stream)
            end = max(end, float(time * packet.time_base) + length)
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
