"""Inputs whose every row follows from its number, and the answers that they must get."""

import base64
import functools
import io
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from blake3 import blake3
from PIL import Image

PROMPT = "{image}{question}"
PHOTO_BYTES = 100_000
FILES_PER_FOLDER = 1000

Row = dict[str, Any]
Picture = Callable[[int], bytes]
Writer = Callable[[Path, int, Picture], Path]


@functools.cache
def _jpeg() -> bytes:
    pixels = np.random.default_rng(0).integers(0, 256, (340, 440, 3), np.uint8)
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG")
    return stream.getvalue()


def photo(number: int) -> bytes:
    """A JPEG of 100 KB. Only its comment differs from another's."""
    jpeg = _jpeg()
    comment = blake3(number.to_bytes(8)).digest(PHOTO_BYTES - len(jpeg) - 4)
    return jpeg[:2] + b"\xff\xfe" + (len(comment) + 2).to_bytes(2) + comment + jpeg[2:]


def thumbnail(number: int) -> bytes:
    """A picture of 8 by 8 pixels."""
    return b"P6 8 8 255\n" + blake3(number.to_bytes(8)).digest(8) * 24


def question(number: int) -> str:
    return f"Is it {number}?"


def instant_row(picture: Picture, number: int) -> Row:
    """What the instant back end must make of that row."""
    response = blake3(picture(number)).hexdigest(8) + question(number)
    return {"row_index": number, "id": number, "response": response}


def require_space(folder: Path, size: float) -> None:
    free = shutil.disk_usage(folder).free
    if free < size:
        raise SystemExit(
            f"This part needs {size / 1e9:.1f} GB under {folder}, which has {free / 1e9:.1f} GB. "
            "Point TMPDIR at a larger disk, or lower --scale."
        )


def write_table(
    file: Path, rows: int, cell: Callable[[int], object], group_rows: int, page_cells: int = 1024
) -> Path:
    schema = pa.schema({"id": pa.int64(), "image": pa.scalar(cell(0)).type, "question": pa.utf8()})
    with pq.ParquetWriter(file, schema, write_batch_size=page_cells) as writer:
        for start in range(0, rows, group_rows):
            ids = range(start, min(start + group_rows, rows))
            columns = [ids, list(map(cell, ids)), list(map(question, ids))]
            writer.write_table(pa.table(columns, schema=schema))
    return file


def in_parquet(folder: Path, rows: int, picture: Picture) -> Path:
    """Row groups hold 100 MB of photos, or 50,000 thumbnails."""
    size = len(picture(0))
    require_space(folder, rows * size)
    file = folder / f"{picture.__name__}-cells-{rows}.parquet"
    return write_table(file, rows, picture, group_rows=min(50_000, 10**8 // size))


def by_path(folder: Path, rows: int, picture: Picture) -> Path:
    """A table of paths. Tables of different lengths share their files."""
    require_space(folder, rows * max(len(picture(0)), 4096))

    def path(number: int) -> str:
        file = folder / picture.__name__ / str(number // FILES_PER_FOLDER) / f"{number}.jpg"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(picture(number))
        return str(file)

    return write_table(folder / f"{picture.__name__}-paths-{rows}.parquet", rows, path, 50_000)


FORMS: dict[str, Writer] = {"by path": by_path, "in Parquet": in_parquet}


def by_url(folder: Path, rows: int, server: str) -> Path:
    file = folder / f"urls-{rows}.parquet"
    return write_table(file, rows, lambda number: f"{server}/{number}.jpg", 50_000)


def in_json_lines(folder: Path, rows: int, picture: Picture) -> Path:
    require_space(folder, rows * len(picture(0)) * 4 / 3)
    file = folder / f"{picture.__name__}-{rows}.jsonl"
    with file.open("w") as stream:
        for number in range(rows):
            image = "data:image/jpeg;base64," + base64.b64encode(picture(number)).decode()
            row = {"id": number, "image": image, "question": question(number)}
            print(json.dumps(row), file=stream)
    return file


def write_other_bytes(write: Writer, folder: Path, rows: int) -> None:
    """Files with the names that `write` gives those of thumbnails, and other pictures in them."""

    def other(number: int) -> bytes:
        return thumbnail(rows + number)

    other.__name__ = thumbnail.__name__
    write(folder, rows, other)


def committed_rows(output: Path) -> int:
    """Of an output that is being written."""
    rows = 0
    for part in output.glob("*.parquet"):
        with suppress(FileNotFoundError):  # it was merged into another
            rows += pq.read_metadata(part).num_rows
    return rows


def read_rows(output: Path) -> list[Row]:
    return pq.read_table(output).sort_by("row_index").to_pylist()


def check_output(output: Path, rows: int, expected: Callable[[int], Row]) -> list[str]:
    """What is wrong with a finished output: rows that are lost, doubled or not as expected."""
    times = np.zeros(rows, np.int64)
    wrong = 0
    for part in output.glob("*.parquet"):
        table = pq.read_table(part, columns=list(expected(0)))
        np.add.at(times, table["row_index"].to_numpy(), 1)
        for row in table.to_pylist():
            wrong += row != expected(row["row_index"])
    faults = {"lost": np.sum(times == 0), "doubled": np.sum(times > 1), "wrong": wrong}
    return [f"{count:,} rows {fault}" for fault, count in faults.items() if count]
