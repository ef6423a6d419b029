"""The formats that hold all rows in one file: Parquet, JSON Lines and CSV."""

import csv
import io
import json
import re
from typing import Any, BinaryIO

import pyarrow.parquet as pq

from mmbatch.jobs.export.answers import as_plain, as_text
from mmbatch.jobs.export.ordered import OrderedRows
from mmbatch.jobs.output.files import FOOTER_KEY

# A spreadsheet skips blanks before a formula, and some take the full-width signs too.
_FORMULA = re.compile(r"[\t\r]|[\s\0\ufeff]*[-=+@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def write_parquet(rows: OrderedRows, stream: BinaryIO) -> None:
    metadata = {
        key: value for key, value in (rows.schema.metadata or {}).items() if key != FOOTER_KEY
    }
    with pq.ParquetWriter(
        stream, rows.schema.with_metadata(metadata), compression="zstd"
    ) as writer:
        for table in rows.tables():
            writer.write_table(table)


def write_jsonl(rows: OrderedRows, stream: BinaryIO) -> None:
    for row in rows.rows(rows.schema.names):
        stream.write(json_line(as_plain(row)))


def write_csv(rows: OrderedRows, stream: BinaryIO) -> None:
    """All text is in quotes, so that a spreadsheet which expects `;` starts no cell inside it."""
    text = io.TextIOWrapper(stream, "utf-8", newline="")
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_csv_cell, rows.schema.names))
    for row in rows.rows(rows.schema.names):
        writer.writerow(map(_csv_cell, row.values()))
    text.detach()


def json_line(record: Any) -> bytes:
    """Readers that split at any of Unicode's line ends still find one line."""
    line = json.dumps(record, ensure_ascii=False)
    return (re.sub("[\x85\u2028\u2029]", lambda end: f"\\u{ord(end[0]):04x}", line) + "\n").encode()


def _csv_cell(value: Any) -> str | float:
    if isinstance(value, int | float):
        return value
    text = as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
