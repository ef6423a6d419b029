"""What images and frames share on their way to a screen: pixel shape, and a background."""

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


def flattened(pictures: list[Image.Image], background: str) -> list[Image.Image]:
    """From RGBA to RGB, all on one colour: on black or white if they would vanish on this one."""
    shown = [_on(background, picture) for picture in pictures]
    contrast = _contrast(shown)
    if contrast > FAINT:
        return shown
    for colour in ("black", "white"):
        other = [_on(colour, picture) for picture in pictures]
        other_contrast = _contrast(other)
        if other_contrast > 2 * contrast + 1:  # more than rounding could give
            shown, contrast = other, other_contrast
    return shown


def _on(colour: str, picture: Image.Image) -> Image.Image:
    behind = Image.new("RGBA", picture.size, colour)
    return Image.alpha_composite(behind, picture).convert("RGB")


def _contrast(pictures: list[Image.Image]) -> int:
    """The widest range of levels in any channel of any one picture."""
    return max(high - low for one in pictures for low, high in ImageStat.Stat(one).extrema)
