"""Cuts a recording into the windows that a speech model hears at once, and drops silent ones."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mmbatch.models.inputs.processed import AUDIO_RATE, Recording, Samples

FRAME = AUDIO_RATE // 50
PAUSE_FRAMES = 15
SILENT_LEVEL = 1e-4  # -80 dB: a few steps of 16-bit audio
STEADY_RANGE = 3.0
LONG_FRAME = AUDIO_RATE // 10  # over this, even a rumble keeps its level
SILENCE_FRAMES = 20  # long frames that make a long silence
SILENCE_RANGE = 2.0  # of the levels in one
QUIET_SHARE = 0.1  # of the recording's loudest level, above which steady noise may hide speech
MARGIN = AUDIO_RATE // 5  # of silence, kept on either side of a sound


class Window(NamedTuple):
    start: int  # its first sample's place in the recording
    samples: Samples

    @property
    def times(self) -> tuple[float, float]:
        return self.start / AUDIO_RATE, (self.start + len(self.samples)) / AUDIO_RATE


def speech_windows(recording: Recording, window_length: int) -> list[Samples]:
    return [window.samples for window in stream_speech_windows(recording, window_length)]


def stream_speech_windows(
    recording: Recording, window_length: int, *, for_timestamps: bool = False
) -> Iterator[Window]:
    """For timestamps, no window holds a long silence: the model would date the next words to it."""
    sounds = _sounds(recording) if for_timestamps else [(0, len(recording))]
    for start, stop in sounds:
        while start < stop:
            window = recording[start : min(start + window_length, stop)]
            if start + window_length < stop:
                window = window[: _cut(window)]
            if _levels(window).max() > SILENT_LEVEL:
                yield Window(start, window)
            start += len(window)


def _sounds(recording: Recording) -> list[tuple[int, int]]:
    """What lies between the long silences, which may hold a quiet hiss or hum."""
    if len(recording) < SILENCE_FRAMES * LONG_FRAME:
        return [(0, len(recording))]
    step = 600 * LONG_FRAME
    pieces = (recording[start : start + step] for start in range(0, len(recording), step))
    levels = np.concatenate([_levels(piece, LONG_FRAME) for piece in pieces])
    runs = sliding_window_view(levels, SILENCE_FRAMES)
    highest = runs.max(axis=1)
    is_noise = (highest < SILENCE_RANGE * runs.min(axis=1)) & (highest < QUIET_SHARE * levels.max())
    starts_silence = is_noise | (highest <= SILENT_LEVEL)
    is_sound = np.convolve(starts_silence, np.ones(SILENCE_FRAMES)) == 0
    edges = np.flatnonzero(np.diff(is_sound, prepend=False, append=False)) * LONG_FRAME
    return [
        (max(start - MARGIN, 0), min(stop + MARGIN, len(recording)))
        for start, stop in edges.reshape(-1, 2).tolist()
        if stop - start > LONG_FRAME  # a click is no word
    ]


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


def _levels(samples: Samples, frame: int = FRAME) -> Samples:
    """The amplitude of each frame, without any constant offset."""
    frames = np.pad(samples, (0, -len(samples) % frame), "edge").reshape(-1, frame)
    return np.asarray(frames.std(axis=1))
