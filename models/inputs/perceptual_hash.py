"""64 bits that stay about the same when a picture is resized or compressed again."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 32
KEPT = 8  # of the lowest frequencies, each way
_COSINES = np.cos(np.pi * np.outer(np.arange(KEPT), np.arange(SIDE) + 0.5) / SIDE)


def perceptual_hash(image: Image.Image) -> NDArray[np.uint8]:
    """pHash: whether each frequency is above their median. Outputs hold it, so it can't change."""
    grey = image.convert("L").resize((SIDE, SIDE), Image.Resampling.LANCZOS, reducing_gap=3)
    # Rounded, since a flat picture's frequencies would otherwise be noise.
    frequencies = (_COSINES @ np.asarray(grey, np.float64) @ _COSINES.T).round(3)
    return np.packbits(frequencies > np.median(frequencies))
