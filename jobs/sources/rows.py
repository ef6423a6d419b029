"""An input as a stream of Arrow batches, whatever form it came in."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mmbatch.jobs.spec.locations import Location

BATCH_ROWS = 256
BATCH_BYTES = 16 << 20
PROBLEM = "\0problem"
"""A further column in the batches of text files: why a row could not be read, or null."""
OPTIONS = "\0options"
"""A further column in the batches of OpenAI batch files: a row's own answer keys, as JSON."""

Record = tuple[Mapping[str, Any], int]
"""A row's cells by name, and about how many bytes they take."""


@dataclass(frozen=True)
class Rows:
    schema: pa.Schema
    read: Callable[[list[str]], Iterator[pa.RecordBatch]]  # these columns, from the first row
    folder: Location  # where relative media paths start

    def batches(self, columns: list[str], limit: int | None = None) -> Iterator[pa.RecordBatch]:
        left = sys.maxsize if limit is None else limit
        # Without any column a batch would lose its length.
        for batch in self.read(columns or self.schema.names[:1]) if left else ():
            yield batch.slice(0, min(left, len(batch)))
            if (left := left - len(batch)) <= 0:
                return


def batches_of(
    records: Iterable[Record], schema: pa.Schema, names: list[str]
) -> Iterator[pa.RecordBatch]:
    """The named columns, with `PROBLEM` and `OPTIONS`."""
    own = [pa.field(name, pa.large_string()) for name in (PROBLEM, OPTIONS)]
    chosen = pa.schema([*map(schema.field, names), *own])
    rows, held = [], 0
    for cells, size in records:
        rows.append(cells)
        if (held := held + size) >= BATCH_BYTES or len(rows) >= BATCH_ROWS:
            yield pa.RecordBatch.from_pylist(rows, chosen)
            rows, held = [], 0
    if rows:
        yield pa.RecordBatch.from_pylist(rows, chosen)
