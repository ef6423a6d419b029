"""Decodes an item of any modality."""

from typing import Any

from mmbatch.pipeline.media.audio import decode_audio
from mmbatch.pipeline.media.content import Source
from mmbatch.pipeline.media.image import decode_image
from mmbatch.pipeline.media.video import decode_video
from mmbatch.pipeline.settings import Limits, VideoSettings


def decode(modality: str, source: Source, video: VideoSettings, limits: Limits) -> Any:
    if modality == "video":
        return decode_video(source, video, limits)
    return (decode_image if modality == "image" else decode_audio)(source, limits)
