"""Reads an object that a Python caller gives: an Arrow table, a pandas frame or a dataset."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from mmbatch.jobs.sources.huggingface import open_dataset
from mmbatch.jobs.sources.rows import BATCH_ROWS, Rows
from mmbatch.jobs.spec.input_settings import DatasetSettings
from mmbatch.models.errors import JobError, cause_of


def open_object(source: Any, settings: DatasetSettings) -> Rows:
    # A caller with such an object has imported its library; nobody else should pay for that.
    datasets = sys.modules.get("datasets")
    pandas = sys.modules.get("pandas")
    if datasets and isinstance(source, datasets.Dataset | datasets.DatasetDict):
        return open_dataset(source, settings, Path.cwd())
    if pandas and isinstance(source, pandas.DataFrame):
        return _open_table(_frame_as_table(source))
    if isinstance(source, pa.Table):
        return _open_table(source)
    raise JobError(
        "`input` must be a path, a pyarrow.Table, a datasets.Dataset or a pandas frame, "
        f"not {type(source).__name__}."
    )


def _frame_as_table(frame: Any) -> pa.Table:
    has_named_index = any(name is not None for name in frame.index.names)
    try:
        return pa.Table.from_pandas(frame, preserve_index=has_named_index)
    except (pa.ArrowException, ValueError) as error:
        raise JobError(f"The input frame has no Arrow form: {cause_of(error)}") from error


def _open_table(table: pa.Table) -> Rows:
    def read(names: list[str]) -> Iterator[pa.RecordBatch]:
        yield from table.select(names).to_batches(BATCH_ROWS)

    return Rows(table.schema, read, Path.cwd())
