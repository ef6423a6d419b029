"""A small picture of an item: a photo, a few frames of a clip, or a recording's waveform."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

from mmbatch.models.inputs.processed import Samples
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.isolated import DECODER
from mmbatch.pipeline.settings import Limits, VideoSettings

SIDE = 200


def thumbnail(modality: str, content: Content, limits: Limits) -> str:
    """As a data: URL."""
    media = DECODER.decode(modality, content, VideoSettings(frames=4), limits)
    if modality == "video":
        media = _contact_sheet([Image.fromarray(frame) for frame in media.frames])
    elif modality == "audio":
        media = _waveform(media)
    media.thumbnail((SIDE, SIDE))
    media.info.clear()  # a file's comments are not for the page
    media.save(buffer := io.BytesIO(), "JPEG", quality=75)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _contact_sheet(frames: list[Image.Image]) -> Image.Image:
    for frame in frames:
        frame.thumbnail((SIDE, SIDE))
    (width, height), count = frames[0].size, len(frames)
    sheet = Image.new("RGB", (width * min(count, 2), height * ((count + 1) // 2)), "white")
    for number, frame in enumerate(frames):
        sheet.paste(frame, (number % 2 * width, number // 2 * height))
    return sheet


def _waveform(samples: Samples) -> Image.Image:
    peaks = np.array([np.abs(piece).max(initial=0) for piece in np.array_split(samples, SIDE)])
    image, middle = Image.new("RGB", (SIDE, SIDE // 2), "white"), SIDE // 4
    pen = ImageDraw.Draw(image)
    for x, height in enumerate(peaks / max(peaks.max(), 1e-4) * (middle - 2)):
        pen.line([(x, middle - height), (x, middle + height)], "#2563eb")
    return image
