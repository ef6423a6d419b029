"""A clip's frames are as a player shows them."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from av.stream import Disposition
from PIL import Image

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.pictures.colour import hdr_to_srgb
from mmbatch.pipeline.settings import Limits
from tests.pipeline.media.test_video import decode
from tests.support import colours
from tests.support.colours import PHOTO, REC_2020, distance, levels, light
from tests.support.media import picture, saved

ONE = 1 << 16  # in a display matrix


def film(
    pixels,
    container="mp4",
    codec="libx264",
    layout="yuv444p",
    matrix=None,
    clock=0,
    rate=10,
    **notes,
):
    """Four equal frames. `notes` are attributes of the encoder."""
    buffer, pixels = io.BytesIO(), np.ascontiguousarray(pixels)
    with av.open(buffer, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, options={"crf": "4"})
        stream.height, stream.width = pixels.shape[:2]
        stream.pix_fmt = layout
        for name, value in notes.items():
            setattr(stream.codec_context, name, value)
        if matrix:
            a, b, c, d = (round(one * ONE) for one in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        source = {3: "rgb24", 4: "rgba", 6: "rgb48le"}[pixels.shape[2] * pixels.itemsize]
        frame = av.VideoFrame.from_ndarray(pixels, source).reformat(
            format=layout,
            dst_colorspace={1: "ITU709", 9: "BT2020"}.get(notes.get("colorspace")),
            dst_color_range=notes.get("color_range", 1),
        )
        for number in range(4):
            frame.pts, frame.time_base = clock * rate + number, Fraction(1, rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return buffer.getvalue()


def shown(content):
    return decode(content, frames=1).frames[0]


def resized(pixels, size):
    return np.asarray(Image.fromarray(pixels).resize(size))


def with_box(content, box):
    """An MP4 with this box added to its video track's description."""
    start = content.rindex(b"avcC") - 4
    length = int.from_bytes(content[start : start + 4])
    content = bytearray(content[: start + length] + box + content[start + length :])
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = content.rindex(kind) - 4
        content[at : at + 4] = (int.from_bytes(content[at : at + 4]) + len(box)).to_bytes(4)
    return bytes(content)


@pytest.mark.parametrize("container", ["mp4", "matroska", "mpegts"])
@pytest.mark.parametrize(("shape", "size"), [(2, (32, 48)), (Fraction(2, 3), (64, 32))])
def test_pixel_shape(container, shape, size):
    content = film(resized(PHOTO, size), container, sample_aspect_ratio=Fraction(shape))
    assert distance(shown(content), PHOTO) < 3


def test_the_containers_pixel_shape_wins_and_comes_before_the_turn():
    stored = resized(np.rot90(PHOTO), (24, 64))
    content = film(stored, matrix=(0, 1, -1, 0), sample_aspect_ratio=Fraction(1))
    content = content.replace(b"pasp\0\0\0\1", b"pasp\0\0\0\2")
    assert distance(shown(content), PHOTO) < 3


def test_a_nearly_square_pixel_is_square():
    content = film(picture(0, (400, 400)), sample_aspect_ratio=Fraction(399, 400))
    assert shown(content).shape == (400, 400, 3)


@pytest.mark.parametrize("across", [1, -1])
@pytest.mark.parametrize("down", [1, -1])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_all_eight_display_matrices(across, down, is_transposed):
    matrix = (0, down, across, 0) if is_transposed else (across, 0, 0, down)
    expected = (PHOTO.swapaxes(0, 1) if is_transposed else PHOTO)[::down, ::across]
    assert distance(shown(film(PHOTO, matrix=matrix)), expected) < 2


def test_a_matrix_that_scales():
    assert distance(shown(film(resized(PHOTO, (32, 48)), matrix=(2, 0, 0, 1))), PHOTO) < 3


def test_an_odd_angle():
    cosine, sine = 3**0.5 / 2, 0.5
    frame = shown(film(PHOTO, matrix=(cosine, -sine, sine, cosine)))
    assert frame.shape == (74, 79, 3)
    expected = np.asarray(Image.fromarray(PHOTO).rotate(30, Image.Resampling.BICUBIC, expand=True))
    assert distance(frame, expected[:74, 1:]) < 3


def test_the_clean_aperture_is_cut_out_before_the_turn():
    clap = struct.pack(">I4s8i", 40, b"clap", 40, 1, 32, 1, -4, 1, 2, 1)
    content = with_box(film(PHOTO, matrix=(0, -1, 1, 0)), clap)
    assert distance(shown(content), np.rot90(PHOTO[10:42, 8:48])) < 2


@pytest.mark.parametrize("clock", [0, 1])
def test_size_format_and_shape_may_change_midway(clock):
    parts = [
        film(PHOTO, "mpegts", sample_aspect_ratio=Fraction(1)),
        film(resized(PHOTO, (128, 96)), "mpegts", layout="yuv420p", clock=clock),
        film(resized(PHOTO, (32, 48)), "mpegts", clock=2 * clock, sample_aspect_ratio=Fraction(2)),
        film(PHOTO[:, :32], "mpegts", clock=3 * clock, sample_aspect_ratio=Fraction(1)),
    ]
    between_bars = np.pad(PHOTO[:, :32], [(0, 0), (16, 16), (0, 0)])
    frames = decode(b"".join(parts), frames=16).frames
    for frame, expected in zip(frames, [PHOTO] * 12 + [between_bars] * 4, strict=True):
        assert distance(frame, expected) < 4
    with pytest.raises(RowError, match=r"limits\.pixels"):
        decode(b"".join(parts), Limits(pixels=64 * 48), frames=16)


@pytest.mark.parametrize("container", ["vob", "mpegts"])
def test_joined_mpeg_2(container):
    parts = [film(picture(n), container, "mpeg2video", "yuv420p", rate=25) for n in range(3)]
    decoded = decode(b"".join(parts), frames=3)
    assert decoded.duration == pytest.approx(12 / 25)
    assert max(distance(decoded.frames[n], picture(n)) for n in range(3)) < 6


@pytest.mark.parametrize("colorspace", [1, 6, 9])
@pytest.mark.parametrize("color_range", [1, 2])
@pytest.mark.parametrize("layout", ["yuv444p", "yuv444p10le"])
def test_range_and_colour_matrix(colorspace, color_range, layout):
    content = film(PHOTO, layout=layout, colorspace=colorspace, color_range=color_range)
    assert distance(shown(content), PHOTO) < 1.5


def test_an_unreadable_colour_matrix_is_named():
    with pytest.raises(RowError, match="colour matrix"):
        shown(film(PHOTO, colorspace=14))


@pytest.mark.parametrize(
    ("transfer", "curve"),
    [(16, colours.pq), (18, colours.hlg), (8, np.asarray), (14, lambda one: one ** (1 / 2.2))],
)
def test_hdr_and_wide_gamut(transfer, curve):
    signal = levels(curve(light(PHOTO, REC_2020)), np.uint16)
    notes = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    assert distance(shown(film(signal, layout="yuv444p10le", **notes)), PHOTO) < 3


@pytest.mark.parametrize(("counts", "default", "chosen"), [((3, 3), 1, 1), ((1, 3), 0, 1)])
def test_the_default_track_is_shown_unless_it_is_a_still(counts, default, chosen):
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="mov") as output:
        streams = [output.add_stream("png", 10, width=64, height=48) for _ in counts]
        for number, stream in enumerate(streams):
            stream.pix_fmt = "rgb24"
            stream.disposition = Disposition.default if number == default else Disposition(0)
        for number, stream in enumerate(streams):
            for _ in range(counts[number]):
                output.mux(stream.encode(av.VideoFrame.from_image(picture(number))))
            output.mux(stream.encode())
    assert np.array_equal(shown(buffer.getvalue()), picture(chosen))


@pytest.mark.parametrize(("level", "behind"), [(0, 255), (255, 0)])
def test_transparent_frames_are_on_white_unless_they_would_vanish(level, behind):
    sign = np.zeros((16, 32, 4), np.uint8)
    sign[:, 16:] = level, level, level, 255
    frames = [Image.fromarray(sign), Image.fromarray(sign[:, ::-1])]
    options = {"save_all": True, "append_images": frames[1:], "duration": 100}
    for content in (
        saved(frames[0], "GIF", disposal=2, **options),
        saved(frames[0], "PNG", **options),
        film(sign, "mov", "qtrle", "argb"),
        film(sign, "webm", "libvpx-vp9", "yuva420p"),
    ):
        frame = decode(content, frames=4).frames[0]
        assert frame[8, [4, 28], 0].tolist() == pytest.approx([behind, level], abs=3)


def test_hdr_in_eight_bits_loses_no_more_than_its_rounding():
    blue = np.full((16, 16, 3), (107, 120, 139), np.uint8)
    content = film(blue, layout="yuv420p", colorspace=9, color_primaries=9, color_trc=16)
    planes = next(av.open(io.BytesIO(content)).decode(video=0)).planes
    y, u, v = (np.array([bytes(plane)[0] for plane in planes]) - [16, 128, 128]) / [219, 224, 224]
    signal = np.array([[[y + 1.4746 * v, y - 0.1646 * u - 0.5714 * v, y + 1.8814 * u]]])
    exact = hdr_to_srgb(levels(signal, np.uint16), primaries=9, transfer=16).getpixel((0, 0))
    assert shown(content)[0, 0].tolist() == pytest.approx(exact, abs=1)


def test_a_joined_broadcast_may_change_its_codec():
    second = film(picture(1), "mpegts", "mpeg2video", "yuv420p", rate=25)
    frames = decode(film(picture(0), "mpegts") + second, frames=8).frames
    assert max(distance(frame, picture(n // 4)) for n, frame in enumerate(frames)) < 6
