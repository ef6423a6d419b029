"""Small media files, made from a seed."""

import io
import wave
from fractions import Fraction

import av
import numpy as np
from PIL import Image


def picture(seed, size=(64, 48)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def photo(seed, size=(64, 48)):
    return saved(picture(seed, size))


def clip(frames, seconds, container="mov", codec="png", rotation=0, audio=None, **options):
    """A clip that shows each frame from its time in `seconds`. The default codec is lossless."""
    buffer, tick = io.BytesIO(), Fraction(1, 1000)
    rate = 1 / Fraction(seconds[-1] - seconds[-2] if len(seconds) > 1 else 1).limit_denominator(100)
    with av.open(buffer, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=rate)
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = {"png": "rgb24", "ffv1": "bgr0"}.get(codec, "yuv420p")
        stream.codec_context.time_base = 1 / rate if container == "avi" else tick
        stream.codec_context.gop_size = 10
        if rotation:
            stream.set_display_rotation(rotation)
        if audio is not None:
            _mux_audio(output, audio, "aac")
        for image, time in zip(frames, seconds, strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = round(time * 1000), tick
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return buffer.getvalue()


def movie(seed, frames=6, rate=2):
    pictures = [picture(seed * 100 + n) for n in range(frames)]
    return clip(pictures, [n / rate for n in range(frames)])


def melody(seed, seconds=1.0, rate=16_000):
    """Tones that change five times a second, with short gaps."""
    time = np.arange(round(seconds * rate)) / rate
    pitches = np.random.default_rng(seed).uniform(200, 2000, int(seconds * 5) + 1)
    wave = (
        np.sin(2 * np.pi * pitches[(time * 5).astype(int)] * time) * np.sin(5 * np.pi * time) ** 2
    )
    return (np.round(wave * 10_000) / 32768).astype(np.float32)


def wav(samples, rate=16_000):
    """From samples of [time] or [time, channels]."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as output:
        output.setparams((1 if samples.ndim == 1 else samples.shape[1], 2, rate, 0, "NONE", ""))
        output.writeframes(np.round(samples * 32768).astype("<i2").tobytes())
    return buffer.getvalue()


def compressed(samples, container, codec, **options):
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container, options=options) as output:
        _mux_audio(output, samples, codec)
    return buffer.getvalue()


def _mux_audio(output, samples, codec):
    stream = output.add_stream(codec, rate=48_000, layout="mono")
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate, frame.pts = 16_000, 0
    output.mux([*stream.encode(frame), *stream.encode()])
