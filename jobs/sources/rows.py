"""An input as a stream of Arrow batches, whatever its source."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.nested import empty, expanded
from mmbatch.jobs.spec.locations import Location

BATCH_ROWS = 256
BATCH_BYTES = 16 << 20
PROBLEM = "\0problem"
"""A further column in the batches of text files: why a row could not be read, or null."""
OPTIONS = "\0options"
"""A further column in the batches of OpenAI batch files: a row's own answer keys, as JSON."""

Record = tuple[Mapping[str, Any], int]
"""A row's cells by name, and about how many bytes they take."""


class RowGroup(NamedTuple):
    start: int  # its first row in the file
    stop: int
    size: int  # of the columns asked for, without compression


class RowFile(Protocol):
    """One file of the input, which any process that reaches it can read from any row group."""

    @property
    def file(self) -> InputFile: ...

    def row_groups(self, names: list[str]) -> list[RowGroup]: ...

    def read(self, names: list[str], first_group: int = 0) -> Iterator[pa.RecordBatch]:
        """These columns, from that row group to the file's end."""


@dataclass(frozen=True)
class Rows:
    schema: pa.Schema
    read: Callable[[list[str]], Iterator[pa.RecordBatch]]  # these columns, from the first row
    folder: Location  # where relative media paths start
    count: int | None = None  # if it is known without reading them
    files: Callable[[list[str]], Iterator[RowFile]] | None = None  # if workers can read them

    def batches(self, columns: list[str], limit: int | None = None) -> Iterator[pa.RecordBatch]:
        rows_left = sys.maxsize if limit is None else limit
        if rows_left == 0:
            return
        # Without any column a batch would lose its length.
        for batch in self.read(columns or self.schema.names[:1]):
            yield batch.slice(0, min(rows_left, len(batch)))
            rows_left -= len(batch)
            if rows_left <= 0:
                return


class TableFiles(Protocol):
    """Files of one format, read as one table."""

    schema: pa.Schema

    def read(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        """These columns, from the first row. It may be called many times."""


def batches_of(
    records: Iterable[Record], schema: pa.Schema, names: list[str]
) -> Iterator[pa.RecordBatch]:
    """The named columns, with `PROBLEM` and `OPTIONS`."""
    fields = [schema.field(name) for name in names]
    fields += [pa.field(PROBLEM, pa.large_string()), pa.field(OPTIONS, pa.large_string())]
    batch_schema = pa.schema(fields)
    rows = []
    batch_bytes = 0
    for cells, size in records:
        rows.append(cells)
        batch_bytes += size
        if batch_bytes >= BATCH_BYTES or len(rows) >= BATCH_ROWS:
            yield pa.RecordBatch.from_pylist(rows, batch_schema)
            rows = []
            batch_bytes = 0
    if rows:
        yield pa.RecordBatch.from_pylist(rows, batch_schema)


def with_plain_layouts(rows: Rows) -> Rows:
    """Without views and run ends, which few of Arrow's functions take."""
    changed = {}
    for field in rows.schema:
        kind = expanded(empty(field.type)).type
        if kind != field.type:
            changed[field.name] = field.with_type(kind)

    def read(names: list[str]) -> Iterator[pa.RecordBatch]:
        for batch in rows.read(names):
            for name in changed.keys() & names:
                index = batch.schema.get_field_index(name)
                batch = batch.set_column(index, changed[name], expanded(batch[name]))
            yield batch

    fields = [changed.get(field.name, field) for field in rows.schema]
    return replace(rows, schema=pa.schema(fields, rows.schema.metadata), read=read)


def repeated_name(names: list[str]) -> str | None:
    for name, count in Counter(names).items():
        if count > 1:
            return name
    return None
