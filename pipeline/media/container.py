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
MISSING_SECONDS = 0.25
# How Matroska, FLV and Ogg start. FFmpeg stops, or loses its way, where one starts again.
FILE_HEADERS = (
    re.compile(rb"\x1a\x45\xdf\xa3.{1,40}?\x42\x82.{1,8}?(webm|matroska)", re.DOTALL),
    re.compile(rb"FLV\x01[\0-\x05]\0\0\0\x09\0{4}"),
    re.compile(rb"OggS\0\x02\0{8}.{4}\0{4}", re.DOTALL),
)
# MPEG-TS repeats a table of its programmes. The group is the first one's number and address.
PROGRAMME_TABLE = re.compile(rb"\x47\x40\0[\x10-\x1f]\0\0\xb0.{4}\0\0(?:\0\0..)?+(.{4})", re.DOTALL)
# A map of one programme's tracks. The groups are the lengths of the map and of its notes.
PROGRAMME_MAP = rb"\x47[\x40-\x5f].[\x10-\x1f]\0\x02\xb0(.)%b.\0\0..\xf0(.)"
BROADCAST_VIDEO_CODECS = (0x01, 0x02, 0x10, 0x1B, 0x24)  # MPEG-1, -2 and -4, H.264 and HEVC
BROADCAST_PACKET = 188
HEADER_BYTES = 400  # enough for two such packets
SEARCHED_AT_ONCE = 1 << 20
MATROSKA_SIZE = re.compile(rb"\x18\x53\x80\x67\x01(?!\xff)(.{7})", re.DOTALL)
OGG_LATER_PAGE = re.compile(rb"OggS\0[\0\x04]")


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
    """FFmpeg plays on through joined MPEG-TS, unless the programme or its video track changes."""
    borders = [0]
    programme = track = b""
    for position, table in _matches(stream, PROGRAMME_TABLE, 0, size):
        packets = table.string[table.start() : table.start() + HEADER_BYTES]
        new_programme, new_track = table[1], _video_track(packets, number=table[1][:2])
        is_other_programme = programme and new_programme != programme
        is_other_track = track and new_track and new_track != track
        if is_other_programme or is_other_track:
            borders.append(position)
            track = b""
        programme, track = new_programme, new_track or track
    return [range(*pair) for pair in pairwise([*borders, size])]


def _video_track(packets: bytes, number: bytes) -> bytes:
    """Its codec and address, if these packets hold the map of the programme with this number."""
    found = re.search(PROGRAMME_MAP % re.escape(number), packets, re.DOTALL)
    if not found:
        return b""
    checksum = found.start(1) + found[1][0] - 3
    end = min(checksum, found.start() + BROADCAST_PACKET, len(packets))
    entry = found.end() + found[2][0]
    while entry + 5 <= end:
        if packets[entry] in BROADCAST_VIDEO_CODECS:
            return packets[entry : entry + 3]
        entry += 5 + packets[entry + 4]
    return b""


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
    return next((position for position, _ in _matches(stream, pattern, start, size)), size)


def _matches(
    stream: BinaryIO, pattern: re.Pattern[bytes], start: int, size: int
) -> Iterator[tuple[int, re.Match[bytes]]]:
    for position in range(start, size, SEARCHED_AT_ONCE):
        stream.seek(position)
        for found in pattern.finditer(stream.read(SEARCHED_AT_ONCE + HEADER_BYTES)):
            if found.start() < SEARCHED_AT_ONCE:
                yield position + found.start(), found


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
