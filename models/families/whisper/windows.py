"""Cuts a recording into the windows that a speech model hears at once, and drops silent ones."""

import numpy as np

from mmbatch.models.inputs.processed import AUDIO_RATE, Samples

FRAME = AUDIO_RATE // 50
PAUSE_FRAMES = 15
SILENT_LEVEL = 1e-4  # -80 dB: a few steps of 16-bit audio
STEADY_RANGE = 3.0


def speech_windows(samples: Samples, window_length: int) -> list[Samples]:
    """Every cut lies at the quietest moment of a window's last third, so that words stay whole."""
    windows = []
    while len(samples) > window_length:
        earliest = window_length * 2 // 3
        loudness = np.convolve(
            _levels(samples[earliest:window_length]), np.ones(PAUSE_FRAMES), "valid"
        )
        latest_quietest = len(loudness) - 1 - int(loudness[::-1].argmin())
        cut = earliest + (latest_quietest + PAUSE_FRAMES // 2) * FRAME
        windows.append(samples[:cut])
        samples = samples[cut:]
    windows.append(samples)
    return [window for window in windows if _levels(window).max() > SILENT_LEVEL]


def is_steady(window: Samples) -> bool:
    """Hiss and hum keep one level; syllables rise well above the quiet between them."""
    levels = _levels(window)
    return bool(levels.max() < STEADY_RANGE * np.percentile(levels[levels > SILENT_LEVEL], 10))


def _levels(samples: Samples) -> Samples:
    """The amplitude of each 20 ms, without any constant offset."""
    frames = np.pad(samples, (0, -len(samples) % FRAME), "edge").reshape(-1, FRAME)
    return np.asarray(frames.std(axis=1))
