"""Holds the kept input columns on disk, until their rows' answers come in the queue's order."""

import mmap
import tempfile
from bisect import bisect_right
from collections.abc import Sequence
from itertools import groupby

import pyarrow as pa
from blake3 import blake3

# Arrow can't pick rows from these types.
WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


class KeptColumns:
    def __init__(self, schema: pa.Schema) -> None:
        self.schema = pa.schema(
            [field.with_type(WITHOUT_VIEWS.get(field.type, field.type)) for field in schema],
            schema.metadata,
        )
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
        kept = batch.select(self.schema.names).cast(self.schema).replace_schema_metadata()
        self._file.write(_serialise(kept))
        self._first_rows.append(self._first_rows[-1] + len(batch))
        self._offsets.append(self._file.tell())

    def take(self, row_indices: Sequence[int]) -> pa.Table:
        """The rows at these indices, which ascend. No more can be appended afterwards."""
        if not self.schema.names or not row_indices:
            return self.schema.empty_table()
        if self._mapped is None:
            self._file.flush()
            self._mapped = pa.py_buffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
        pieces = []
        for number, rows in groupby(row_indices, self._batch_number):
            batch = pa.ipc.open_stream(self._mapped[self._offsets[number] :]).read_next_batch()
            pieces.append(batch.take([row - self._first_rows[number] for row in rows]))
        return pa.Table.from_batches(pieces, self.schema).combine_chunks()

    def close(self) -> None:
        self._mapped = None
        self._file.close()

    def _batch_number(self, row_index: int) -> int:
        return bisect_right(self._first_rows, row_index) - 1


def digest_table(table: pa.Table) -> str:
    """Equal digests mean equal columns. The reverse may fail, which costs only a rewrite."""
    return blake3(memoryview(_serialise(table)).cast("B")).hexdigest()


def _serialise(data: pa.Table | pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, data.schema) as writer:
        writer.write(data)
    return sink.getvalue()
