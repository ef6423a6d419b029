import av
import numpy as np
import pytest
from PIL import Image

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media import video
from mmbatch.pipeline.settings import Limits, VideoSettings
from tests.support.media import clip, melody, movie, picture

CODECS = [
    ("mp4", "libx264"),
    ("webm", "libvpx"),
    ("matroska", "ffv1"),
    ("avi", "mpeg4"),
    ("mpegts", "libx264"),
]


def decode(content, limits=None, **settings):
    return video.decode_video(content, VideoSettings(**settings), limits or Limits())


def counter(count, container, codec, **options):
    """Ten frames a second. Frame n shows n in binary, as black and white bars."""
    bits = (np.arange(count)[:, None] >> np.arange(10) & 1).astype(np.uint8) * 255
    frames = [Image.fromarray(row[None].repeat(16, 0).repeat(16, 1)).convert("RGB") for row in bits]
    return clip(frames, [n / 10 for n in range(count)], container, codec, **options)


def numbers(decoded):
    return ((decoded.frames[:, 8, 8::16, 0] > 128) @ (1 << np.arange(10))).tolist()


@pytest.mark.parametrize(("container", "codec"), CODECS)
def test_frames_are_spread_evenly_in_time(container, codec):
    decoded = decode(counter(100, container, codec), frames=4)
    assert numbers(decoded) == [12, 37, 62, 87]
    assert decoded.timestamps == pytest.approx([1.2, 3.7, 6.2, 8.7])
    assert decoded.duration == pytest.approx(10)


def test_fps_and_max_frames():
    content = counter(50, "mp4", "libx264")
    assert numbers(decode(content, fps=0.5)) == [0, 20, 40]
    assert numbers(decode(content, fps=5, max_frames=2)) == [12, 37]
    assert (
        numbers(decode(content, fps=100)) == numbers(decode(content, frames=99)) == list(range(50))
    )


def test_a_variable_rate_is_sampled_by_timestamp():
    seconds = [n / 10 for n in range(10)] + [3, 5, 7, 9]
    decoded = decode(clip([picture(n) for n in range(14)], seconds), fps=0.25)
    assert decoded.timestamps == [0, 3, 7]
    assert np.array_equal(decoded.frames[2], picture(12))


def test_a_long_clip_is_not_decoded_whole(monkeypatch):
    decoded, open_file = [], av.open

    class Counting:
        def __init__(self, container):
            self.container = container

        def __getattr__(self, name):
            return getattr(self.container, name)

        def __enter__(self):
            return self

        def __exit__(self, *error):
            self.container.close()

        def decode(self, stream):
            return (decoded.append(1) or frame for frame in self.container.decode(stream))

    content = counter(1000, "mp4", "libx264")
    monkeypatch.setattr(av, "open", lambda *args, **options: Counting(open_file(*args, **options)))
    assert numbers(decode(content, frames=4)) == [125, 375, 625, 875]
    assert 4 <= len(decoded) <= 40


def test_rotation_is_applied():
    sideways = clip([picture(0).rotate(-90, expand=True)], [0], rotation=90)
    assert np.array_equal(decode(sideways, frames=1).frames[0], picture(0))


def test_a_longer_sound_track_is_no_truncation():
    assert (
        decode(
            clip([picture(0)] * 2, [0, 0.5], "matroska", "ffv1", audio=melody(0, 5)), frames=8
        ).duration
        == 1
    )


def test_kept_frames_are_bounded(monkeypatch):
    monkeypatch.setattr(video, "KEPT_PIXELS", 64 * 48)
    assert decode(movie(0), frames=4).frames.shape == (4, 24, 32, 3)


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp4", "libx264", {}),
        ("webm", "libvpx", {}),
        ("matroska", "ffv1", {}),
        ("mp4", "mpeg4", {"movflags": "frag_keyframe+empty_moov"}),
    ],
)
def test_a_truncated_clip_is_an_error(container, codec, options):
    content = counter(100, container, codec, **options)
    assert len(decode(content, frames=2).frames) == 2
    with pytest.raises(RowError, match="cut short"):
        decode(content[: len(content) * 2 // 3], frames=2)


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real.mov").write_bytes(movie(0))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mov\n")
    with pytest.raises(RowError, match="known format"):
        decode(tmp_path / "list.mp4", frames=2)


@pytest.mark.parametrize("limit", ["seconds", "pixels"])
def test_limits(limit):
    with pytest.raises(RowError, match=f"limits.{limit}"):
        decode(movie(0), Limits(**{limit: 2}), frames=2)
