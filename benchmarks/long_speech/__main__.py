"""Writes the workload `long_speech`: one recording of ten minutes, joined from shorter ones."""

import argparse
import io
import itertools
import random
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from mmbatch.models.inputs.processed import AUDIO_RATE, Samples
from mmbatch.pipeline.media.sound.audio import decode_audio
from mmbatch.pipeline.settings import Limits

WINDOW = 30 * AUDIO_RATE
MOMENT = AUDIO_RATE // 50
TURN_SECONDS = (6, 11)  # that one folder is heard for, at least
PAUSE_SECONDS = (0.2, 0.6)
PEAK = 0.7
MOST_CORRELATION = 0.9  # of two windows' loudness over time
JOB = {
    "input": "long_speech.parquet",
    "model": "openai/whisper-tiny",
    "prompt": "{audio}",
    "max_tokens": 224,  # for each window: Whisper's own limit
    "audio": {"language": "en"},
}


def read_folder(folder: Path) -> list[Samples]:
    """Its recordings, all equally loud."""
    recordings = []
    for file in sorted(folder.iterdir()):
        samples = decode_audio(file, Limits())
        recordings.append(samples * (PEAK / np.abs(samples).max()))
    if not recordings:
        raise SystemExit(f"{folder} has no recordings.")
    return recordings


def pieces(folders: list[list[Samples]], rng: random.Random) -> Iterator[Samples]:
    """Without end. The folders take turns, each with recordings and pauses drawn at random."""
    for recordings in itertools.cycle(folders):
        left = rng.uniform(*TURN_SECONDS) * AUDIO_RATE
        while left > 0:
            pause = np.zeros(int(rng.uniform(*PAUSE_SECONDS) * AUDIO_RATE), np.float32)
            piece = np.concatenate([rng.choice(recordings), pause])
            left -= len(piece)
            yield piece


def joined(folders: list[list[Samples]], windows: int, rng: random.Random) -> Samples:
    taken = []
    length = 0
    for piece in pieces(folders, rng):
        taken.append(piece)
        length += len(piece)
        if length >= windows * WINDOW:
            break
    return np.concatenate(taken)[: windows * WINDOW]


def greatest_likeness(samples: Samples) -> float:
    """The largest correlation between two windows' loudness over time."""
    loudness = samples.reshape(-1, WINDOW // MOMENT, MOMENT).std(axis=2)
    return float(np.triu(np.corrcoef(loudness), 1).max())


def as_flac(samples: Samples) -> bytes:
    file = io.BytesIO()
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate = AUDIO_RATE
    with av.open(file, "w", "flac") as container:
        stream = container.add_stream("flac", AUDIO_RATE, layout="mono", format="s16")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, nargs="+", help="folders of English speech")
    parser.add_argument("folder", type=Path, help="of the workloads")
    parser.add_argument("--minutes", type=int, default=10)
    args = parser.parse_args()
    samples = joined(list(map(read_folder, args.recordings)), 2 * args.minutes, random.Random(0))
    likeness = greatest_likeness(samples)
    if likeness > MOST_CORRELATION:
        raise SystemExit(f"Two windows are alike (correlation {likeness:.2f}). Add recordings.")
    args.folder.mkdir(parents=True, exist_ok=True)
    cell = {"bytes": as_flac(samples), "path": "long_speech.flac"}
    pq.write_table(pa.table({"audio": [cell]}), args.folder / "long_speech.parquet")
    (args.folder / "long_speech.yaml").write_text(yaml.safe_dump(JOB))
    print(f"No two windows' loudness correlates by more than {likeness:.2f}.")


if __name__ == "__main__":
    main()
