"""Decodes an image as a viewer would show it: upright, in square pixels, in sRGB, and opaque."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pillow_heif
from PIL import Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.content import Content, open_content
from mmbatch.pipeline.media.pictures import colour, metadata
from mmbatch.pipeline.media.pictures.display import (
    clearest_background,
    is_blank,
    on,
    stretched_size,
)
from mmbatch.pipeline.media.pictures.metadata import Notes
from mmbatch.pipeline.settings import ImageSettings, Limits

# Not every format that Pillow knows: EPS, for one, would run Ghostscript on a cell's bytes.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "TIFF", "HEIF", "BMP", "JPEG2000", "PPM", "ICO")
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)
_pillow_limit_lock = threading.Lock()
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


@dataclass(frozen=True)
class _Stored:
    """One frame of a file as it is stored, and what the file says about it."""

    pixels: Image.Image
    notes: Notes
    deep_layout: str | None  # Pillow's name for 16-bit colour, of which it keeps the high bytes
    content: Content
    frame: int


def decode_image(
    content: Content, settings: ImageSettings, limits: Limits, frame: int = 0
) -> Image.Image:
    too_large = RowError(f"the image has more than limits.pixels ({limits.pixels})")
    with _pixel_limit(limits.pixels):
        try:
            stored = _read(content, frame)
            image, alpha = _in_srgb(stored), _alpha(stored)
        except UnidentifiedImageError:
            raise RowError("the file is not an image in a known format") from None
        except Image.DecompressionBombError:
            raise too_large from None
    if alpha:
        image.putalpha(alpha)
        shown = on(settings.background, image)
        if is_blank(shown):
            shown = on(clearest_background([image], settings.background), image)
        image = shown
    size = stretched_size(image.size, _pixel_shape(stored.notes))
    if size != image.size:
        if size[0] * size[1] > limits.pixels:
            raise too_large
        image = image.resize(size, Image.Resampling.BICUBIC)
    turn = TURNS.get(metadata.orientation_in(stored.notes))
    if turn is not None:
        image = image.transpose(turn)
    image.info = {}  # all of it is applied, and must not be again
    return image


@contextmanager
def _pixel_limit(pixels: int) -> Iterator[None]:
    """Pillow checks every header against a global: it warns there, and refuses at twice that."""
    with _pillow_limit_lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its other warnings are about metadata
        previous = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = (pixels + 1) // 2
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous


def _read(content: Content, frame: int) -> _Stored:
    with open_content(content) as stream:
        head = stream.read(32)
    if head.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return _read_tiff(content, frame)
    notes: Notes = {}
    if head.startswith(metadata.JPEG_START) and not frame:
        content, notes = metadata.split_jpeg(_whole(content))
    elif head.startswith(metadata.PNG_START) and not frame:
        content, notes = metadata.split_png(_whole(content))
    elif head[4:8] == b"ftyp" and (b"avif" in head or b"avis" in head):
        content = metadata.avif_without_exif(_whole(content))
        notes = _avif_notes(content)
    return _load(content, frame, notes)


def _read_tiff(content: Content, frame: int) -> _Stored:
    """Pillow trips over an odd tag in many ways. At best it warns, and drops the tags after it."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            return _load(content, frame, {})
    except (Image.DecompressionBombError, EOFError, MemoryError):
        raise
    except Exception:
        return _load(metadata.tiff_without_notes(_whole(content), frame), 0, {})


def _whole(content: Content) -> bytes:
    return content if isinstance(content, bytes) else content.read_bytes()


@contextmanager
def _opened(content: Content, frame: int) -> Iterator[ImageFile.ImageFile]:
    with open_content(content) as stream, Image.open(stream, formats=FORMATS) as image:
        if frame:
            image.seek(frame)
        yield image


def _load(content: Content, frame: int, notes: Notes) -> _Stored:
    with _opened(content, frame) as image:
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            notes = _tiff_notes(image)
        else:
            notes = {str(key): value for key, value in image.info.items()} | notes
        deep_layout = _deep_layout(image)
        image.load()
        return _Stored(image, notes, deep_layout, content, frame)


def _tiff_notes(image: TiffImagePlugin.TiffImageFile) -> Notes:
    """From the page's own tags: `info` keeps those of other pages. Pillow turns the page itself."""
    tags = image.tag_v2
    aspect = tags.get(TiffImagePlugin.X_RESOLUTION), tags.get(TiffImagePlugin.Y_RESOLUTION)
    if tags.get(metadata.ORIENTATION) in SIDEWAYS:
        aspect = aspect[::-1]
    return {"icc_profile": tags.get(TiffImagePlugin.ICCPROFILE), "aspect": aspect}


def _avif_notes(file: bytes) -> Notes:
    """Pillow leaves out the colour codes and the pixel shape. XMP's orientation doesn't count."""
    notes: Notes = {"xmp": None}
    with suppress(ValueError, RuntimeError, EOFError, OSError, SyntaxError):
        info = pillow_heif.open_heif(io.BytesIO(file)).info
        notes |= {key: info.get(key) for key in ("nclx_profile", "pixel_aspect_ratio")}
    return notes


def _pixel_shape(notes: Notes) -> float:
    """Width over height. `aspect` counts the pixels in one length, across and down."""
    height, width = notes.get("aspect") or (1, 1)
    width, height = notes.get("pixel_aspect_ratio") or (width, height)
    if isinstance(width, Real) and isinstance(height, Real) and float(height):
        return float(width) / float(height)
    return 1.0


def _conversion(stored: _Stored) -> colour.Conversion | None:
    """By the description that viewers put first."""
    notes = stored.notes
    profile = notes.get("icc_profile")
    if "cicp" in notes:
        return colour.coded_conversion(*notes["cicp"])
    if profile and isinstance(profile, bytes):
        return colour.profile_conversion(profile, _colour_model(stored))
    if notes.get("nclx_profile"):
        codes = notes["nclx_profile"]
        return colour.coded_conversion(codes["color_primaries"], codes["transfer_characteristics"])
    if "srgb" not in notes and ("gamma" in notes or "chromaticity" in notes):
        return colour.gamma_conversion(notes.get("gamma"), notes.get("chromaticity"))
    return None


def _colour_model(stored: _Stored) -> str:
    mode = stored.pixels.mode
    if mode == "CMYK":
        return mode
    if Image.getmodebase(mode) == "L" or stored.deep_layout == "LA;16B":
        return "L"
    return "RGB"


def _in_srgb(stored: _Stored) -> Image.Image:
    """Without its alpha."""
    image = stored.pixels
    if image.mode == "LAB":  # needs no profile
        return image.convert("RGB")
    conversion = _conversion(stored)
    if image.mode.startswith("I") or image.mode == "F":
        return _deep_grey_in_srgb(image, conversion)
    if not conversion:
        return image.convert("RGB")
    if image.mode == "CMYK":
        return conversion(image)
    if stored.deep_layout:
        return _between_levels(conversion, image.convert("RGB"), _low_bytes(stored))
    return conversion(image.convert("RGB"))


def _deep_grey_in_srgb(image: Image.Image, conversion: colour.Conversion | None) -> Image.Image:
    """Pillow would clip it to white, so it is scaled from its type's usual range."""
    values = np.nan_to_num(np.asarray(image).astype(np.float32), copy=False, posinf=0, neginf=0)
    brightest = float(values.max())
    if image.mode != "F":
        white = max(65535.0, brightest)
    elif brightest <= 1:
        white = 1.0
    else:
        white = max(255.0, brightest)
    levels = (values * (255 / white)).clip(0, 255)
    if not conversion:
        return Image.fromarray(levels.round().astype(np.uint8)).convert("RGB")
    whole = Image.fromarray(levels.astype(np.uint8))
    fractions = Image.fromarray((levels % 1 * 255).astype(np.uint8))
    return _between_levels(conversion, whole.convert("RGB"), fractions.convert("RGB"))


def _between_levels(
    conversion: colour.Conversion, image: Image.Image, fractions: Image.Image
) -> Image.Image:
    """Conversions take 8 bits, in which linear light has hardly any shadows. So this blends two."""
    lower = conversion(image)
    upper = conversion(image.point(lambda level: min(level + 1, 255)))
    bands = map(Image.composite, upper.split(), lower.split(), fractions.split())
    return Image.merge("RGB", list(bands))


def _deep_layout(image: ImageFile.ImageFile) -> str | None:
    if image.format in ("PNG", "TIFF") and image.tile:
        layout = _layout_of(image.tile[0].args)
        if layout.partition(";16")[0] in ("RGB", "RGBA", "RGBX", "LA") and ";16" in layout:
            return layout
    return None


def _layout_of(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _low_bytes(stored: _Stored) -> Image.Image:
    """Of 16-bit colour, as RGB. Pillow keeps them when it is told the opposite byte order."""
    assert stored.deep_layout
    if stored.deep_layout == "LA;16B":
        swapped = "RGBA"  # grey's low byte comes second
    elif stored.deep_layout.endswith("B"):
        swapped = stored.deep_layout[:-1] + "L"
    else:
        swapped = stored.deep_layout[:-1] + "B"
    with _opened(stored.content, stored.frame) as image:
        for number, tile in enumerate(image.tile):
            others = tile.args[1:] if isinstance(tile.args, tuple) else ()
            image.tile[number] = tile._replace(args=(swapped, *others))
        if swapped == "RGBA":
            return image.getchannel("G").convert("RGB")
        return image.convert("RGB")


def _alpha(stored: _Stored) -> Image.Image | None:
    image = stored.pixels
    if not image.has_transparency_data:
        return None
    clear = image.info.get("transparency")
    if clear is None or not (stored.deep_layout or image.mode.startswith("I")):
        return image.convert("RGBA").getchannel("A")
    # One 16-bit value is transparent, which Pillow would compare with 8 bits.
    values = np.asarray(image)
    if stored.deep_layout:
        values = values.astype(np.uint16) << 8 | np.asarray(_low_bytes(stored))
    return Image.fromarray(np.atleast_3d(values != clear).any(axis=2)).convert("L")
