"""Finds the files in one that was joined with `cat`. FFmpeg stops at most joins, or stumbles."""

import io
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, BinaryIO, Literal

from mmbatch.pipeline.media.content import Content, open_content
from mmbatch.pipeline.media.framing import (
    ID3_HEADER,
    MP4_BOX_HEADER,
    OGG_PAGE_HEADER,
    WAV_CHUNK_HEADER,
    after_id3_tags,
    read_at,
    stated_mp3_size,
    wav_data,
)

Piece = range | bytes
"""A stretch of the content, or bytes that stand in for one."""

SEARCH_BYTES = 1 << 18
LONGEST_SIGNATURE = 64
MOST_STRAY_BYTES = 2048  # after a WAV's stated end; more than this is sound
ID3V1_SIZE = 128
APE_FOOTER = 32
TS_PACKET = 188


def _pattern(*alternatives: bytes) -> re.Pattern[bytes]:
    return re.compile(b"|".join(alternatives), re.DOTALL)


_ID3 = rb"ID3[\x02-\x04]\0[\0\x40\x80\xc0][\0-\x7f]{4}"
_XING = rb"\xff[\xe2-\xfb].{2,4}\0{9,32}(?:Xing|Info)\0\0\0"
_APE = rb"APETAGEX\xd0\x07\0\0.{11}[\0\x80]\0{8}"  # the footer
ID3 = _pattern(_ID3)
APE = _pattern(_APE)
MPEG_AUDIO = _pattern(rb"\xff[\xe0-\xff]")  # a frame of MP3 or of ADTS AAC
MPEG_AUDIO_MARK = _pattern(_ID3, _XING, _APE)
WAV = _pattern(rb"RIFF....WAVE")
WAV_CHUNK = _pattern(rb"[A-Za-z_][\w ]{3}")
OGG = _pattern(rb"OggS\0\x02\0{8}")  # a stream's first page
MP4 = _pattern(rb"\0\0..ftyp")
TS = _pattern(rb"\x47.{187}\x47")
TS_PROGRAM_MAP = _pattern(rb"\x47[\x40-\x5f].[\x10-\x1f]\0\x02[\xb0-\xb3]...\xc1\0\0")  # version 0
# In a broadcast of several programs, a map that was not seen before is no sign of a join.
TS_ONE_PROGRAM = _pattern(rb"\x47\x40\0[\x10-\x1f]\0\0\xb0[\x0d\x11]")
NOT_ZERO = _pattern(rb"[^\0]")
# These stand at the start of a file, and nowhere else in it.
SIGNATURES = (
    _pattern(rb"fLaC[\0\x80]\0\0\x22"),
    _pattern(rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81\x01"),  # Matroska and WebM
    _pattern(rb"FORM....AIF[FC]"),
    _pattern(rb"RIFF....AVI "),
    _pattern(rb"riff\x2e\x91\xcf\x11\xa5\xd6"),  # W64
    _pattern(rb"caff\0\x01\0\0desc"),
    _pattern(rb"\.snd\0\0..{5}\0\0\0"),  # AU
    _pattern(rb"#!AMR(?:-WB)?\n"),
    _pattern(rb"FLV\x01.\0\0\0\x09"),
    _pattern(rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11"),  # ASF
)


@dataclass(frozen=True)
class Segment:
    """One of the files that were joined. A file that is not joined is its own only segment."""

    content: Content
    pieces: list[Piece]

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        """As a `Path` does."""
        return io.BufferedReader(_SegmentReader(open_content(self.content), self.pieces))


class _SegmentReader(io.RawIOBase):
    def __init__(self, stream: BinaryIO, pieces: list[Piece]) -> None:
        self.name = getattr(stream, "name", "")  # FFmpeg takes the extension as a hint
        self._stream = stream
        self._pieces = pieces
        self._starts = list(accumulate(map(len, pieces), initial=0))
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._starts[-1]}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        number = bisect_right(self._starts, self._position) - 1
        if number == len(self._pieces):
            return 0
        offset = self._position - self._starts[number]
        data = self._pieces[number][offset : offset + len(buffer)]
        if isinstance(data, range):
            data = read_at(self._stream, data.start, len(data))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._stream.close()
        super().close()


def segments_of(content: Content) -> Iterator[Segment]:
    with open_content(content) as stream:
        file = _File(stream)
        start = 0
        while True:
            pieces, start = _segment_at(file, start)
            yield Segment(content, pieces)
            if start >= file.size:
                return


class _File:
    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream
        self.size = stream.seek(0, io.SEEK_END)

    def read(self, position: int, count: int) -> bytes:
        return read_at(self.stream, position, count)

    def number(self, position: int, order: Literal["little", "big"]) -> int:
        return int.from_bytes(self.read(position, 4), order)

    def has(self, pattern: re.Pattern[bytes], position: int) -> bool:
        return bool(pattern.match(self.read(position, 2 * TS_PACKET)))

    def find_all(
        self, pattern: re.Pattern[bytes], start: int, stop: int | None = None
    ) -> Iterator[int]:
        stop = self.size if stop is None else stop
        for position in range(start, stop, SEARCH_BYTES):
            count = min(SEARCH_BYTES, stop - position)
            for match in pattern.finditer(self.read(position, count + LONGEST_SIGNATURE)):
                if match.start() < count:
                    yield position + match.start()

    def find(self, pattern: re.Pattern[bytes], start: int) -> int:
        """The file's end if it isn't there."""
        return next(self.find_all(pattern, start), self.size)


def _segment_at(file: _File, start: int) -> tuple[list[Piece], int]:
    """Its pieces, and where the next begins."""
    body = after_id3_tags(file.stream, start)
    if file.has(WAV, body):
        return _wav_segment(file, body)
    end = _end_by_format(file, body)
    if end is not None:
        end = _before_next_id3(file, body, end)
        return [range(body, _before_tags(file, end))], end
    if body > start or file.has(MPEG_AUDIO, body):
        return _mpeg_audio_segment(file, start, body)
    return [range(start, file.size)], file.size


def _before_next_id3(file: _File, start: int, end: int) -> int:
    """A tag that stands before the next file belongs to that one."""
    if end < file.size:
        for mark in file.find_all(ID3, start, end):
            if after_id3_tags(file.stream, mark) == end:
                return mark
    return end


def _before_tags(file: _File, end: int) -> int:
    """An APE tag may hold a picture, which FFmpeg takes for ruined sound."""
    footer = _before_id3v1(file, end) - APE_FOOTER
    if footer < 0 or not file.has(APE, footer):
        return end
    has_header = file.number(footer + 20, "little") >> 31
    return footer + APE_FOOTER - file.number(footer + 12, "little") - has_header * APE_FOOTER


def _before_id3v1(file: _File, end: int) -> int:
    if end >= ID3V1_SIZE and file.read(end - ID3V1_SIZE, 3) == b"TAG":
        return end - ID3V1_SIZE
    return end


def _end_by_format(file: _File, start: int) -> int | None:
    if file.has(OGG, start):
        return _ogg_end(file, start)
    if file.has(MP4, start):
        return _mp4_end(file, start)
    for signature in SIGNATURES:
        if file.has(signature, start):
            return file.find(signature, start + 1)
    if file.has(TS, start):
        return _ts_end(file, start)
    return None


def _ogg_end(file: _File, position: int) -> int:
    while file.has(OGG, position):  # the first pages of all tracks stand together
        size_count = sum(file.read(position + OGG_PAGE_HEADER - 1, 1))
        position += OGG_PAGE_HEADER
        position += size_count + sum(file.read(position, size_count))
    return file.find(OGG, position)


def _mp4_end(file: _File, position: int) -> int:
    while position < file.size:
        length = file.number(position, "big")
        if length == 1:  # the real one follows, in 64 bits
            length = int.from_bytes(file.read(position + MP4_BOX_HEADER, 8))
        if length < MP4_BOX_HEADER:
            break
        position += length
        if file.has(MP4, position):
            return position
    return file.size


def _ts_end(file: _File, start: int) -> int:
    """Where other tracks or codecs begin. FFmpeg follows a stream that keeps its own."""
    maps = set()
    has_seen_all = False
    for position in file.find_all(TS_PROGRAM_MAP, start):
        packet = file.read(position, TS_PACKET)
        program_map = packet[1:3] + packet[5 : 8 + sum(packet[7:8])]
        if program_map in maps:
            has_seen_all = True
        elif has_seen_all and file.has(TS_ONE_PROGRAM, position - TS_PACKET):
            return position - TS_PACKET
        maps.add(program_map)
    return file.size


def _mpeg_audio_segment(file: _File, start: int, body: int) -> tuple[list[Piece], int]:
    """A Xing header describes one file. Frames without one run on, less the tags among them."""
    is_described = stated_mp3_size(file.stream, start) > 0
    pieces: list[Piece] = []
    for mark in file.find_all(MPEG_AUDIO_MARK, body + ID3_HEADER):
        if mark < start:  # inside a tag
            continue
        if file.read(mark, 3) == b"APE":
            after = mark + APE_FOOTER
            pieces.append(range(start, _before_tags(file, after)))
        else:
            after = after_id3_tags(file.stream, mark)
            if after > file.size:  # sound that looks like a tag
                continue
            begins_file = is_described or stated_mp3_size(file.stream, mark)
            if after < file.size and (begins_file or _has_own_format(file, after)):
                return [*pieces, range(start, mark)], mark
            pieces.append(range(start, _before_id3v1(file, mark)))
        start = after
    return [*pieces, range(start, file.size)], file.size


def _wav_segment(file: _File, start: int) -> tuple[list[Piece], int]:
    """Streams, and recorders that were switched off, leave a wrong size in the header."""
    data = wav_data(file.stream, start)
    if data is None:
        return [range(start, file.size)], file.size
    stated_end = data.start + data.stated_size
    if stated_end <= file.size:
        end = _after_wav_metadata(file, stated_end)
        if _has_own_format(file, end) or stated_mp3_size(file.stream, end):
            return [range(start, end)], end
        following = file.find(WAV, end)
        tags = _before_tags(file, following)
        is_stray = tags - end <= MOST_STRAY_BYTES or file.find(NOT_ZERO, end) >= tags
        if data.stated_size and is_stray:
            return [range(start, following)], following
    end = file.find(WAV, data.start)
    if stated_end > end:  # it is a stream, or cut short: `is_cut_short` tells which
        return [range(start, end)], end
    unknown_size = b"\xff" * 4
    samples = range(data.start, end - (end - data.start) % data.sample_size)
    if _after_wav_metadata(file, stated_end) >= end:  # it is rightly empty
        samples = range(0)
    return [range(start, data.start - len(unknown_size)), unknown_size, samples], end


def _after_wav_metadata(file: _File, position: int) -> int:
    """Skips the chunks and tags that follow the samples."""
    while not _has_own_format(file, position):
        is_padding = file.read(position, 1) == b"\0" and file.has(WAV_CHUNK, position + 1)
        chunk_end = position + WAV_CHUNK_HEADER + file.number(position + 4, "little")
        if is_padding:
            position += 1
        elif position < after_id3_tags(file.stream, position) <= file.size:
            position = after_id3_tags(file.stream, position)
        elif file.has(WAV_CHUNK, position) and chunk_end <= file.size + MOST_STRAY_BYTES:
            position = chunk_end
        else:
            break
    return min(position, file.size)


def _has_own_format(file: _File, position: int) -> bool:
    return any(file.has(signature, position) for signature in (WAV, OGG, MP4, *SIGNATURES))
