"""Small media files, made from a seed."""

import io

import numpy as np
from PIL import Image


def picture(seed, size=(64, 48)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def photo(seed, size=(64, 48)):
    return saved(picture(seed, size))
