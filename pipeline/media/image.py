"""Decodes an image as a viewer would show it: upright, in RGB, on white."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pillow_heif
from PIL import Image, ImageOps, UnidentifiedImageError

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.settings import ImageSettings, Limits

# Not every format that Pillow knows: EPS, for one, would run Ghostscript on a cell's bytes.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "HEIF", "BMP", "JPEG2000", "PPM", "ICO")
_pillow_limit_lock = threading.Lock()
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def decode_image(
    content: Content, settings: ImageSettings, limits: Limits, frame: int = 0
) -> Image.Image:
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    with _pixel_limit(limits.pixels):
        try:
            with Image.open(file, formats=FORMATS) as image:
                if frame:
                    image.seek(frame)
                return _as_rgb(ImageOps.exif_transpose(image), settings.background)
        except UnidentifiedImageError:
            raise RowError("the file is not an image in a known format") from None
        except Image.DecompressionBombError:
            raise RowError(f"the image has more than limits.pixels ({limits.pixels})") from None


@contextmanager
def _pixel_limit(pixels: int) -> Iterator[None]:
    """Pillow checks every header against a global: it warns there, and refuses at twice that."""
    with _pillow_limit_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        previous = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = (pixels + 1) // 2
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous


def _as_rgb(image: Image.Image, background: str) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _as_8_bit_grey(image)
    if image.has_transparency_data:
        behind = Image.new("RGBA", image.size, background)
        image = Image.alpha_composite(behind, image.convert("RGBA"))
    return image.convert("RGB")


def _as_8_bit_grey(image: Image.Image) -> Image.Image:
    """Deep grey, which Pillow would clip to white, scaled from its type's usual range."""
    values = np.asarray(image).astype(np.float32)
    brightest = float(values.max())
    if image.mode != "F":
        white = max(65535.0, brightest)
    elif brightest <= 1:
        white = 1.0
    else:
        white = max(255.0, brightest)
    grey = (values * (255 / white)).round().clip(0, 255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
