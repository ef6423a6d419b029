"""Cuts a recording into the windows that a speech model hears at once, and drops silent ones."""

from collections.abc import Iterator

import numpy as np

from mmbatch.models.inputs.processed import AUDIO_RATE, Recording, Samples

FRAME = AUDIO_RATE // 50
PAUSE_FRAMES = 15
SILENT_LEVEL = 1e-4  # -80 dB: a few steps of 16-bit audio
STEADY_RANGE = 3.0


def speech_windows(recording: Recording, window_length: int) -> list[Samples]:
    return list(stream_speech_windows(recording, window_length))


def stream_speech_windows(recording: Recording, window_length: int) -> Iterator[Samples]:
    start = 0
    while start < len(recording):
        window = recording[start : start + window_length]
        if start + window_length < len(recording):
            window = window[: _cut(window)]
        if _levels(window).max() > SILENT_LEVEL:
            yield window
        start += len(window)


def _cut(window: Samples) -> int:
    """The quietest moment of the window's last third, so that words stay whole."""
    earliest = len(window) * 2 // 3
    loudness = np.convolve(_levels(window[earliest:]), np.ones(PAUSE_FRAMES), "valid")
    latest_quietest = len(loudness) - 1 - int(loudness[::-1].argmin())
    return earliest + (latest_quietest + PAUSE_FRAMES // 2) * FRAME


def is_steady(window: Samples) -> bool:
    """Hiss and hum keep one level; syllables rise well above the quiet between them."""
    levels = _levels(window)
    return bool(levels.max() < STEADY_RANGE * np.percentile(levels[levels > SILENT_LEVEL], 10))


def _levels(samples: Samples) -> Samples:
    """The amplitude of each 20 ms, without any constant offset."""
    frames = np.pad(samples, (0, -len(samples) % FRAME), "edge").reshape(-1, FRAME)
    return np.asarray(frames.std(axis=1))
