"""Turns a track's packets into frames, and those into the pictures that a player shows."""

import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import Interpolation
from numpy.typing import NDArray
from PIL import Image

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.pictures import colour
from mmbatch.pipeline.media.pictures.display import (
    clearest_background,
    is_blank,
    on,
    size_within,
    stretched_size,
)
from mmbatch.pipeline.settings import Limits

Pixels = NDArray[np.uint8]  # [height, width, RGB or RGBA]
Size = tuple[int, int]  # width and height

BACKGROUND = "white"
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own skip WebM's alpha
# The colour matrices of H.273 that FFmpeg converts, and stand-ins for two that it doesn't.
MATRICES = {code: code for code in (0, 1, 2, 4, 5, 6, 7, 9)} | {3: 2, 10: 9}
WHITE_FROM_YUV = 255 << 8  # where FFmpeg puts it in 16 bits
SAME_SHAPE = 0.02  # two sizes whose proportions differ by less are one picture, scaled


@dataclass(frozen=True)
class _View:
    """How a frame is shown: cropped, stretched, mirrored left to right, and then turned."""

    margins: tuple[int, ...]  # left, right, top and bottom
    pixel_shape: float
    is_mirrored: bool
    degrees: int  # counterclockwise


@dataclass(frozen=True)
class Frame:
    time: int  # in ticks
    stored: av.VideoFrame
    view: _View


class Track:
    """A video stream's decoder, which follows what the file says about how to show its frames."""

    def __init__(self, container: InputContainer, stream: Any, limits: Limits) -> None:
        self.stream = stream
        self._limits = limits
        self._margins = _cropped_margins(container, stream)
        self._decoder = _decoder_of(stream)
        # The container's shape wins. If it only repeats the codec's, that may change midway.
        self._stream_shape = stream.sample_aspect_ratio or 1
        self._follows_codec = stream.sample_aspect_ratio == stream.codec_context.sample_aspect_ratio
        self._shapes: dict[int, float] = {}  # of the packets in the decoder, by their times
        self._turn = (False, 0)

    def decode(self, packet: Any) -> list[Frame]:
        frames = self._decoder.decode(packet)
        if self._follows_codec and self._decoder.sample_aspect_ratio:
            self._shapes[packet.pts] = float(self._decoder.sample_aspect_ratio)
        return [self._viewed(frame) for frame in frames if frame.pts is not None]

    def reset(self) -> None:
        """Drops the frames that the decoder holds. It can then start at any keyframe."""
        self._decoder.flush_buffers()

    def drain(self) -> list[Frame]:
        """As `reset`, but gives those frames."""
        frames = self._decoder.decode(None)
        self.reset()
        return [self._viewed(frame) for frame in frames if frame.pts is not None]

    def _viewed(self, frame: Any) -> Frame:
        if frame.width * frame.height > self._limits.pixels:
            raise RowError(f"a frame has more than limits.pixels ({self._limits.pixels})")
        matrix = _side_data(frame, "DISPLAYMATRIX")
        if matrix is not None:  # one in the codec's data holds for the frames after it too
            self._turn = _turn_of(matrix)
        shape = self._shapes.pop(frame.pts, float(self._stream_shape))
        return Frame(frame.pts, frame, _View(self._margins, shape, *self._turn))


def _side_data(frame: av.VideoFrame, kind: str) -> bytes | None:
    """Not by `frame.side_data`, a cycle that would keep each frame until garbage is collected."""
    found = SideDataContainer(frame).get(kind)  # type: ignore[call-arg]
    return None if found is None else bytes(found)


def _decoder_of(stream: Any) -> Any:
    own = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" for key in stream.metadata)
    if not has_alpha or own.name not in ALPHA_DECODERS:
        return own
    decoder: Any = av.CodecContext.create(ALPHA_DECODERS[own.name], "r")
    decoder.color_primaries, decoder.color_trc = own.color_primaries, own.color_trc
    return decoder


def _cropped_margins(container: InputContainer, stream: Any) -> tuple[int, ...]:
    """MP4's clean aperture or Matroska's crop. PyAV gives them only in FFmpeg's description."""
    level = av.logging.get_level()
    av.logging.set_level(av.logging.INFO)
    try:
        description = container.dumps_format()  # type: ignore[attr-defined]
    finally:
        av.logging.set_level(level)
    for part in description.split("\n  Stream #0:")[1:]:
        found = re.search(r"(?im)^ +frame cropping: (\d+)/(\d+)/(\d+)/(\d+)$", part)
        if found and re.match(rf"{stream.index}\D", part):
            return tuple(int(margin) for margin in found.groups())
    return (0, 0, 0, 0)


def _turn_of(matrix: bytes) -> tuple[bool, int]:
    """A display matrix's mirror and angle. FFmpeg has put its scale into the pixel shape."""
    a, b, _, c, d = struct.unpack_from("=5i", matrix)
    is_mirrored = a * d < b * c
    if is_mirrored:
        a, b = -a, -b
    return is_mirrored, round(math.degrees(math.atan2(-b, a))) % 360


def stacked(frames: Iterator[Frame], count: int, most_pixels: int) -> Pixels | None:
    """RGB at the first frame's size, or less to fit `most_pixels`. None if frames are missing."""
    stack = None
    vanished = {}  # transparent frames, for as long as all of them are blank
    is_any_visible = False
    for number, frame in enumerate(frames):
        if stack is None:
            size = size_within(_shown_size(frame), most_pixels / count)
            stack = np.empty((count, size[1], size[0], 3), np.uint8)
        pixels = _shown(frame, size)
        if pixels.shape[2] == 4 and pixels[..., 3].min() < 255:
            picture = Image.fromarray(pixels)
            shown = on(BACKGROUND, picture)
            is_any_visible = is_any_visible or not is_blank(shown)
            if not is_any_visible:
                vanished[number] = picture
            pixels = np.asarray(shown)
        stack[number] = pixels[..., :3]
        if number + 1 == count:
            break
    else:
        return None
    if vanished and not is_any_visible:
        background = clearest_background(vanished.values(), BACKGROUND)
        for number, picture in vanished.items():
            stack[number] = np.asarray(on(background, picture))
    return stack


def glimpse(frame: Frame, size: Size) -> Pixels:
    """RGB, squeezed into `size`, and neither cropped nor turned."""
    return _in_srgb(frame.stored, size)[..., :3]


def _crop_box(frame: Frame) -> tuple[int, int, int, int]:
    left, right, top, bottom = frame.view.margins
    width, height = frame.stored.width, frame.stored.height
    if left + right >= width or top + bottom >= height:
        return 0, 0, width, height
    return left, top, width - right, height - bottom


def _unturned_size(frame: Frame) -> Size:
    left, top, right, bottom = _crop_box(frame)
    return stretched_size((right - left, bottom - top), frame.view.pixel_shape)


def _shown_size(frame: Frame) -> Size:
    width, height = _unturned_size(frame)
    angle = math.radians(frame.view.degrees)
    cosine, sine = abs(math.cos(angle)), abs(math.sin(angle))
    return round(width * cosine + height * sine), round(width * sine + height * cosine)


def _shown(frame: Frame, size: Size) -> Pixels:
    """At `size`, between black bars if the frame has other proportions."""
    view = frame.view
    width, height = _shown_size(frame)
    turns, odd_angle = divmod(view.degrees, 90)
    is_same_shape = math.isclose(width * size[1], height * size[0], rel_tol=SAME_SHAPE)
    if is_same_shape and not odd_angle:
        pixels = _cropped(frame, size[::-1] if turns % 2 else size)
        return np.rot90(pixels[:, ::-1] if view.is_mirrored else pixels, turns)
    scale = min(size[0] / width, size[1] / height)
    width, height = _unturned_size(frame)
    pixels = _cropped(frame, (max(1, round(width * scale)), max(1, round(height * scale))))
    picture = Image.fromarray(pixels[:, ::-1] if view.is_mirrored else pixels)
    picture = picture.rotate(view.degrees, Image.Resampling.BICUBIC, expand=True)
    canvas = Image.new(picture.mode, size)
    canvas.paste(picture, ((size[0] - picture.width) // 2, (size[1] - picture.height) // 2))
    return np.asarray(canvas)


def _cropped(frame: Frame, size: Size) -> Pixels:
    stored = frame.stored
    if not any(frame.view.margins):
        return _in_srgb(stored, size)
    whole = Image.fromarray(_in_srgb(stored, (stored.width, stored.height)))
    return np.asarray(whole.crop(_crop_box(frame)).resize(size, Image.Resampling.BILINEAR))


def _in_srgb(frame: Any, size: Size) -> Pixels:
    """With alpha, if the frame has it. FFmpeg applies the stated range and colour matrix."""
    if frame.colorspace not in MATRICES:
        raise RowError(f"the clip's colour matrix ({frame.colorspace} in H.273) can't be read")
    frame.colorspace = MATRICES[frame.colorspace]

    def converted(layout: str) -> Any:
        return frame.to_ndarray(format=layout, width=size[0], height=size[1])

    profile = _side_data(frame, "ICC_PROFILE")
    if profile is None:
        conversion = colour.coded_conversion(frame.color_primaries, frame.color_trc)
    else:
        conversion = colour.profile_conversion(profile, "RGB")
    pixels: Pixels
    if frame.color_trc in colour.HDR:
        deep = _sixteen_bits(frame, size)
        pixels = np.asarray(colour.hdr_to_srgb(deep, frame.color_primaries, frame.color_trc))
    elif conversion:
        pixels = np.asarray(conversion(Image.fromarray(converted("rgb24"))))
    else:
        pixels = converted("rgb24")
    if frame.format.has_palette or any(one.is_alpha for one in frame.format.components):
        return np.dstack([pixels, converted("rgba")[..., 3]])
    return pixels


def _sixteen_bits(frame: Any, size: Size) -> NDArray[np.uint16]:
    """FFmpeg's quick way is off by two levels of 255, of which HDR's curves would make twenty."""
    exact = Interpolation.BILINEAR | Interpolation.ACCURATE_RND
    deep: NDArray[np.uint16] = frame.to_ndarray(
        format="rgb48le", width=size[0], height=size[1], interpolation=exact
    )
    if not frame.format.is_rgb:
        deep = np.minimum(deep, WHITE_FROM_YUV)
        deep += deep >> 8
    return deep
