"""The first two tests are why SIGNATURES is ours: filetype 1.2 and puremagic 1.30 fail both."""

import random

import pytest

from mmbatch.pipeline.media.pictures.image import FORMATS
from mmbatch.pipeline.media.sniff import modality_of_start
from tests.support.media import clip, compressed, melody, picture, saved

START = 32  # the bytes that a folder's listing reads of each file


def video(container, codec, **options):
    return clip([picture(0), picture(1)], [0, 0.04], container, codec, **options)


def test_clips_and_recordings_are_known_by_their_start():
    clips = {
        "mp4": video("mp4", "mpeg4"),
        "mp4 for streaming": video("mp4", "mpeg4", movflags="dash"),
        "mp4 of a camera": video("mp4", "mpeg4", brand="XAVC"),
        "mov": video("mov", "png"),
        "matroska": video("matroska", "ffv1"),
        "webm": video("webm", "libvpx"),
        "avi": video("avi", "mpeg4"),
        "flv": video("flv", "flv"),
    }
    recordings = {
        "m4a": compressed(melody(0), "ipod", "aac"),
        "ogg": compressed(melody(0), "ogg", "libopus"),
        "wav": compressed(melody(0), "wav", "pcm_s16le"),
        "aiff": compressed(melody(0), "aiff", "pcm_s16be"),
        "flac": compressed(melody(0), "flac", "flac"),
        "mp3": compressed(melody(0), "mp3", "libmp3lame"),
        "mp3 without tags": compressed(melody(0), "mp3", "libmp3lame", id3v2_version="0"),
        "aac": compressed(melody(0), "adts", "aac"),
    }
    files = clips | recordings
    found = {name: modality_of_start(content[:START]) for name, content in files.items()}
    assert found == dict.fromkeys(clips, "video") | dict.fromkeys(recordings, "audio")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_is_not_media(encoding):
    texts = ["BMI,age,height", "BMW makes cars", "GIFs move", "P1 is urgent", "The free market"]
    assert [text for text in texts if modality_of_start(text.encode(encoding))] == []


@pytest.mark.parametrize("name", sorted(set(FORMATS) - {"JPEG2000", "PPM", "ICO"}))
def test_images_are_known_by_their_start(name):
    assert modality_of_start(saved(picture(0), name)[:START]) == "image"


def test_binary_ids_are_hardly_ever_media():
    generator = random.Random(0)
    ids = [generator.randbytes(16) for _ in range(5000)]
    assert sum(modality_of_start(value) is not None for value in ids) <= 3
