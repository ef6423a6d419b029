"""A clip that is given as a list of images. They travel together, as one content."""

from collections.abc import Iterable

import msgpack
import numpy as np

from mmbatch.models.errors import RowError, cause_of
from mmbatch.models.inputs.processed import Video
from mmbatch.pipeline.settings import Decoding

MARK = b"mmbatch frames 1\n"  # it is part of request hashes
DEFAULT_FPS = 2.0  # as Qwen's tools take a list of frames


def pack_frames(frames: Iterable[bytes]) -> bytes:
    return MARK + bytes(msgpack.packb(list(frames)))


def decode_frames(content: bytes, decoding: Decoding) -> Video:
    """The user has chosen the frames, so all are kept, up to `frames` or `max_frames`."""
    # The driver packs frames, and should not pay for these imports.
    from mmbatch.pipeline.media.pictures.display import size_within
    from mmbatch.pipeline.media.pictures.image import decode_image
    from mmbatch.pipeline.media.pictures.video import most_pixels

    frames = msgpack.unpackb(content.removeprefix(MARK))
    settings = decoding.video
    count = min(len(frames), settings.frames or len(frames), settings.max_frames or len(frames))
    kept = [len(frames) * (2 * number + 1) // (2 * count) for number in range(count)]
    stacked = None
    for place, number in enumerate(kept):
        try:
            image = decode_image(frames[number], decoding.image, decoding.limits)
        except (RowError, OSError) as error:
            raise RowError(f"frame {number + 1}: {cause_of(error)}") from None
        if stacked is None:
            size = size_within(image.size, most_pixels(count, settings) / count)
            stacked = np.empty((count, size[1], size[0], 3), np.uint8)
        stacked[place] = np.asarray(image.resize(size))
    assert stacked is not None
    fps = settings.fps or DEFAULT_FPS
    return Video(stacked, [number / fps for number in kept], len(frames) / fps)
