"""Opens a job's input as a stream of Arrow batches."""

import glob
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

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


def open_rows(source: Any, output: Path | None = None) -> Rows:
    """`output` is left out where it lies inside an input folder."""
    rows = _open_path(source, output) if isinstance(source, str) else _open_object(source)
    for name in rows.schema.names:
        if rows.schema.names.count(name) > 1:
            raise JobError(f"The input has several columns named '{name}'. Rename all but one.")
    return rows


def _open_path(source: str, output: Path | None) -> Rows:
    path = Path(source)
    if path.is_file():
        folder, paths = path.parent, [path]
    elif path.is_dir():
        folder, paths = path, _data_files(path, [path], output)
    else:
        folder = next(parent for parent in path.parents if parent.is_dir())
        pattern = str(path.relative_to(folder))
        if not glob.has_magic(pattern):
            raise JobError(f"The input {source} does not exist.")
        matches = [folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True)]
        paths = _data_files(folder, matches, output)
    if output and any(file.resolve().is_relative_to(output.resolve()) for file in paths):
        raise JobError(f"The input lies inside the output folder {output}. Choose another output.")
    if not paths:
        raise JobError(f"The input {source} has no Parquet files.")
    files = ParquetFiles(paths, folder)
    return Rows(files.schema, files.read, folder)


def _data_files(folder: Path, roots: list[Path], output: Path | None) -> list[Path]:
    """The Parquet files at or under `roots`. Names that start with _ or . are bookkeeping."""
    found = {file for root in roots for file in (root.rglob("*") if root.is_dir() else [root])}
    own_output = output.resolve() if output and output.resolve() != folder.resolve() else None
    return sorted(
        file
        for file in found
        if file.is_file()
        and not any(part.startswith(("_", ".")) for part in file.relative_to(folder).parts)
        and not (own_output and file.resolve().is_relative_to(own_output))
        and ParquetFiles.holds(file)
    )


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
