import numpy as np
import pytest
from PIL import Image

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.image import decode_image
from mmbatch.pipeline.settings import ImageSettings, Limits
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


def pixels(content, **limits):
    return np.asarray(decode_image(content, ImageSettings(), Limits(**limits)))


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
