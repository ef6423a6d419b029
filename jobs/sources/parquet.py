"""Reads Parquet files as one table, a few megabytes at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.rows import BATCH_BYTES
from mmbatch.models.errors import JobError, cause_of

MOST_BATCH_ROWS = 512
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def is_parquet(file: InputFile) -> bool:
    if file.name.suffix:
        return file.name.suffix.lower() in (".parquet", ".parq", ".pq")
    with file.open() as stream:  # some writers give their files no extension
        return stream.read(4) == b"PAR1"


class ParquetFiles:
    """Columns that a file lacks are null. Hive partitions (`key=value/`) are text columns."""

    def __init__(self, files: list[InputFile]) -> None:
        self._files = files
        self.schema = _unify([_schema_of(file) for file in files])

    def read(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([self.schema.field(name) for name in names])
        for file in self._files:
            partitions = _partitions(file)
            with _open_parquet(file) as parquet:
                present = [name for name in names if name in parquet.schema_arrow.names]
                for batch in _read_batches(parquet, present):
                    columns = []
                    for name in names:
                        if name in present:
                            columns.append(batch[name])
                        else:
                            columns.append(pa.repeat(partitions.get(name), len(batch)))
                    yield pa.record_batch(columns, names=names).cast(schema)


def _schema_of(file: InputFile) -> pa.Schema:
    with _open_parquet(file) as parquet:
        schema = parquet.schema_arrow
    for name in _partitions(file):
        if name not in schema.names:
            schema = schema.append(pa.field(name, pa.string()))
    return schema


def _unify(schemas: list[pa.Schema]) -> pa.Schema:
    if len(schemas) == 1:
        return schemas[0]
    try:
        unified = pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException as error:
        raise JobError(f"The input's files have columns that don't agree: {error}") from error
    return pa.schema([field.with_nullable(True) for field in unified], unified.metadata)


def _read_batches(parquet: pq.ParquetFile, names: list[str]) -> Iterator[pa.RecordBatch]:
    """Metadata understates repeated media, so the batch size follows what is read."""
    for batch in parquet.iter_batches(1, columns=names, use_threads=False):
        rows_that_fit = BATCH_BYTES * len(batch) // max(batch.nbytes, 1)
        next_size = min(rows_that_fit, 4 * len(batch), MOST_BATCH_ROWS)
        parquet.reader.set_batch_size(max(1, next_size))
        yield batch


# Not pyarrow.dataset: unless it is told the keys beforehand, it reads `day=007` as the number 7.
def _partitions(file: InputFile) -> dict[str, str | None]:
    partitions = {}
    for folder in file.name.parent.parts:
        if "=" in folder:
            key, value = folder.split("=", 1)
            partitions[key] = None if value == NULL_PARTITION else unquote(value)
    return partitions


@contextmanager
def _open_parquet(file: InputFile) -> Iterator[pq.ParquetFile]:
    try:
        stream = file.open() if file.filesystem else pa.OSFile(file.path)
        with stream, pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20) as parquet:
            yield parquet
    except (OSError, pa.ArrowException) as error:
        raise JobError(
            f"The input {file.path} can't be read as Parquet. {cause_of(error)}"
        ) from error
