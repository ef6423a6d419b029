"""Finds a recording's runs of speech with Silero's voice detector."""

import warnings
from array import array
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import silero_vad
import torch

from mmbatch.models.inputs.processed import AUDIO_RATE
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.sound.audio import stream_audio
from mmbatch.pipeline.settings import Limits

FRAME = 512  # the samples that the detector takes at once
LONGEST_RUN = 30.0  # seconds; Whisper's window, and about what other models were trained on
SHORTEST_RUN_MS = 100  # a short word
MARGIN_MS = 200  # the detector is late for a soft first sound


def find_speech(
    content: Content, limits: Limits, track: int | str | None, pause: float
) -> Iterator[list[tuple[float, float]]]:
    detector = _detector()
    detector.reset_states()
    probabilities = array("f")
    sample_count = 0
    left = np.zeros(0, np.float32)
    for samples in stream_audio(content, limits, track=track, keeps_time=True):
        sample_count += len(samples)
        waiting = np.concatenate([left, samples])
        frames, left = np.split(waiting, [len(waiting) // FRAME * FRAME])
        with torch.inference_mode():
            for frame in torch.from_numpy(frames).view(-1, FRAME):
                probabilities.append(detector(frame, AUDIO_RATE).item())
        yield []
    runs = silero_vad.get_speech_timestamps_from_probs(
        probabilities,
        min_speech_duration_ms=SHORTEST_RUN_MS,
        max_speech_duration_s=LONGEST_RUN,
        min_silence_duration_ms=round(pause * 1000),
        speech_pad_ms=MARGIN_MS,
        audio_length_samples=sample_count,
    )
    yield [(run["start"] / AUDIO_RATE, run["end"] / AUDIO_RATE) for run in runs]


@cache
def _detector() -> Any:
    with warnings.catch_warnings(action="ignore"):  # torch's, about TorchScript
        return silero_vad.load_silero_vad()
