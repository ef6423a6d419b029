"""Decodes an item of any modality."""

from typing import Any

import numpy as np
from PIL import Image

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.pictures import frame_lists
from mmbatch.pipeline.media.pictures.display import size_within
from mmbatch.pipeline.media.pictures.image import decode_image
from mmbatch.pipeline.media.pictures.video import decode_video
from mmbatch.pipeline.media.sound.stretches import stream_wanted
from mmbatch.pipeline.settings import Decoding


def decode(modality: str, content: Content, decoding: Decoding) -> Any:
    if modality == "video":
        if isinstance(content, bytes) and content.startswith(frame_lists.MARK):
            if decoding.stretch:
                raise RowError("a list of frames has no stretches; list only those that are wanted")
            return frame_lists.decode_frames(content, decoding)
        return decode_video(content, decoding.video, decoding.limits, decoding.stretch)
    if modality == "image":
        image = _image(content, decoding)
        if decoding.image.max_pixels:
            size = size_within(image.size, decoding.image.max_pixels)
            return image.resize(size, Image.Resampling.BICUBIC)
        return image
    return np.concatenate(list(stream_wanted(content, decoding)))


def _image(content: Content, decoding: Decoding) -> Image.Image:
    if not decoding.dpi:
        return decode_image(content, decoding.image, decoding.limits, decoding.frame)
    from mmbatch.pipeline.media.pictures.pdf import render_page

    return render_page(content, decoding)
