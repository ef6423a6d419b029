"""Reads the columns of one Parquet file, a few megabytes at a time."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.nested import empty, expanded, leaves_of, widened
from mmbatch.jobs.sources.rows import BATCH_BYTES
from mmbatch.models.errors import JobError, cause_of

MOST_BATCH_ROWS = 512
LEAVE_IT_OUT = "If the job does not need it, leave it out by naming the others in `keep`."


def is_parquet(file: InputFile) -> bool:
    if file.name.suffix:
        return file.name.suffix.lower() in (".parquet", ".parq", ".pq")
    with file.open() as stream:  # some writers give their files no extension
        return stream.read(4) == b"PAR1"


@contextmanager
def open_parquet(file: InputFile, **options: Any) -> Iterator[pq.ParquetFile]:
    try:
        stream = file.open() if file.filesystem else pa.OSFile(file.path)
        with (
            stream,
            pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20, **options) as parquet,
        ):
            yield parquet
    except (OSError, pa.ArrowException) as error:
        raise JobError(
            f"The input {file.path} can't be read as Parquet. {cause_of(error)}"
        ) from error


def read_file(
    file: InputFile, names: list[str], *, int96_unit: str, first_group: int = 0
) -> Iterator[pa.RecordBatch]:
    """Those of the named columns that the file has, from that row group on."""
    with ExitStack() as stack:
        parquet = stack.enter_context(open_parquet(file, coerce_int96_timestamp_unit=int96_unit))
        schema = parquet.schema_arrow
        present = [name for name in names if name in schema.names]
        row_groups = [range(first_group, parquet.num_row_groups)]
        dictionaries = _dictionary_leaves(schema, present)
        if dictionaries:
            # Asked for like this they get 32-bit codes. The file's own may be too short to read it.
            reopened = open_parquet(
                file,
                metadata=parquet.metadata,
                coerce_int96_timestamp_unit=int96_unit,
                read_dictionary=dictionaries,
            )
            parquet = stack.enter_context(reopened)
            # Arrow can't read a nested dictionary across row groups.
            row_groups = [range(group, group + 1) for group in row_groups[0]]

        # Metadata understates repeated media, so the batch size follows what is read.
        size = 1
        for groups in row_groups:
            for batch in parquet.iter_batches(size, groups, present, use_threads=False):
                rows_that_fit = BATCH_BYTES * len(batch) // max(_row_bytes(batch), 1)
                size = max(1, min(rows_that_fit, 4 * size, MOST_BATCH_ROWS))
                parquet.reader.set_batch_size(size)
                yield batch


def conform(
    batch: pa.RecordBatch, schema: pa.Schema, partitions: Mapping[str, pa.Scalar], file: InputFile
) -> pa.RecordBatch:
    """A column that the batch lacks has its partition's value, or else is null."""
    columns = []
    for field in schema:
        if field.name in batch.schema.names:
            column = expanded(batch[field.name])
        elif field.name in partitions:
            column = pa.repeat(partitions[field.name], len(batch))
        else:
            column = pa.nulls(len(batch), field.type)
        try:
            columns.append(widened(column, field.type))
        except pa.ArrowException as error:
            raise JobError(
                f"The column '{field.name}' of {file.path} doesn't fit {field.type}, its type in "
                f"the input as a whole ({cause_of(error)}). {LEAVE_IT_OUT}"
            ) from error
    return pa.record_batch(columns, schema)


def _dictionary_leaves(schema: pa.Schema, names: list[str]) -> list[int]:
    """Their numbers among the file's leaves."""
    is_chosen = []
    for field in schema:
        for _, leaf in leaves_of(expanded(empty(field.type))):
            is_chosen.append(field.name in names and pa.types.is_dictionary(leaf.type))
    return [number for number, chosen in enumerate(is_chosen) if chosen]


def _row_bytes(batch: pa.RecordBatch) -> int:
    """A dictionary is as large for one row as for many, so it counts by its mean entry."""
    size = batch.nbytes
    for column in batch.columns:
        for _, leaf in leaves_of(column):
            if pa.types.is_dictionary(leaf.type):
                whole = leaf.dictionary.nbytes
                size += whole * len(leaf) // max(len(leaf.dictionary), 1) - whole
    return int(size)
