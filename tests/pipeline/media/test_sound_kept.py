"""No downmix, choice of track, join or damaged packet loses sound without a word."""

import numpy as np
import pytest

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.sound.audio import decode_audio, stream_audio
from mmbatch.pipeline.settings import Limits
from tests.support.media import clip, melody, picture, wav
from tests.support.sound import RATE, ape_tag, encoded, id3_tag, noise_bytes

FIRST, SECOND = melody(0, 4), melody(1, 3)
BOTH = np.concatenate([FIRST, SECOND])
HISS = np.random.default_rng(0).normal(0, 3e-4, len(FIRST))
LONG = melody(2, 20) + np.random.default_rng(1).normal(0, 0.01, 20 * RATE)
ID3V1 = b"TAG" + b"A title".ljust(125, b"\0")
MP3 = ("mp3", "libmp3lame")


def decode(content):
    return decode_audio(content, Limits())


def likeness(samples, expected):
    """The correlation where they match best, since codecs add delay."""
    size = len(samples) + len(expected)
    spectrum = np.fft.rfft(samples, size) * np.fft.rfft(expected, size).conj()
    products = 4 * np.fft.irfft(spectrum, 4 * size)  # at each quarter of a sample
    start = int(products.argmax()) // 4
    heard = samples[start : start + len(expected)]
    return products.max() / np.linalg.norm(heard) / np.linalg.norm(expected)


def assert_holds_both(samples):
    assert -0.03 < (len(samples) - len(BOTH)) / RATE < 0.3
    assert likeness(samples, FIRST) > 0.97
    assert likeness(samples, SECOND) > 0.97


@pytest.mark.parametrize(
    "right",
    [FIRST, FIRST * 0, melody(5, 4), np.roll(FIRST, 160), melody(5, 4) - FIRST / 2],
    ids=["equal", "silent", "other", "delayed", "wide"],
)
def test_ordinary_stereo_is_exactly_its_mean(right):
    stereo = np.round(np.stack([FIRST, right], 1) * 32768) / 32768
    assert np.array_equal(decode(wav(stereo)), stereo.mean(axis=1))


@pytest.mark.parametrize(("start", "stop"), [(0, 4), (0, 1.2), (1.4, 2.6), (3.2, 4)])
def test_opposite_phase(start, stop):
    right = FIRST.copy()
    right[round(start * RATE) : round(stop * RATE)] *= -1
    assert np.array_equal(decode(wav(np.stack([FIRST, right], 1))), FIRST)


def test_opposite_phase_of_unequal_channels_in_a_lossy_file():
    content = encoded(*MP3, np.stack([FIRST * 0.8 + HISS, HISS - FIRST], 1))
    assert np.allclose(decode(content).std(), FIRST.std() * 0.9, rtol=0.1)
    assert likeness(decode(content), FIRST) > 0.99


@pytest.mark.parametrize(("count", "live"), [(6, 2), (8, 7), (16, 9), (32, 0)])
def test_one_live_channel_keeps_its_level(count, live):
    channels = np.zeros((len(FIRST), count))
    channels[:, live] = FIRST
    assert np.allclose(decode(wav(channels)), FIRST, atol=1e-6)
    channels[:, 1] = -FIRST
    assert np.allclose(np.abs(decode(wav(channels))), np.abs(FIRST), atol=1e-6)


CLICK = np.concatenate([FIRST[:800], np.zeros(len(FIRST))])


@pytest.mark.parametrize(
    ("tracks", "chosen"),
    [
        ([FIRST * 0, SECOND], 1),
        ([FIRST[:0], SECOND], 1),
        ([HISS, FIRST * 0, SECOND], 2),
        ([CLICK, LONG], 1),
        ([FIRST * 0, SECOND / 200], 1),
        ([FIRST / 20, LONG], 0),
        ([FIRST[:8000], SECOND], 0),
        ([np.concatenate([LONG * 0, FIRST]), LONG], 0),
    ],
)
def test_the_default_track_gives_way_only_if_it_is_nearly_silent(tracks, chosen):
    samples = decode(encoded("matroska", "flac", *tracks, rate=RATE))
    assert np.allclose(samples, tracks[chosen], atol=1e-4)


@pytest.mark.parametrize(
    "kind",
    [
        MP3,
        ("adts", "aac"),
        ("ac3", "ac3"),
        ("ogg", "libopus"),
        ("ogg", "flac"),
        ("mpegts", "aac"),
        ("flac", "flac"),
        ("wav", "pcm_s24le"),
        ("aiff", "pcm_s16be"),
        ("au", "pcm_s16be"),
        ("caf", "pcm_s16le"),
        ("w64", "pcm_s16le"),
        ("mp4", "aac"),
        ("webm", "libopus"),
        ("avi", "pcm_s16le"),
        ("flv", "aac"),
        ("asf", "aac"),
        ("vob", "mp2"),
    ],
    ids=str,
)
def test_joined_files(kind, caplog):
    rate = 24_000 if kind[1] == "libopus" else 44_100
    second = encoded(*kind, np.stack([SECOND, SECOND], 1), rate=rate)
    assert_holds_both(decode(encoded(*kind, FIRST) + second))
    assert not caplog.messages


@pytest.mark.parametrize("has_xing", ["11", "10", "01", "00"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"", b""),
        (id3_tag(noise_bytes(200_000)), ID3V1),
        (b"", ape_tag(noise_bytes(90_000)) + ID3V1),
    ],
    ids=["bare", "ID3", "APE"],
)
def test_joined_mp3s_with_tags(has_xing, before, after):
    first, second = (
        before + encoded(*MP3, samples, write_xing=flag, id3v2_version="0") + after
        for samples, flag in zip([FIRST, SECOND], has_xing, strict=True)
    )
    assert_holds_both(decode(first + second))


def test_tags_among_the_frames_of_one_stream_change_nothing():
    content = encoded("adts", "aac", FIRST)
    middle = content.index(content[:3], len(content) // 2)
    tag = id3_tag(noise_bytes(60))
    assert np.array_equal(decode(tag + content[:middle] + tag + content[middle:]), decode(content))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (encoded("mpegts", "aac", FIRST), encoded("mpegts", "mp2", SECOND)),
        (encoded("mpegts", "aac", FIRST), encoded("mpegts", "aac", SECOND, mpegts_start_pid="300")),
        (encoded("ogg", "libopus", FIRST), encoded("ogg", "flac", SECOND)),
        (wav(FIRST), encoded(*MP3, SECOND)),
    ],
    ids=["codec", "track", "Ogg", "format"],
)
def test_joined_files_that_differ(first, second):
    assert_holds_both(decode(first + second))


def test_the_sound_of_joined_videos():
    first, second = (
        clip([picture(0)] * 3, [0, 1, 2], "mpegts", "libx264", audio=audio)
        for audio in (FIRST, SECOND)
    )
    assert_holds_both(decode(first + second))


@pytest.mark.parametrize("kind", [MP3, ("ogg", "libopus"), ("wav", "pcm_s16le"), ("flac", "flac")])
def test_a_cut_file_among_joined_ones_fails(kind):
    whole = encoded(*kind, FIRST)
    cut = whole[: len(whole) * 3 // 5]
    for content in (cut + whole, whole + cut):
        with pytest.raises(RowError, match=r"cut short|damaged"):
            decode(content)


def with_size(content, size):
    return content[:40] + size.to_bytes(4, "little") + content[44:]


@pytest.mark.parametrize("size", [0, 2, 32_000, 0x7FFF_F000, 0xFFFF_FFFF])
def test_a_wav_with_a_wrong_size_is_read_whole(size):
    first, second = with_size(wav(FIRST), size), with_size(wav(SECOND), size)
    assert np.array_equal(decode(first), FIRST)
    assert np.array_equal(decode(first + b"\1"), FIRST)
    assert np.array_equal(decode(first + second), BOTH)


def chunk(name, body):
    return name + len(body).to_bytes(4, "little") + body + bytes(len(body) % 2)


@pytest.mark.parametrize(
    "tail",
    [
        chunk(b"LIST", noise_bytes(5001)) + chunk(b"id3 ", noise_bytes(9000)),
        chunk(b"JUNK", wav(SECOND)),
        id3_tag(noise_bytes(9000)) + ID3V1,
        ape_tag(noise_bytes(9000)),
        bytes(9000),
        b"\r\n",
    ],
    ids=["chunks", "nested", "ID3", "APE", "padding", "stray"],
)
def test_metadata_after_a_wav_is_no_sound(tail):
    assert np.array_equal(decode(wav(FIRST) + tail), FIRST)
    assert np.array_equal(decode(wav(FIRST) + tail + wav(SECOND)), BOTH)


def test_the_word_data_in_a_wavs_metadata():
    content = wav(FIRST)
    comment = chunk(b"bext", b"field data from May")
    assert np.array_equal(decode(content[:36] + comment + content[36:]), FIRST)


@pytest.mark.parametrize("kind", [MP3, ("adts", "aac"), ("flac", "flac"), ("ogg", "libopus")])
@pytest.mark.parametrize(
    ("before", "after"),
    [(id3_tag(noise_bytes(90_000)), ID3V1), (b"", ape_tag(noise_bytes(90_000)))],
    ids=["ID3", "APE"],
)
def test_tags_change_nothing(kind, before, after, caplog):
    content = encoded(*kind, FIRST)
    assert np.array_equal(decode(before + content + after), decode(content))
    assert not caplog.messages


@pytest.mark.parametrize(
    "kind",
    [MP3, ("adts", "aac"), ("ogg", "libopus"), ("mpegts", "aac"), ("flac", "flac"), ("mp4", "aac")],
    ids=str,
)
def test_a_little_damage_is_told_and_much_fails(kind, caplog):
    content = encoded(*kind, LONG)
    third = len(content) // 3
    samples = decode(content[:third] + bytes(400) + content[third + 400 :])
    assert 18.9 < len(samples) / RATE < 20
    assert likeness(samples, LONG[-5 * RATE :]) > 0.95
    assert "can't be decoded, and were left out" in caplog.text
    for ruin in (bytes(third), noise_bytes(third)):
        with pytest.raises(RowError, match="damaged"):
            decode(content[:third] + ruin + content[2 * third :])


@pytest.mark.parametrize("kind", [MP3, ("adts", "aac"), ("flac", "flac")])
def test_a_download_that_ends_in_zeros_fails(kind):
    content = encoded(*kind, FIRST)
    with pytest.raises(RowError, match=r"cut short|damaged"):
        decode(content[: len(content) // 2].ljust(len(content), b"\0"))


def test_a_stated_length_past_the_context_is_refused_before_any_sample():
    with pytest.raises(RowError, match=r"lasts 20 s .* holds 5 s"):
        next(stream_audio(wav(LONG), Limits(), context_seconds=5))
    with pytest.raises(RowError, match=r"lasts 6 s .* holds 5 s"):
        list(stream_audio(encoded(*MP3, LONG), Limits(), context_seconds=5))


@pytest.mark.parametrize("kind", [("flac", "flac"), ("ogg", "libopus"), ("adts", "aac")])
def test_joined_files_with_pictures(kind):
    tag = id3_tag(noise_bytes(90_000))
    assert_holds_both(decode(tag + encoded(*kind, FIRST) + tag + encoded(*kind, SECOND)))
