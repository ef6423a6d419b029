"""Decodes an item of any modality."""

from typing import Any

from PIL import Image

from mmbatch.pipeline.media.audio import decode_audio
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.pictures import frame_lists
from mmbatch.pipeline.media.pictures.display import size_within
from mmbatch.pipeline.media.pictures.image import decode_image
from mmbatch.pipeline.media.pictures.video import decode_video
from mmbatch.pipeline.settings import Decoding


def decode(modality: str, content: Content, decoding: Decoding) -> Any:
    if modality == "video":
        if isinstance(content, bytes) and content.startswith(frame_lists.MARK):
            return frame_lists.decode_frames(content, decoding)
        return decode_video(content, decoding.video, decoding.limits)
    if modality == "image":
        image = decode_image(content, decoding.image, decoding.limits, decoding.frame)
        if decoding.image.max_pixels:
            size = size_within(image.size, decoding.image.max_pixels)
            return image.resize(size, Image.Resampling.BICUBIC)
        return image
    return decode_audio(content, decoding.limits)
