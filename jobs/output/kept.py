"""Holds the kept input columns on disk, until their rows' answers come in the queue's order."""

import mmap
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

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
        self._first_rows = [0]
        self._offsets = [0]
        self._mapped: pa.Buffer | None = None

    @property
    def bytes_per_row(self) -> float:
        return self._offsets[-1] / max(self._first_rows[-1], 1)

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
        """The rows at these indices, which ascend. No more can be appended afterwards."""
        if not self.schema.names or not row_indices:
            return pa.table([empty(field.type) for field in self.schema], self.schema)
        if self._mapped is None:
            self._file.flush()
            self._mapped = pa.py_buffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        pieces = []
        for number, rows in groupby(row_indices, self._batch_number):
            start = self._offsets[number]
            batch = pa.ipc.read_record_batch(self._mapped[start:], self._plain_schema)
            pieces.append(batch.take([row - self._first_rows[number] for row in rows]))
        plain = pa.Table.from_batches(pieces).combine_chunks()
        columns = []
        for name, column in self._columns.items():
            columns.append(pa.chunked_array(map(column.with_categories, plain[name].chunks)))
        return pa.table(columns, self.schema)

    def close(self) -> None:
        self._mapped = None
        self._file.close()

    def _batch_number(self, row_index: int) -> int:
        return bisect_right(self._first_rows, row_index) - 1


def digest_table(table: pa.Table) -> str:
    """Equal digests mean equal columns. The reverse may fail, which costs only a rewrite."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        for batch in table.to_batches():
            arrays = [change_leaves(array, _only_used_categories) for array in batch.columns]
            writer.write(pa.record_batch(arrays, table.schema))
    return blake3(memoryview(sink.getvalue()).cast("B")).hexdigest()


def _only_used_categories(leaf: pa.Array, place: Place) -> pa.Array:
    """So that a new category in new rows doesn't make every part stale. A new order does."""
    if pa.types.is_dictionary(leaf.type) and not leaf.type.ordered:
        return leaf.dictionary_decode().dictionary_encode()
    return leaf


def _try_parquet(array: pa.Array) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"column": array}), sink)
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
