"""Keeps an image's metadata from Pillow, which gives up on a file where viewers skip a note.

What says how to show the image is read here, as far as it can be.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from mmbatch.models.errors import RowError

Notes = dict[str, Any]  # with the keys of Pillow's `info`, where it has one

LONGEST_NOTE = 1 << 24  # after decompression
PNG_START = b"\x89PNG\r\n\x1a\n"
PNG_GREY, PNG_RGB, PNG_PALETTE = 0, 2, 3
JPEG_START = b"\xff\xd8\xff"
JPEG_SEGMENT = re.compile(b"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
JPEG_SCAN, JPEG_COMMENT, JPEG_NOTES = 0xDA, 0xFE, range(0xE0, 0xF0)
ORIENTATION = 274
TIFF_ORDERS: dict[bytes, Literal["little", "big"]] = {b"II": "little", b"MM": "big"}
TIFF_TYPE_BYTES = dict(enumerate([1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4, 0, 0, 8, 8, 8], start=1))
TIFF_TEXT = 2
# Size, layout, compression, palette, alpha, orientation and profile.
TIFF_PICTURE_TAGS = {
    *(256, 257, 258, 259, 262, 266, 273, 274, 277, 278, 279, 284, 292, 293, 317, 320),
    *(322, 323, 324, 325, 332, 338, 339, 347, *range(512, 522), 529, 530, 531, 532, 34675),
}
TIFF_RESOLUTION_TAGS, TIFF_RATIONAL = (282, 283), 5
TIFF_DISPENSABLE_TAGS = (ORIENTATION, *TIFF_RESOLUTION_TAGS, 34675)


def split_png(file: bytes) -> tuple[bytes, Notes]:
    """The first frame with only the chunks that hold its pixels, and what the others say."""
    kept: list[bytes | memoryview] = [PNG_START]
    notes: Notes = {}
    position = len(PNG_START)
    while position + 8 <= len(file):
        length, kind = struct.unpack_from(">I4s", file, position)
        chunk = memoryview(file)[position : position + length + 12]
        position += len(chunk)
        if kind in (b"IHDR", b"PLTE", b"IDAT"):
            kept.append(chunk)
            continue
        if kind == b"IEND":
            kept.append(chunk)
            break
        body, checksum = bytes(chunk[8:-4]), zlib.crc32(chunk[4:-4]).to_bytes(4)
        if kind == b"tRNS":
            kept.append(_png_transparency(body, header=file[:26]))
        elif kind in (b"eXIf", b"tEXt", b"zTXt", b"iTXt") or checksum == chunk[-4:]:
            with suppress(ValueError, struct.error, zlib.error):
                notes = _png_note(kind, body) | notes
    return b"".join(kept), notes


def _png_transparency(body: bytes, header: bytes) -> bytes:
    """The chunk as Pillow needs it, or nothing if it is too short for the type of colour."""
    bits, colour_type = header[-2:]
    if colour_type == PNG_GREY and len(body) >= 2:
        if bits in (2, 4):  # Pillow scales the pixels to 8 bits, but not this value
            top = 2**bits - 1
            body = ((body[1] & top) * 255 // top).to_bytes(2)
    elif colour_type != PNG_PALETTE and not (colour_type == PNG_RGB and len(body) >= 6):
        return b""
    chunk = b"tRNS" + body[:256]
    return (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)


def _png_note(kind: bytes, body: bytes) -> Notes:
    name, _, text = body.partition(b"\0")
    match kind:
        case b"eXIf":
            return {"exif": body}
        case b"iCCP":
            return {"icc_profile": _inflated(text[1:])}
        case b"cICP":
            return {"cicp": struct.unpack("BB2x", body)}
        case b"sRGB":
            return {"srgb": True}
        case b"gAMA":
            return {"gamma": struct.unpack(">I", body)[0] / 100_000}
        case b"cHRM":
            return {"chromaticity": tuple(one / 100_000 for one in struct.unpack(">8I", body))}
        case b"pHYs":
            across, down, unit = struct.unpack(">IIB", body)
            return {} if unit else {"aspect": (across, down)}
        case b"tEXt" | b"zTXt" | b"iTXt" if name == b"XML:com.adobe.xmp":
            return {"xmp": _png_text(kind, text)}
        case b"tEXt" | b"zTXt" | b"iTXt" if name == b"Raw profile type exif":
            _, _, *digits = _png_text(kind, text).split()  # after a name and a length
            return {"exif": bytes.fromhex(b"".join(digits).decode())}
    return {}


def _png_text(kind: bytes, text: bytes) -> bytes:
    if kind == b"zTXt":
        return _inflated(text[1:])
    if kind == b"iTXt":
        _language, _translation, words = text[2:].split(b"\0", 2)
        return _inflated(words) if text[0] else words
    return text


def _inflated(packed: bytes) -> bytes:
    return zlib.decompressobj().decompress(packed, LONGEST_NOTE)


def split_jpeg(file: bytes) -> tuple[bytes, Notes]:
    """The file with only the segments that its decoder needs, and what the others say."""
    kept = [file[:2]]
    notes: Notes = {}
    profile_parts = {}
    position = 2
    while True:
        found = JPEG_SEGMENT.search(file, position)
        if not found or found[1][0] == JPEG_SCAN:
            break
        marker = found[1][0]
        position = found.start(2) + max(2, int.from_bytes(found[2]))
        body = file[found.end() : position]
        is_jfif = marker == 0xE0 and body.startswith(b"JFIF\0") and len(body) >= 12
        is_adobe = marker == 0xEE and body.startswith(b"Adobe") and len(body) >= 12
        is_note = marker in JPEG_NOTES or marker == JPEG_COMMENT
        if is_jfif or is_adobe or not is_note:  # those two say how the colours are coded
            kept.append(file[found.start() : position])
        if is_jfif and body[7] == 0:  # no unit
            notes["aspect"] = struct.unpack_from(">HH", body, 8)
        elif body.startswith(b"Exif\0"):
            notes["exif"] = notes.get("exif", b"") + body[6:]
        elif body.startswith(b"http://ns.adobe.com/xap/1.0/\0"):
            notes["xmp"] = body
        elif body.startswith(b"ICC_PROFILE\0"):
            profile_parts[body[12:13]] = body[14:]
    notes["icc_profile"] = b"".join(part for _, part in sorted(profile_parts.items()))
    return b"".join([*kept, memoryview(file)[position:]]), notes


def avif_without_exif(file: bytes) -> bytes:
    """AVIF has its orientation elsewhere. A reader skips an item of a type that it doesn't know."""
    return re.sub(b"(?s)(infe\2.{7}|infe\3.{9})Exif", rb"\1skip", file)


def tiff_without_notes(file: bytes, page: int) -> bytes:
    """The file with this page as its only one, and only the tags that say how to show it."""
    tiff = _Tiff.of(file)
    start = tiff.directory(page)
    entries = []
    if tiff.end(start) > len(file):
        raise RowError("the file is cut short")
    for entry in tiff.entries(start):
        tag, kind = tiff.number(entry, 2), tiff.number(entry + 2, 2)
        is_resolution = tag in TIFF_RESOLUTION_TAGS and kind == TIFF_RATIONAL
        is_needed = tag in TIFF_PICTURE_TAGS or is_resolution
        if is_needed and tiff.value_span(entry).stop <= len(file):
            entries.append(file[entry : entry + tiff.entry_bytes])
        elif is_needed and tag not in TIFF_DISPENSABLE_TAGS:
            raise RowError("the file is cut short")
    count = len(entries).to_bytes(tiff.count_bytes, tiff.order)
    directory = b"".join([count, *entries, bytes(tiff.offset_bytes)])
    patched = bytearray(file)
    patched[start : start + len(directory)] = directory
    patched[tiff.offset_bytes : 2 * tiff.offset_bytes] = start.to_bytes(
        tiff.offset_bytes, tiff.order
    )
    return bytes(patched)


def orientation_in(notes: Notes) -> int:
    """EXIF's, whatever its type and whatever is wrong with the tags around it, or else XMP's."""
    exif = notes.get("exif") or b""
    header = re.search(b"II\\*\0|MM\0\\*", exif)
    if header:
        tiff = _Tiff.of(exif[header.start() :])
        for entry in tiff.entries(tiff.directory(0)):
            if tiff.number(entry, 2) == ORIENTATION:
                return tiff.first_value(entry)
    found = re.search(rb"""tiff:Orientation\s*(=\s*["']|>)\s*(\d)""", notes.get("xmp") or b"")
    return int(found[2]) if found else 1


@dataclass(frozen=True)
class _Tiff:
    """The directories of a TIFF, a BigTIFF or an EXIF block. What lies past the end reads as 0."""

    file: bytes
    order: Literal["little", "big"]
    offset_bytes: int
    count_bytes: int
    entry_bytes: int

    @classmethod
    def of(cls, file: bytes) -> "_Tiff":
        order = TIFF_ORDERS[file[:2]]
        if b"+" in file[2:4]:
            return cls(file, order, offset_bytes=8, count_bytes=8, entry_bytes=20)
        return cls(file, order, offset_bytes=4, count_bytes=2, entry_bytes=12)

    def number(self, start: int, length: int) -> int:
        return int.from_bytes(self.file[start : start + length], self.order)

    def directory(self, page: int) -> int:
        start = self.number(self.offset_bytes, self.offset_bytes)
        for _ in range(page):
            if start:
                start = self.number(self.end(start), self.offset_bytes)
        return start

    def end(self, directory: int) -> int:
        """Of its entries, where the next directory's offset follows."""
        count = self.number(directory, self.count_bytes)
        return directory + self.count_bytes + count * self.entry_bytes

    def entries(self, directory: int) -> Iterator[int]:
        """Where each one starts: a tag, a type, a count, and a value or its offset."""
        first = directory + self.count_bytes
        if directory:
            yield from range(first, min(self.end(directory), len(self.file)), self.entry_bytes)

    def value_span(self, entry: int) -> range:
        count = self.number(entry + 4, self.offset_bytes)
        length = count * TIFF_TYPE_BYTES.get(self.number(entry + 2, 2), 0)
        start = entry + 4 + self.offset_bytes
        if length > self.offset_bytes:
            start = self.number(start, self.offset_bytes)
        return range(start, start + length)

    def first_value(self, entry: int) -> int:
        kind, start = self.number(entry + 2, 2), self.value_span(entry).start
        if kind == TIFF_TEXT:
            return self.number(start, 1) - ord("0")
        if kind == TIFF_RATIONAL:
            return self.number(start, 4) // max(1, self.number(start + 4, 4))
        return self.number(start, TIFF_TYPE_BYTES.get(kind, 0))
