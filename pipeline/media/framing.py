"""Checks the sizes that a file states, in formats whose length FFmpeg takes from what is there."""

import io
from typing import BinaryIO, NamedTuple

UNKNOWN_WAV_SIZE = 0x7FFF0000  # writers that can't seek back leave at least this
WAV_HEADER = 44  # some writers count it as data
WAV_CHUNK_HEADER = 8
LARGEST_OGG_PAGE = 65_307
OGG_PAGE_HEADER = 27  # its last byte counts the segment sizes that follow it
MP4_BOX_HEADER = 8
ID3_HEADER = 10
XING_HAS_FRAMES_AND_BYTES = 0b11


class WavData(NamedTuple):
    start: int
    stated_size: int
    sample_size: int  # of all channels; in a compressed WAV, the size of a block


def is_cut_short(stream: BinaryIO) -> bool:
    head = stream.read(12)
    size = stream.seek(0, io.SEEK_END)
    if head[:4] == b"RIFF" and head[8:12] == b"WAVE":
        return _is_wav_cut(stream, size)
    if head[:4] == b"OggS":
        return _is_ogg_cut(stream, size)
    if head[4:8] == b"ftyp":
        return _is_mp4_cut(stream, size)
    return stated_mp3_size(stream, 0) > size


def read_at(stream: BinaryIO, position: int, count: int) -> bytes:
    stream.seek(position)
    return stream.read(count)


def wav_data(stream: BinaryIO, start: int) -> WavData | None:
    """The samples of the WAV that begins at `start`. None if its chunks don't lead to them."""
    position = start + 12
    sample_size = 1
    while (chunk := read_at(stream, position, 24))[:4].strip(b"\0"):
        size = int.from_bytes(chunk[4:WAV_CHUNK_HEADER], "little")
        position += WAV_CHUNK_HEADER
        if chunk[:4] == b"data":
            return WavData(position, size, sample_size)
        if chunk[:4] == b"fmt ":
            sample_size = max(1, int.from_bytes(chunk[20:22], "little"))
        position += size
        if size % 2 and read_at(stream, position, 1) == b"\0":  # some writers forget the padding
            position += 1
    return None


def after_id3_tags(stream: BinaryIO, position: int) -> int:
    while (header := read_at(stream, position, ID3_HEADER))[:3] == b"ID3":
        size = 0
        for byte in header[6:]:  # seven bits in each
            size = (size << 7) + byte
        position += ID3_HEADER + size
    return position


def stated_mp3_size(stream: BinaryIO, start: int) -> int:
    """The byte count that most MP3 encoders note in their first frame, or zero."""
    head = read_at(stream, after_id3_tags(stream, start), 64)
    tag = max(head.find(b"Xing", 0, 48), head.find(b"Info", 0, 48))
    if head[:1] != b"\xff" or tag < 0:
        return 0
    flags = int.from_bytes(head[tag + 4 : tag + 8])
    if flags & XING_HAS_FRAMES_AND_BYTES != XING_HAS_FRAMES_AND_BYTES:
        return 0
    return int.from_bytes(head[tag + 12 : tag + 16])


def _is_wav_cut(stream: BinaryIO, size: int) -> bool:
    data = wav_data(stream, 0)
    if data is None or data.stated_size >= UNKNOWN_WAV_SIZE:
        return False
    return data.start + data.stated_size > size + WAV_HEADER


def _is_ogg_cut(stream: BinaryIO, size: int) -> bool:
    stream.seek(max(0, size - LARGEST_OGG_PAGE))
    tail = stream.read()
    last_page = tail[tail.rfind(b"OggS\0") :]
    if len(last_page) < OGG_PAGE_HEADER:
        return True
    body_start = OGG_PAGE_HEADER + last_page[OGG_PAGE_HEADER - 1]
    body_size = sum(last_page[OGG_PAGE_HEADER:body_start])
    return len(last_page) < body_start + body_size


def _is_mp4_cut(stream: BinaryIO, size: int) -> bool:
    """Only the boxes of media count. Cameras append other data, which is no box."""
    position = media_end = 0
    box_type = b""
    while position + MP4_BOX_HEADER <= size:
        stream.seek(position)
        header = stream.read(16)
        box_type = header[4:8]
        length = int.from_bytes(header[:4])
        if length == 1:  # the real one follows, in 64 bits
            length = int.from_bytes(header[8:])
        if length < MP4_BOX_HEADER:
            break
        position += length
        if box_type in (b"moov", b"moof", b"mdat"):
            media_end = position
    ends_inside_header = 0 < size - media_end < MP4_BOX_HEADER
    ends_before_fragment_media = box_type == b"moof"
    return media_end > size or ends_inside_header or ends_before_fragment_media
