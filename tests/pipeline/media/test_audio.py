import numpy as np
import pytest

from mmbatch.models.errors import RowError
from mmbatch.pipeline.media.sniff import modality_of_bytes
from mmbatch.pipeline.media.sound.audio import decode_audio
from mmbatch.pipeline.settings import Limits
from tests.support.media import compressed, melody, wav

SOUND = melody(0, 4)
FORMATS = [
    ("wav", "pcm_s24le"),
    ("flac", "flac"),
    ("mp3", "libmp3lame"),
    ("mp4", "aac"),
    ("ogg", "libopus"),
    ("webm", "libopus"),
]


def decode(content, **limits):
    return decode_audio(content, Limits(**limits))


@pytest.mark.parametrize("channels", [1, 2, 6, 10])
def test_channels_are_averaged(channels):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    assert np.allclose(decode(wav(SOUND[:, None] * gains)), SOUND, atol=1e-4)


@pytest.mark.parametrize("rate", [8000, 44_100])
def test_any_rate(rate):
    assert np.allclose(decode(wav(melody(0, 4, rate), rate)), SOUND, atol=0.002)


@pytest.mark.parametrize(("container", "codec"), FORMATS)
def test_containers(container, codec):
    content = compressed(SOUND, container, codec)
    samples = decode(content)
    assert modality_of_bytes(content) == "audio"
    assert len(SOUND) <= len(samples) < len(SOUND) + 800
    assert np.corrcoef(samples[: len(SOUND)], SOUND)[0, 1] > 0.98
    with pytest.raises(RowError, match=r"cut short|damaged"):
        decode(content[: len(content) * 3 // 5])


def test_no_samples():
    with pytest.raises(RowError, match="no samples"):
        decode(wav(SOUND[:0]))


def test_limit():
    with pytest.raises(RowError, match=r"limits\.seconds"):
        decode(wav(SOUND), seconds=3)
