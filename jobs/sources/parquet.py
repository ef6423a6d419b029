"""Reads Parquet files as one table, a few megabytes at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.rows import BATCH_BYTES
from mmbatch.models.errors import JobError, cause_of

MOST_BATCH_ROWS = 512
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ParquetFiles:
    """Columns that a file lacks are null. Hive partitions (`key=value/`) are text columns."""

    def __init__(self, parts: list[InputFile]) -> None:
        self._partitions = [(part, _partitions(part.name)) for part in parts]
        schemas = []
        for part, partitions in self._partitions:
            with _opened(part) as file:
                schema = file.schema_arrow
            for name in partitions:
                schema = (
                    schema if name in schema.names else schema.append(pa.field(name, pa.string()))
                )
            schemas.append(schema)
        try:
            self.schema = schemas[0]
            if len(schemas) > 1:
                unified = pa.unify_schemas(schemas, promote_options="permissive")
                self.schema = pa.schema([f.with_nullable(True) for f in unified], unified.metadata)
        except pa.ArrowException as error:
            raise JobError(f"The input's files have columns that don't agree: {error}") from error

    @staticmethod
    def holds(part: InputFile) -> bool:
        """Some writers give their parts no extension."""
        if part.name.suffix:
            return part.name.suffix.lower() in (".parquet", ".parq", ".pq")
        with part.open() as stream:
            return stream.read(4) == b"PAR1"

    def read(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        schema = pa.schema([self.schema.field(name) for name in names])
        for part, partitions in self._partitions:
            with _opened(part) as file:
                present = [name for name in names if name in file.schema_arrow.names]
                # Metadata understates repeated media, so the batch size follows what is read.
                for batch in file.iter_batches(1, columns=present, use_threads=False):
                    fitting = BATCH_BYTES * len(batch) // max(batch.nbytes, 1)
                    file.reader.set_batch_size(
                        max(1, min(fitting, 4 * len(batch), MOST_BATCH_ROWS))
                    )
                    columns = [
                        batch[name]
                        if name in present
                        else pa.repeat(partitions.get(name), len(batch))
                        for name in names
                    ]
                    yield pa.record_batch(columns, names=names).cast(schema)


def _partitions(relative: PurePosixPath) -> dict[str, str | None]:
    pairs = (part.split("=", 1) for part in relative.parent.parts if "=" in part)
    return {key: None if value == NULL_PARTITION else unquote(value) for key, value in pairs}


@contextmanager
def _opened(part: InputFile) -> Iterator[pq.ParquetFile]:
    try:
        with (
            part.open() if part.filesystem else pa.OSFile(part.path) as stream,
            pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20) as file,
        ):
            yield file
    except (OSError, pa.ArrowException) as error:
        raise JobError(
            f"The input {part.path} can't be read as Parquet. {cause_of(error)}"
        ) from error
