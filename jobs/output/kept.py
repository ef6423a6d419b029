"""Holds the kept input columns on disk, until their rows' answers come in the queue's order."""

import array
import mmap
import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from blake3 import blake3

from mmbatch.jobs.output.storable import StorableColumn
from mmbatch.jobs.sources.nested import Place, change_leaves, empty, widened
from mmbatch.models.errors import JobError, cause_of


class KeptColumns:
    """`schema` has the columns as a part holds them. One that no part can hold is refused."""

    def __init__(self, schema: pa.Schema) -> None:
        self._columns = {field.name: StorableColumn(field.name) for field in schema}
        plain_fields = []
        part_fields = []
        for field in schema:
            with _refusing(field.name):
                plain = self._columns[field.name].plain(empty(field.type))
                in_part = self._columns[field.name].with_categories(plain)
                _try_parquet(in_part)
            plain_fields.append(field.with_type(plain.type))
            part_fields.append(field.with_type(in_part.type))
        self._plain_schema = pa.schema(plain_fields)
        self.schema = pa.schema(part_fields, schema.metadata)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        # Where each batch starts, in the input and in the file. The last entries are the ends.
        self._first_rows = array.array("q", [0])
        self._offsets = array.array("q", [0])

    @property
    def bytes_per_row(self) -> float:
        return self._offsets[-1] / max(self._first_rows[-1], 1)

    @property
    def orders_seen(self) -> int:
        """Rises when a batch changes ordered categories, which outdates what was taken before."""
        return sum(column.orders_seen for column in self._columns.values())

    def append(self, batch: pa.RecordBatch) -> None:
        if not self.schema.names or not len(batch):
            return
        arrays = []
        for field in self._plain_schema:
            with _refusing(field.name):
                plain = self._columns[field.name].plain(batch[field.name])
                arrays.append(widened(plain, field.type))
        self._file.write(pa.record_batch(arrays, self._plain_schema).serialize())
        self._first_rows.append(self._first_rows[-1] + len(batch))
        self._offsets.append(self._file.tell())

    def take(self, row_indices: Sequence[int]) -> pa.Table:
        """The rows at these indices, which ascend."""
        if not self.schema.names or not row_indices:
            return pa.table([empty(field.type) for field in self.schema], self.schema)
        self._file.flush()
        indices = np.asarray(row_indices, np.int64)
        pieces = []
        start = 0
        while start < len(indices):
            number = bisect_right(self._first_rows, row_indices[start]) - 1
            end = bisect_left(row_indices, self._first_rows[number + 1], start)
            pieces.append(self._batch(number).take(indices[start:end] - self._first_rows[number]))
            start = end
        plain = pa.Table.from_batches(pieces).combine_chunks()
        columns = []
        for name, column in self._columns.items():
            columns.append(pa.chunked_array(map(column.with_categories, plain[name].chunks)))
        return pa.table(columns, self.schema)

    def close(self) -> None:
        self._file.close()

    def _batch(self, number: int) -> pa.RecordBatch:
        """Mapped by itself and only while it is used, since mapped pages count as memory."""
        start = self._offsets[number]
        page_start = start - start % mmap.ALLOCATIONGRANULARITY
        length = self._offsets[number + 1] - page_start
        mapped = mmap.mmap(self._file.fileno(), length, access=mmap.ACCESS_READ, offset=page_start)
        message = pa.py_buffer(mapped)[start - page_start :]
        return pa.ipc.read_record_batch(message, self._plain_schema)


def digest_table(table: pa.Table) -> str:
    """Equal digests mean equal columns. The reverse may fail, which costs only a rewrite."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        for batch in table.to_batches():
            arrays = [change_leaves(column, _only_used_categories) for column in batch.columns]
            writer.write(pa.record_batch(arrays, table.schema))
    return blake3(memoryview(sink.getvalue()).cast("B")).hexdigest()


def _only_used_categories(leaf: pa.Array, place: Place) -> pa.Array:
    """So that a new category in new rows doesn't make every part stale. A new order does."""
    if pa.types.is_dictionary(leaf.type) and not leaf.type.ordered:
        return leaf.dictionary_decode().dictionary_encode()
    return leaf


def _try_parquet(column: pa.Array) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"column": column}), sink)
    pq.ParquetFile(sink.getvalue()).read(use_threads=False)


@contextmanager
def _refusing(column: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, ValueError, OSError) as error:  # pyarrow raises all three
        raise JobError(
            f"The column '{column}' can't be written to the output, which is Parquet "
            f"({cause_of(error)}). Leave it out, by naming the others in `keep`."
        ) from error
