import io
import zlib

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.pictures.image import decode_image
from mmbatch.pipeline.settings import ImageSettings, Limits
from tests.support.colours import SRGB, chunk, distance, png, rgb_profile
from tests.support.media import photo, picture, saved

UNDO = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def pixels(content, background="white", frame=0, **limits):
    settings = ImageSettings(background=background)
    return np.asarray(decode_image(content, settings, Limits(**limits), frame))


def sign(level):
    """Every kind of transparency: a clear pixel, and one of this grey."""
    grey, opaque = np.array([[7, level]], np.uint8), np.array([[0, 255]], np.uint8)
    deep = np.array([[level * 257 ^ 1, level * 257]], np.uint16)  # apart only in the low byte
    key = int(deep[0, 0]).to_bytes(2)
    rgba = Image.fromarray(np.dstack([grey] * 3 + [opaque]))
    palette = Image.fromarray(opaque // 255)
    palette.putpalette([7] * 3 + [level] * 3)
    return [
        *(saved(rgba), saved(rgba, "TIFF"), saved(rgba, "WEBP", lossless=True)),
        *(saved(rgba.convert("LA")), saved(rgba.convert("LA"), "TIFF")),
        *(saved(palette, kind, transparency=0) for kind in ("PNG", "GIF")),
        png(grey, chunk(b"tRNS", b"\0\7")),
        png(np.dstack([grey] * 3), chunk(b"tRNS", b"\0\7" * 3)),
        png(deep, chunk(b"tRNS", key)),
        png(np.dstack([deep] * 3), chunk(b"tRNS", key * 3)),
        png(np.dstack([deep, opaque * np.uint16(257)])),
    ]


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", UNDO)
def test_exif_orientation(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = saved(picture(0).transpose(UNDO[orientation]), kind, exif=exif)
    assert np.array_equal(pixels(stored), pixels(photo(0)))


def test_transparency_is_white():
    ink = picture(0).convert("L").point(lambda value: 255 * (value > 128))
    black, expected = Image.new("L", ink.size), pixels(saved(ink.point(lambda value: 255 - value)))
    palette = Image.fromarray(np.asarray(ink) // 255)
    palette.putpalette([0] * 6)
    for content in (
        saved(Image.merge("RGBA", [black] * 3 + [ink])),
        saved(Image.merge("LA", [black, ink])),
        saved(palette, transparency=0),
    ):
        assert np.array_equal(pixels(content), expected)


def test_sixteen_bit_grey():
    grey = picture(0).convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert np.array_equal(pixels(saved(deep)), pixels(saved(grey)))


def test_pixel_limit():
    assert pixels(photo(0), pixels=64 * 48).shape == (48, 64, 3)
    with pytest.raises(RowError, match=r"limits\.pixels"):
        pixels(photo(0), pixels=64 * 47)


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", UNDO)
def test_a_turn_in_the_container_is_made_once(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    xmp = f'<x tiff:Orientation="{orientation}"/>'.encode()
    stored = picture(0).transpose(UNDO[orientation])
    content = saved(stored, kind, exif=exif.tobytes(), xmp=xmp, quality=95)
    assert distance(pixels(content), picture(0)) < 4


@pytest.mark.parametrize(
    ("level", "background", "shown"),
    [
        (0, "white", 255),
        (255, "#808080", 128),
        (200, "white", 255),
        (255, "white", 0),  # the rest would vanish
        (245, "white", 0),
        (0, "black", 255),
        (128, "#808080", 0),
    ],
)
def test_the_background_holds_unless_the_picture_would_vanish(level, background, shown):
    for content in sign(level):
        assert pixels(content, background).tolist() == [[[shown] * 3, [level] * 3]]


def test_an_empty_picture_is_the_background():
    assert pixels(saved(Image.new("RGBA", (1, 1))), "red").tolist() == [[[255, 0, 0]]]


@pytest.mark.parametrize(
    ("kind", "options", "size"),
    [
        ("TIFF", {"dpi": (204, 102)}, (64, 96)),
        ("TIFF", {"dpi": (100, 200)}, (128, 48)),
        ("TIFF", {"tiffinfo": {274: 6, 282: 204, 283: 102}}, (96, 64)),
        ("TIFF", {"dpi": (300, 1)}, (64, 48)),
        ("JPEG", {"dpi": (300, 150)}, (64, 48)),  # only printers follow these
        ("PNG", {"dpi": (300, 150)}, (64, 48)),
    ],
)
def test_unequal_resolutions(kind, options, size):
    assert pixels(saved(picture(0), kind, **options)).shape[1::-1] == size


def test_a_stated_pixel_shape():
    wide = png(np.asarray(picture(0)), chunk(b"pHYs", b"\0\0\0\1\0\0\0\2\0"))
    assert distance(pixels(wide), picture(0, (128, 48))) < 1
    with pytest.raises(RowError, match=r"limits\.pixels"):
        pixels(wide, pixels=64 * 48)


def test_each_page_has_its_own_mode_orientation_and_profile(tmp_path):
    pages = [
        (Image.new("RGB", (4, 2), (55,) * 3), {"icc_profile": rgb_profile(SRGB, 1)}),
        (picture(0).quantize(), {}),
        (picture(1).transpose(UNDO[6]), {"tiffinfo": {274: 6}}),
        (picture(2).convert("L"), {}),
    ]
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for image, options in pages:
            image.save(writer, "TIFF", **options)
            writer.newFrame()
    (tmp_path / "pages.tif").write_bytes(file.getvalue())
    expected = [Image.new("L", (4, 2), 128), pages[1][0], picture(1), pages[3][0]]
    for number, page in enumerate(expected):
        assert np.array_equal(pixels(tmp_path / "pages.tif", frame=number), page.convert("RGB"))


def test_a_transparent_grey_of_two_bits():
    header = chunk(b"IHDR", bytes([0, 0, 0, 2, 0, 0, 0, 1, 2, 0, 0, 0, 0]))
    rest = chunk(b"tRNS", b"\0\1") + chunk(b"IDAT", zlib.compress(bytes([0, 0b01_10_0000])))
    assert pixels(photo(0)[:8] + header + rest)[0, :, 0].tolist() == [255, 170]
