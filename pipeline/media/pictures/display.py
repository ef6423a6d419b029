"""What images and frames share on their way to a screen: pixel shape, and a background."""

import math
from collections.abc import Collection

from PIL import Image, ImageStat

SQUARE_ENOUGH = 1.01  # encoders that round a size leave shapes such as 399:400
MOST_STRETCH = 8  # a shape past this is a writer's mistake
FAINT = 24  # in levels of 255: a picture with no more contrast looks blank


def stretched_size(size: tuple[int, int], pixel_shape: float) -> tuple[int, int]:
    """In square pixels. `pixel_shape` is a pixel's width over its height. No side shrinks."""
    width, height = size
    if SQUARE_ENOUGH < pixel_shape <= MOST_STRETCH:
        return round(width * pixel_shape), height
    if 1 / MOST_STRETCH <= pixel_shape < 1 / SQUARE_ENOUGH:
        return width, round(height / pixel_shape)
    return size


def size_within(size: tuple[int, int], most_pixels: float) -> tuple[int, int]:
    """With the same proportions, unless a side would vanish. Nothing grows."""
    shrink = min(1.0, math.sqrt(most_pixels / (size[0] * size[1])))
    longest = max(1, int(most_pixels))
    width, height = (min(max(1, int(side * shrink)), longest) for side in size)
    return width, height


def on(background: str, picture: Image.Image) -> Image.Image:
    """From RGBA to RGB."""
    behind = Image.new("RGBA", picture.size, background)
    return Image.alpha_composite(behind, picture).convert("RGB")


def is_blank(picture: Image.Image) -> bool:
    return _contrast(picture) <= FAINT


def clearest_background(pictures: Collection[Image.Image], background: str) -> str:
    """For pictures that are blank on `background`: black or white, if either shows more."""
    contrasts = {
        colour: max(_contrast(on(colour, picture)) for picture in pictures)
        for colour in (background, "black", "white")
    }
    clearest = max(contrasts, key=contrasts.__getitem__)
    is_more_than_rounding = contrasts[clearest] > 2 * contrasts[background] + 1
    return clearest if is_more_than_rounding else background


def _contrast(picture: Image.Image) -> int:
    """The widest range of levels in any channel."""
    return max(high - low for low, high in ImageStat.Stat(picture).extrema)
