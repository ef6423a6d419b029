"""Turns an item into the files that a server gets: its own bytes, or the media as read here."""

import io
import warnings
import wave
from dataclasses import replace
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from mmbatch.models.errors import RowError
from mmbatch.models.families.whisper.windows import stream_speech_windows
from mmbatch.models.inputs.processed import AUDIO_RATE, Recording, Samples, Video
from mmbatch.pipeline.media.container import open_container
from mmbatch.pipeline.media.content import Content, as_bytes, open_content
from mmbatch.pipeline.media.isolated import DECODER
from mmbatch.pipeline.media.joins import segments_of
from mmbatch.pipeline.media.pictures.metadata import JPEG_START, ORIENTATION
from mmbatch.pipeline.settings import Decoding

IMAGE_TYPES = {"JPEG": "image/jpeg", "MPO": "image/jpeg", "PNG": "image/png"}  # all servers read
VIDEO_FPS = 2.0
VIDEO_MAX_FRAMES = 32
LARGEST_ORIGINAL = 64 << 20
LONGEST_RECORDING = 4 * 3600  # in seconds; it is held in memory while it is sent
WINDOW_SECONDS = 30
SAME_FRAME = 4.0  # the mean difference in levels that two converters from YUV may have


class Upload(NamedTuple):
    mime_type: str
    data: bytes
    seconds: float | None = None  # where a frame or a window lies in its file


def image_upload(content: Content, decoding: Decoding) -> Upload:
    image: Image.Image = DECODER.decode("image", content, decoding)
    if not decoding.frame and _size_of(content) <= LARGEST_ORIGINAL:
        mime_type = _type_if_read_alike(content, image)
        if mime_type:
            return Upload(mime_type, as_bytes(content))
    head = _head_of(content)
    is_photo = head.startswith(JPEG_START) or head[4:8] == b"ftyp"  # as PNG, ten times as large
    if is_photo:
        return Upload("image/jpeg", _jpeg(image))
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return Upload("image/png", file.getvalue())


def video_upload(content: Content, decoding: Decoding) -> Upload:
    """The server chooses the frames of a plain MP4, unless the job or the row does."""
    video = decoding.video
    chooses_frames = video.frames or video.fps or video.max_frames or decoding.stretch
    if not chooses_frames and _is_plain_mp4(content, decoding):
        return Upload("video/mp4", as_bytes(content))
    return Upload("video/mp4", _mp4(_kept_frames(content, decoding)))


def frame_uploads(content: Content, decoding: Decoding) -> list[Upload]:
    video = _kept_frames(content, decoding)
    uploads = []
    for frame, seconds in zip(video.frames, video.timestamps, strict=True):
        uploads.append(Upload("image/jpeg", _jpeg(Image.fromarray(frame)), seconds))
    return uploads


def audio_uploads(content: Content, decoding: Decoding, *, in_windows: bool) -> list[Upload]:
    """Some servers hear only the first window of a longer recording, and don't say so."""
    recording: Recording = DECODER.decode("audio", content, decoding)
    if len(recording) > LONGEST_RECORDING * AUDIO_RATE:
        raise RowError(f"it lasts over {LONGEST_RECORDING // 3600} hours, the most for a server")
    if not in_windows:
        return [wav_upload(recording[:])]
    windows = stream_speech_windows(
        recording, WINDOW_SECONDS * AUDIO_RATE, for_timestamps=decoding.audio.timestamps
    )
    start = decoding.stretch.start if decoding.stretch else 0.0
    return [wav_upload(one.samples)._replace(seconds=start + one.times[0]) for one in windows]


def wav_upload(samples: Samples) -> Upload:
    file = io.BytesIO()
    with wave.open(file, "wb") as output:
        output.setparams((1, 2, AUDIO_RATE, 0, "NONE", ""))
        output.writeframes((samples * 32768).round().clip(-32768, 32767).astype("<i2").tobytes())
    return Upload("audio/wav", file.getvalue())


def _size_of(content: Content) -> int:
    return len(content) if isinstance(content, bytes) else content.stat().st_size


def _head_of(content: Content) -> bytes:
    with open_content(content) as stream:
        return stream.read(12)


def _type_if_read_alike(content: Content, shown: Image.Image) -> str | None:
    """The file's type, if a reader gets the same pixels whether or not it heeds the metadata."""
    try:
        with open_content(content) as stream, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            plain = Image.open(stream, formats=["JPEG", "PNG"])
            if plain.size != shown.size or plain.mode == "CMYK":
                return None
            if plain.getexif().get(ORIENTATION, 1) != 1:
                return None
            if plain.convert("RGB").tobytes() != shown.tobytes():
                return None
            return IMAGE_TYPES[str(plain.format)]
    except Exception:  # another format, or damaged metadata, which the server would trip over too
        return None


def _jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()


def _kept_frames(content: Content, decoding: Decoding) -> Video:
    settings = decoding.video.with_defaults(VIDEO_FPS, VIDEO_MAX_FRAMES)
    video: Video = DECODER.decode("video", content, replace(decoding, video=settings))
    return video


def _is_plain_mp4(content: Content, decoding: Decoding) -> bool:
    """One H.264 track, whose first frame is stored as it is shown."""
    if _head_of(content)[4:8] != b"ftyp" or _size_of(content) > LARGEST_ORIGINAL:
        return False
    # This comes first, so that a damaged file fails in the decoder's process.
    from_start = decoding.video.model_copy(update={"fps": 1e-6})
    shown = DECODER.decode("video", content, replace(decoding, video=from_start)).frames[0]
    if len(list(islice(segments_of(content), 2))) > 1:
        return False
    with open_container(content, decoding.limits) as container:
        tracks = container.streams.video
        if len(tracks) != 1 or tracks[0].codec_context.name != "h264":
            return False
        frame = next(container.decode(tracks[0]))
        stored = frame.to_ndarray(format="rgb24")
        is_hdr = tracks[0].codec_context.color_trc in (16, 18)  # PQ and HLG
        if frame.rotation or is_hdr or stored.shape != shown.shape:
            return False
    return bool(np.abs(stored.astype(np.int16) - shown).mean() <= SAME_FRAME)


def _mp4(video: Video) -> bytes:
    """A clip of the kept frames alone, which lasts as long as the whole one."""
    count, height, width, _ = video.frames.shape
    rate = Fraction(count / video.duration).limit_denominator(10_000) or Fraction(1, 10_000)
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("libx264", rate, {"crf": "14", "preset": "veryfast", "bf": "0"})
        stream.width = max(2, width // 2 * 2)  # the codec takes even sizes only
        stream.height = max(2, height // 2 * 2)
        stream.pix_fmt = "yuv420p"
        for pixels in video.frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        output.mux(stream.encode())
    return file.getvalue()
