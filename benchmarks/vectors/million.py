"""`mmbatch duplicates` on an output of many made-up vectors, of which a tenth are copies."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import measure
from mmbatch.jobs.output.answer_columns import AnswerColumns
from mmbatch.jobs.output.parts import Footer, write_part

WIDTH = 768
TOPICS = 1000
PART_ROWS = 25_000
COPIES = PART_ROWS // 10  # a part's last rows, of its first ones


def write_output(folder: Path, parts: int) -> None:
    """Rows of one topic have a cosine of 0.8, and copies 0.97, with hashes up to 4 bits apart."""
    chance = np.random.default_rng(0)
    topics = chance.standard_normal((TOPICS, WIDTH), np.float32)
    footer = Footer({}, "", True, (AnswerColumns(form="embedding", perceptual_hash=True),))
    folder.mkdir()
    for part in range(parts):
        noise = chance.standard_normal((PART_ROWS, WIDTH), np.float32)
        vectors = 2 * topics[chance.integers(TOPICS, size=PART_ROWS)] + noise
        vectors[-COPIES:] = vectors[:COPIES] + 0.55 * noise[-COPIES:]
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        bits = chance.integers(0, 2, (PART_ROWS, 64), np.uint8)
        bits[-COPIES:] = bits[:COPIES]
        for _ in range(4):
            bits[np.arange(-COPIES, 0), chance.integers(64, size=COPIES)] ^= 1
        offsets = np.arange(PART_ROWS + 1, dtype=np.int32) * WIDTH
        columns = {
            "row_index": np.arange(PART_ROWS) + part * PART_ROWS,
            "embedding": pa.ListArray.from_arrays(offsets, vectors.ravel()),
            "perceptual_hash": [one.tobytes().hex() for one in np.packbits(bits, axis=1)],
        }
        with (folder / f"part-{part:032x}.parquet").open("wb") as stream:
            write_part(stream, pa.table(columns), pa.table({}), footer)


def time_duplicates(scratch: Path, rows: int) -> None:
    write_output(scratch / "many", max(1, rows // PART_ROWS))
    for flags in ([], ["--cosine", 0.95]):
        target = scratch / "many.parquet"
        command = [sys.executable, "-m", "mmbatch", "duplicates", scratch / "many", "--overwrite"]
        taken = measure([*command, "--to", target, *flags])
        groups = pq.read_table(target)["group"].to_numpy().reshape(-1, PART_ROWS)
        found = int((groups[:, :COPIES] == groups[:, -COPIES:]).sum())
        wrong = groups.size - len(np.unique(groups)) - found
        print(
            f"duplicates {flags or ''} on {groups.size:,} vectors: {taken.seconds:.0f} s, "
            f"{taken.shared_once_mib:,.0f} MiB; {found:,} of {groups.size // 10:,} copies found, "
            f"{wrong} others joined",
            flush=True,
        )
