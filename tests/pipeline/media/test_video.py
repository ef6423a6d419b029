import numpy as np
import pytest
from PIL import Image

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.container import open_container, packets_of
from mmbatch.pipeline.media.pictures import video
from mmbatch.pipeline.media.pictures.frames import Track
from mmbatch.pipeline.settings import Limits, VideoSettings
from tests.support.media import clip, compressed, melody, movie, picture

CODECS = [
    ("mp4", "libx264"),
    ("webm", "libvpx"),
    ("matroska", "ffv1"),
    ("avi", "mpeg4"),
    ("mpegts", "libx264"),
]
WRAP = 2**33 / 90_000  # seconds after which a broadcast's clock starts again


def decode(content, limits=None, **settings):
    return video.decode_video(content, VideoSettings(**settings), limits or Limits())


def counter(count, container, codec, first=0, clock=0, **options):
    """Ten frames a second. Frame n shows first + n in binary, as black and white bars."""
    bits = (np.arange(first, first + count)[:, None] >> np.arange(10) & 1).astype(np.uint8) * 255
    frames = [Image.fromarray(row[None].repeat(16, 0).repeat(16, 1)).convert("RGB") for row in bits]
    return clip(frames, [clock + n / 10 for n in range(count)], container, codec, **options)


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


@pytest.mark.parametrize(("container", "copies"), [("mp4", 1), ("mpegts", 2)])
def test_a_long_clip_is_not_decoded_whole(monkeypatch, container, copies):
    decoded, decode_packet = [], Track.decode
    content = counter(1000, container, "libx264") * copies
    monkeypatch.setattr(Track, "decode", lambda *args: decoded.append(1) or decode_packet(*args))
    assert numbers(decode(content, frames=4 * copies)) == [125, 375, 625, 875] * copies
    assert 4 <= len(decoded) <= 50 * copies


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


JOINABLE = [
    ("mpegts", "libx264"),
    ("matroska", "libx264"),
    ("webm", "libvpx"),
    ("flv", "libx264"),
    ("mp4", "libx264"),
]


@pytest.mark.parametrize(("container", "codec"), JOINABLE)
def test_joined_recordings_play_one_after_another(container, codec):
    parts = [(30, 0), (50, 30), (20, 80)]
    joined = b"".join(counter(count, container, codec, first) for count, first in parts)
    decoded = decode(joined, frames=4)
    assert numbers(decoded) == [12, 37, 62, 87]
    assert decoded.timestamps == pytest.approx([1.2, 3.7, 6.2, 8.7])
    assert decoded.duration == pytest.approx(10)
    assert numbers(decode(joined, frames=100)) == list(range(100))


@pytest.mark.parametrize(
    "clocks", [(0, 3), (0, 500), (500, 0), (0, 60_000), (WRAP - 2, 0), (WRAP - 2, WRAP + 3)]
)
def test_a_broadcast_clock_may_overlap_jump_or_wrap(clocks):
    joined = b"".join(counter(50, "mpegts", "libx264", 50 * n, clocks[n]) for n in range(2))
    decoded = decode(joined, frames=4)
    assert numbers(decoded) == [12, 37, 62, 87]
    assert decoded.duration == pytest.approx(10)


def test_chained_ogg():
    joined = b"".join(counter(count, "ogg", "libvpx", first) for count, first in [(5, 0), (9, 5)])
    assert numbers(decode(joined, frames=14)) == list(range(14))


def test_live_webm_files_of_different_codecs_are_joined(tmp_path):
    first = counter(50, "webm", "libvpx", live="1")
    (tmp_path / "a.webm").write_bytes(first + counter(50, "webm", "libvpx-vp9", 50, live="1"))
    assert numbers(decode(tmp_path / "a.webm", frames=4)) == [12, 37, 62, 87]


@pytest.mark.parametrize(
    "options",
    [
        {"mpegts_start_pid": "500"},
        {"mpegts_start_pid": "500", "mpegts_service_id": "7", "mpegts_pmt_start_pid": "600"},
        {"audio": melody(0, 5)},
    ],
)
def test_a_joined_recording_may_have_other_tracks(options):
    joined = counter(150, "mpegts", "libx264") + counter(50, "mpegts", "libx264", 150, **options)
    assert numbers(decode(joined, frames=4)) == [25, 75, 125, 175]
    assert numbers(decode(joined, frames=200)) == list(range(200))


def test_joined_recordings_count_together_against_the_limit():
    with pytest.raises(RowError, match=r"limits\.seconds"):
        decode(counter(50, "mpegts", "libx264") * 2, Limits(seconds=7), frames=1)


def test_a_long_pause_in_a_screen_recording_is_kept():
    paused = clip([picture(n) for n in range(3)], [0, 60, 61], "matroska", "ffv1")
    assert decode(paused, frames=3).timestamps == [0, 60, 61]


@pytest.mark.parametrize(
    ("container", "codec"), [("mp3", "mp3"), ("ogg", "libopus"), ("mpegts", "aac")]
)
@pytest.mark.parametrize("lengths", [(1, 3), (3, 1)])
def test_joined_sound_is_not_taken_for_cut(container, codec, lengths):
    joined = b"".join(compressed(melody(0, length), container, codec) for length in lengths)
    with open_container(joined, Limits()) as opened:
        packets = list(packets_of(opened, opened.streams.audio[0]))
        seconds = sum(packet.duration * packet.time_base for packet in packets if packet.duration)
    assert seconds == pytest.approx(4, abs=0.2)
