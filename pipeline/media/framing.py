"""Checks the sizes that a file states, in formats whose length FFmpeg takes from what is there."""

import io
from typing import BinaryIO

UNKNOWN_WAV_SIZE = 0x7FFF0000  # writers that can't seek back leave at least this
WAV_HEADER = 44  # some writers count it as data
LARGEST_OGG_PAGE = 65_307


def is_cut_short(stream: BinaryIO) -> bool:
    head, size = stream.read(4096), stream.seek(0, io.SEEK_END)
    if head[:4] == b"RIFF" and head[8:12] == b"WAVE" and (data := head.find(b"data", 12)) > 0:
        stated = int.from_bytes(head[data + 4 : data + 8], "little")
        return stated < UNKNOWN_WAV_SIZE and data + 8 + stated > size + WAV_HEADER
    if head[:4] == b"OggS":
        stream.seek(max(0, size - LARGEST_OGG_PAGE))
        tail = stream.read()
        page = tail[tail.rfind(b"OggS\0") :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    if head[4:8] == b"ftyp":
        return _mp4_size(stream, size) > size
    return _mp3_size(stream, head) > size


def _mp4_size(stream: BinaryIO, size: int) -> int:
    """Where the last box of media ends. Cameras append other data, which is no box."""
    place = end = 0
    header = b""
    while place + 8 <= size:
        stream.seek(place)
        header = stream.read(16)
        length = int.from_bytes(header[:4])
        length = int.from_bytes(header[8:]) if length == 1 else length
        if length < 8:
            break
        place += length
        end = place if header[4:8] in (b"moov", b"moof", b"mdat") else end
    # The cut may also fall inside a box's header, or between a fragment's index and its media.
    return size + 1 if header[4:8] == b"moof" or 0 < size - end < 8 else end


def _mp3_size(stream: BinaryIO, head: bytes) -> int:
    """The byte count that most MP3 encoders note in their first frame, or zero."""
    if head[:3] == b"ID3":
        stream.seek(10 + sum(byte << 7 * n for n, byte in enumerate(reversed(head[6:10]))))
        head = stream.read(64)
    tag = max(head.find(b"Xing", 0, 48), head.find(b"Info", 0, 48))
    has_sizes = tag >= 0 and int.from_bytes(head[tag + 4 : tag + 8]) & 3 == 3
    return int.from_bytes(head[tag + 12 : tag + 16]) if head[:1] == b"\xff" and has_sizes else 0
