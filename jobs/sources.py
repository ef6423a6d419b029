"""Opens a job's input as a stream of Arrow batches."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from mmbatch.jobs.listing import list_input
from mmbatch.jobs.locations import Location, without_secrets
from mmbatch.jobs.parquet_source import ParquetFiles
from mmbatch.models.errors import JobError, cause_of

BATCH_ROWS = 256


@dataclass(frozen=True)
class Rows:
    schema: pa.Schema
    read: Callable[[list[str]], Iterator[pa.RecordBatch]]  # these columns, from the first row
    folder: Path  # where relative media paths start

    def batches(self, columns: list[str], limit: int | None = None) -> Iterator[pa.RecordBatch]:
        left = sys.maxsize if limit is None else limit
        # Without any column a batch would lose its length.
        for batch in self.read(columns or self.schema.names[:1]) if left else ():
            yield batch.slice(0, min(left, len(batch)))
            if (left := left - len(batch)) <= 0:
                return


def open_rows(source: Any, output: Location | None = None) -> Rows:
    """`output` is left out where it lies inside an input folder."""
    rows = _open_path(source, output) if isinstance(source, str) else _open_object(source)
    for name in rows.schema.names:
        if rows.schema.names.count(name) > 1:
            raise JobError(f"The input has several columns named '{name}'. Rename all but one.")
    return rows


def _open_path(source: str, output: Location | None) -> Rows:
    listed, folder = list_input(source, output)
    if not (parts := [file for file in listed if file.named_alone or ParquetFiles.holds(file)]):
        raise JobError(f"The input {without_secrets(source)} has no Parquet files.")
    files = ParquetFiles(parts)
    return Rows(files.schema, files.read, folder)


def _open_object(source: Any) -> Rows:
    # A caller with such an object has imported its library; nobody else should pay for that.
    datasets, pandas = sys.modules.get("datasets"), sys.modules.get("pandas")
    if datasets and isinstance(source, datasets.Dataset):
        return _open_dataset(source)
    if pandas and isinstance(source, pandas.DataFrame):
        try:
            named_index = any(name is not None for name in source.index.names)
            source = pa.Table.from_pandas(source, preserve_index=named_index)
        except (pa.ArrowException, ValueError) as error:
            raise JobError(f"The input frame has no Arrow form: {cause_of(error)}") from error
    if not isinstance(source, pa.Table):
        raise JobError(
            "`input` must be a path, a pyarrow.Table, a datasets.Dataset or a pandas frame, "
            f"not {type(source).__name__}."
        )
    return Rows(
        source.schema, lambda names: iter(source.select(names).to_batches(BATCH_ROWS)), Path.cwd()
    )


def _open_dataset(dataset: Any) -> Rows:
    def read(names: list[str]) -> Iterator[pa.RecordBatch]:
        # Unlike `dataset.data`, this follows filters; unlike plain rows, it decodes no media.
        for table in dataset.with_format("arrow", columns=names).iter(BATCH_ROWS):
            yield from table.select(names).combine_chunks().to_batches()

    return Rows(dataset.features.arrow_schema, read, Path.cwd())
