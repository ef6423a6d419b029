"""A small picture of an item: a photo, a few frames of a clip, or a recording's waveform."""

import base64
import io
from dataclasses import replace
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw

from mmbatch.jobs.spec.job import Job
from mmbatch.models.inputs.processed import Recording
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.isolated import DECODER
from mmbatch.pipeline.request import Item
from mmbatch.pipeline.settings import Decoding, VideoSettings

SIDE = 200


def thumbnail(item: Item, content: Content, job: Job) -> str:
    """As a data: URL."""
    decoding = Decoding(job.image, job.video, job.limits, audio=job.audio)
    if item.view:
        decoding = item.view.applied_to(decoding)
    decoding = replace(decoding, video=VideoSettings(frames=4))
    media = DECODER.decode(item.modality, content, decoding)
    if item.modality == "video":
        image = _contact_sheet([Image.fromarray(frame) for frame in media.frames])
    elif item.modality == "audio":
        image = _waveform(media)
    else:
        image = media
    image.thumbnail((SIDE, SIDE))
    image.info.clear()  # a file's comments are not for the page
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=75)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def _contact_sheet(frames: list[Image.Image]) -> Image.Image:
    for frame in frames:
        frame.thumbnail((SIDE, SIDE))
    width, height = frames[0].size
    columns = min(len(frames), 2)
    rows = (len(frames) + 1) // 2
    sheet = Image.new("RGB", (width * columns, height * rows), "white")
    for number, frame in enumerate(frames):
        row, column = divmod(number, columns)
        sheet.paste(frame, (column * width, row * height))
    return sheet


def _waveform(recording: Recording) -> Image.Image:
    edges = [len(recording) * x // SIDE for x in range(SIDE + 1)]
    pieces = (recording[start:stop] for start, stop in pairwise(edges))
    peaks = np.array([np.abs(piece).max(initial=0) for piece in pieces])
    image = Image.new("RGB", (SIDE, SIDE // 2), "white")
    middle = SIDE // 4
    pen = ImageDraw.Draw(image)
    for x, height in enumerate(peaks / max(peaks.max(), 1e-4) * (middle - 2)):
        pen.line([(x, middle - height), (x, middle + height)], "#2563eb")
    return image
