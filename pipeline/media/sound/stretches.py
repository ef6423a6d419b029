"""Cuts stretches from a recording. It is decoded once, since a seek would not be exact."""

from collections.abc import Iterator

import numpy as np

from mmbatch.models.inputs.processed import AUDIO_RATE, Recording, Samples
from mmbatch.models.inputs.spool import gathered
from mmbatch.pipeline.media.content import Content
from mmbatch.pipeline.media.last_file import LastFile
from mmbatch.pipeline.media.sound.audio import check_fits, stream_audio
from mmbatch.pipeline.settings import Decoding

PIECE_SAMPLES = 30 * AUDIO_RATE
_last: LastFile[Recording] = LastFile()


def stream_wanted(content: Content, decoding: Decoding) -> Iterator[Samples]:
    """The stretch that `decoding` names, or else the whole recording, in pieces."""
    limits, audio, stretch = decoding.limits, decoding.audio, decoding.stretch
    if stretch is None:
        yield from stream_audio(
            content, limits, decoding.context_seconds, audio.track, keeps_time=audio.timestamps
        )
        return
    if stretch.end == stretch.start:  # `each: speech` has found none
        yield np.zeros(0, np.float32)
        return

    def whole() -> Recording:
        return gathered(stream_audio(content, limits, track=audio.track, keeps_time=True))

    recording = _last.get(content, (limits, audio.track), whole)
    end = stretch.end_within(len(recording) / AUDIO_RATE)
    check_fits(end - stretch.start, decoding.context_seconds)
    first = int(stretch.start * AUDIO_RATE + 0.5)
    stop = max(round(end * AUDIO_RATE), first + 1)
    for start in range(first, stop, PIECE_SAMPLES):
        yield recording[start : min(start + PIECE_SAMPLES, stop)]
