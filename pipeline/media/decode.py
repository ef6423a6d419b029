"""Decodes an item of any modality."""

from typing import Any

from mmbatch.pipeline.media.audio import decode_audio
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.image import decode_image
from mmbatch.pipeline.media.video import decode_video
from mmbatch.pipeline.settings import Limits, VideoSettings


def decode(modality: str, content: Content, video: VideoSettings, limits: Limits) -> Any:
    if modality == "video":
        return decode_video(content, video, limits)
    if modality == "image":
        return decode_image(content, limits)
    return decode_audio(content, limits)
