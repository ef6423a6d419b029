"""Odd metadata costs no file, and its orientation still counts."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from mmbatch.models.errors import RowError
from tests.pipeline.media.test_image import pixels
from tests.support.colours import PHOTO, chunk, distance, png
from tests.support.media import saved

SIDEWAYS = np.rot90(PHOTO)
TURN = (274, 3, 1, b"\6")
XMP = b"<rdf:Description tiff:Orientation='6'/>"


def entry(tag, kind, count, value):
    return struct.pack("<HHI4s", tag, kind, count, value)


def exif(*entries):
    table = b"".join(entry(*one) for one in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


def segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


ODD_EXIF = {
    "a resolution as text": exif(TURN, (282, 2, 2, b"9"), (296, 3, 1, b"\2")),
    "a resolution as a byte": exif(TURN, (282, 1, 1, b"\7"), (296, 3, 1, b"\2")),
    "an earlier tag out of range": exif((271, 2, 90, b"\xff\xff"), TURN),
    "a pointer out of range": exif(TURN, (34665, 4, 1, b"\xff\xff\xff")),
    "cut short": exif(TURN, (296, 3, 1, b"\2"))[:-9],
    "orientation as text": exif((274, 2, 2, b"6")),
    "orientation twice": exif((274, 3, 2, b"\6\0\6")),
    "a doubled header": b"Exif\0\0" + exif(TURN),
}


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("oddity", ODD_EXIF)
def test_odd_exif_still_turns(oddity, kind):
    image = Image.fromarray(SIDEWAYS)
    tidy = pixels(saved(image, kind, exif=exif(TURN)))
    assert tidy.shape == PHOTO.shape
    assert np.array_equal(pixels(saved(image, kind, exif=ODD_EXIF[oddity])), tidy)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF"])
def test_exif_that_is_no_exif(kind):
    image = Image.fromarray(PHOTO)
    content = saved(image, kind, exif=exif((296, 3, 1, b"\2")))
    if kind == "PNG":
        content = png(PHOTO, chunk(b"eXIf", b"II*\0"))
    broken = content.replace(b"II*\0", b"junk")
    assert broken != content
    assert np.array_equal(pixels(broken), pixels(content))


@pytest.mark.parametrize(
    "odd",
    [
        segment(0xE0, b"JFIF\0"),
        segment(0xEE, b"Adobe"),
        segment(0xE2, b"ICC_PROFILE\0"),
        segment(0xE2, b"MPF\0II*\0\xff"),
        segment(0xED, b"Photoshop 3.0\x008BIM\4\4"),
        b"\xff\xfe\0\0",
        segment(0xFE, b"then junk") + b"\0\1\2",
    ],
    ids=range(7),
)
def test_odd_jpeg_segments(odd):
    tidy = saved(Image.fromarray(SIDEWAYS), "JPEG", xmp=XMP)
    assert distance(pixels(tidy), PHOTO) < 5
    assert np.array_equal(pixels(tidy[:2] + odd + tidy[2:]), pixels(tidy))


def test_an_mpo_is_its_first_picture():
    first, second = Image.fromarray(SIDEWAYS), Image.new("RGB", (8, 8))
    content = saved(first, "MPO", save_all=True, append_images=[second], exif=exif(TURN))
    assert distance(pixels(content), PHOTO) < 5


@pytest.mark.parametrize("is_after", [False, True])
@pytest.mark.parametrize(
    "odd",
    [
        chunk(b"tEXt", b"Title\0bad checksum")[:-1] + b"?",
        chunk(b"zTXt", b"workflow\0\0" + zlib.compress(bytes(3 << 20))),
        chunk(b"zTXt", b"Raw profile type exif\0\7junk"),
        chunk(b"tEXt", b"transparency\0none") + chunk(b"tEXt", b"gamma\0high"),
        chunk(b"iCCP", b"name\0\7"),
        b"".join(chunk(kind, b"\1") for kind in (b"pHYs", b"gAMA", b"cHRM", b"tRNS", b"acTL")),
    ],
    ids=range(6),
)
def test_odd_png_chunks(odd, is_after):
    notes = odd + chunk(b"eXIf", exif(TURN)[6:])
    content = png(SIDEWAYS, after=notes) if is_after else png(SIDEWAYS, notes)
    assert np.array_equal(pixels(content), PHOTO)


def test_orientation_in_png_text():
    huge = chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(b" " * (3 << 20) + XMP))
    raw = chunk(b"tEXt", b"Raw profile type exif\0\nexif\n  32\n" + exif(TURN).hex().encode())
    for note in (huge, raw):
        assert np.array_equal(pixels(png(SIDEWAYS, note)), PHOTO)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize(
    ("tag", "odd"),
    [
        (271, (271, 2, 90, b"\xff\xff\xff")),
        (282, (282, 2, 2, b"9")),
        (700, (700, 3, 2, b"\1\0\2")),
        (33432, (34665, 2, 2, b"x")),
        (33432, (34675, 3, 1, b"\1")),
    ],
)
def test_odd_tiff_tags(tag, odd, compression):
    tags = {271: "abc", 274: 6, 282: 72, 283: 72, 296: 3, 700: b"abcd", 33432: "abc"}
    tidy = saved(Image.fromarray(SIDEWAYS), "TIFF", tiffinfo=tags, compression=compression)
    directory = int.from_bytes(tidy[4:8], "little")
    start = tidy.index(tag.to_bytes(2, "little"), directory)
    assert np.array_equal(pixels(tidy[:start] + entry(*odd) + tidy[start + 12 :]), PHOTO)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "GIF"])
@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
def test_a_cut_file_fails(kind, share):
    content = saved(Image.fromarray(PHOTO), kind, exif=exif(TURN))
    with pytest.raises((RowError, OSError, ValueError, SyntaxError, EOFError)):
        pixels(content[: int(len(content) * share)])


def test_a_tiff_cut_in_its_last_tags_fails():
    content = saved(
        Image.fromarray(PHOTO).convert("L"), "TIFF", compression="tiff_lzw", tiffinfo={317: 2}
    )
    with pytest.raises(RowError, match="cut short"):
        pixels(content[: content.rindex((317).to_bytes(2, "little"))])
