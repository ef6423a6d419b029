"""An awkward file gives the very logits of its tidy twin, and a broken one fails alone."""

import io

import av
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image

from tests.support.media import clip, compressed, melody, picture, saved, wav

PHOTO = picture(0)
GREY = PHOTO.convert("L")
INK = GREY.point(lambda value: 255 * (value > 128))
BLACK = Image.new("L", INK.size)
FRAMES, SECONDS = [picture(n) for n in range(6)], [n / 2 for n in range(6)]
SOUND = melody(0)
UNDONE_BY = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # EXIF orientation: Pillow's transpose


def turned(orientation, kind="PNG"):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(PHOTO.transpose(UNDONE_BY[orientation]), kind, exif=exif)


def heic(image, **options):
    pillow_heif.register_heif_opener()
    return saved(image, "HEIF", quality=-1, chroma=444, matrix_coefficients=0, **options)


def palette_sign():
    image = Image.fromarray(np.asarray(INK) // 255)
    image.putpalette([0] * 6)
    return image


def deep_wav(codec):
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="flac" if codec == "flac" else "wav") as output:
        stream = output.add_stream(codec, rate=16_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(SOUND[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = 16_000, 0
        output.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


def images():
    sideways = Image.Exif()
    sideways[0x0112] = 6
    twins = [
        [
            *(saved(PHOTO), saved(PHOTO, "WEBP", lossless=True), saved(PHOTO, "TIFF"), heic(PHOTO)),
            *(saved(PHOTO.convert("CMYK"), "TIFF"), *map(turned, UNDONE_BY), turned(6, "TIFF")),
            heic(PHOTO.transpose(UNDONE_BY[6]), exif=sideways.tobytes()),
        ],
        [saved(GREY), saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257))],
        [
            saved(INK.point(lambda value: 255 - value)),
            saved(Image.merge("RGBA", [BLACK] * 3 + [INK])),
            saved(Image.merge("LA", [BLACK, INK])),
            saved(palette_sign(), transparency=0),
            saved(palette_sign(), "GIF", transparency=0, optimize=False),
        ],
    ]
    odd = [saved(PHOTO.resize(size)) for size in [(1, 1), (100, 3), (1, 3000), (3000, 1)]]
    odd += [saved(PHOTO, "AVIF"), saved(PHOTO.convert("CMYK"), "JPEG")]
    broken = [saved(PHOTO, kind) for kind in ("JPEG", "PNG", "AVIF", "WEBP")] + [heic(PHOTO)]
    return twins, odd, [one[: len(one) * 3 // 4] for one in broken] + [b"", b"<html></html>"]


def videos():
    tidy, sideways = clip(FRAMES, SECONDS), [one.rotate(-90, expand=True) for one in FRAMES]
    unindexed = clip(FRAMES, SECONDS, "matroska", "ffv1")
    twins = [tidy, clip(sideways, SECONDS, rotation=90), unindexed]
    twins.append(clip(FRAMES, SECONDS, movflags="frag_keyframe+empty_moov"))
    odd = [clip(FRAMES[:1], [0]), clip(FRAMES, [0, 0.1, 0.2, 3, 3.1, 7])]
    broken = [tidy[:9000], unindexed[:9000], b"ffconcat version 1.0\nfile pan.mov\n"]
    return [twins], odd, broken


def sounds():
    twins = [wav(SOUND), *(wav(np.repeat(SOUND[:, None], n, 1)) for n in (2, 4))]
    twins += map(deep_wav, ["pcm_s24le", "pcm_f32le", "flac"])
    forms = [("mp3", "mp3"), ("ipod", "aac"), ("ogg", "libopus"), ("webm", "libopus")]
    odd = [wav(SOUND[800:803]), wav(SOUND, 11_025), *(compressed(SOUND, *one) for one in forms)]
    return [twins], odd, [wav(SOUND[:0]), wav(SOUND)[:9000]]


@pytest.mark.parametrize(
    ("name", "modality", "cases"),
    [
        *((name, "image", images) for name in ("smolvlm", "qwen2_vl", "qwen3_vl", "phi4")),
        *((name, "video", videos) for name in ("smolvlm", "qwen2_5_vl", "qwen3_vl")),
        *((name, "audio", sounds) for name in ("whisper", "phi4")),
    ],
)
def test_twins_odd_files_and_broken_ones(jobs, checkpoint, name, modality, cases):
    twins, odd, broken = cases()
    files = [*(file for group in twins for file in group), *odd, *broken]
    settings = {"model": checkpoint(name), "media": {"a": modality}, "max_tokens": 1}
    result = jobs.run([{"a": file} for file in files], prompt="{a}", **settings)
    errors = result.column("error")
    assert errors[: -len(broken)] == [None] * (len(files) - len(broken))
    assert all(error and "column 'a'" in error for error in errors[-len(broken) :])
    for group in twins:
        tidy, *others = (result.first_logits(files.index(file)) for file in group)
        assert [torch.allclose(one, tidy, atol=1e-4) for one in others] == [True] * len(others)
    if len(twins) > 1:
        assert not torch.allclose(result.first_logits(0), tidy, atol=1e-2)
