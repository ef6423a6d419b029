"""Works out what form a job's input has, and opens it."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from mmbatch.jobs.sources import folder as folder_source
from mmbatch.jobs.sources import huggingface as dataset_source
from mmbatch.jobs.sources.csv import CsvFiles
from mmbatch.jobs.sources.jsonl import JsonFiles
from mmbatch.jobs.sources.listing import InputFile, list_input
from mmbatch.jobs.sources.parquet import ParquetFiles
from mmbatch.jobs.sources.rows import BATCH_ROWS, Rows
from mmbatch.jobs.spec.input_settings import CsvSettings, DatasetSettings
from mmbatch.jobs.spec.job import Job
from mmbatch.jobs.spec.locations import PART_NAME, Outputs, is_url, without_secrets
from mmbatch.models.errors import JobError, cause_of

__all__ = ["Rows", "open_input", "open_rows"]


def open_input(job: Job, excluded: Outputs) -> Rows:
    wanted = dict.fromkeys(name for names in job.named_columns().values() for name in names)
    return open_rows(job.input, excluded, list(wanted), job.csv, job.dataset)


def open_rows(
    source: Any,
    output: Outputs = None,
    wanted: Sequence[str] = (),
    csv: CsvSettings | None = None,
    dataset: DatasetSettings | None = None,
) -> Rows:
    """`output` is left out where it lies inside an input folder.

    `wanted` are the columns that the job names. They tell a CSV's header from a title above it,
    and a folder of media from a folder of tables.
    """
    dataset = dataset or DatasetSettings()
    if not isinstance(source, str):
        rows = _open_object(source, dataset)
    elif dataset != DatasetSettings() or not (
        os.path.isabs(source) or is_url(source) or os.path.exists(source)
    ):
        rows = dataset_source.open_named(source, dataset)
    else:
        rows = _open_path(source, output, wanted, csv or CsvSettings())
    for name in rows.schema.names:
        if rows.schema.names.count(name) > 1:
            raise JobError(f"The input has several columns named '{name}'. Rename all but one.")
    return rows


def _open_path(source: str, output: Outputs, wanted: Sequence[str], csv: CsvSettings) -> Rows:
    listed, folder = list_input(source, output)
    if dataset_source.is_saved(listed):
        return dataset_source.open_named(source, DatasetSettings())
    forms = [(file, _form_of(file)) for file in listed]
    found = {form for _, form in forms}
    # Other jobs' outputs may lie among the media.
    tables = (file.name for file, form in forms if form == "parquet")
    is_table = any(len(name.parts) == 1 or not PART_NAME.fullmatch(name.name) for name in tables)
    if wanted and set(wanted) <= set(folder_source.COLUMNS) and not is_table:
        # Cameras give photos names such as _DSC0001.JPG.
        every = list_input(source, output, hidden=".")[0]
        media = folder_source.media_files(every)
        if media or (not every and os.path.isdir(source)):
            return folder_source.open_folder(media, len(every), folder, wanted)
    if "parquet" not in found and {"csv", "json"} <= found:
        raise JobError(
            f"The input {without_secrets(source)} has both CSV and JSON files. Choose some with a "
            "glob, such as *.csv."
        )
    files: ParquetFiles | JsonFiles | CsvFiles
    if parts := [file for file, form in forms if form == "parquet"]:
        files = ParquetFiles(parts)
    elif parts := [file for file, form in forms if form == "json"]:
        files = JsonFiles(parts, wanted)
    elif parts := [file for file, form in forms if form == "csv"]:
        files = CsvFiles(parts, wanted, csv)
    elif media := folder_source.media_files(listed):
        return folder_source.open_folder(media, len(listed), folder, wanted)
    else:
        raise JobError(
            f"The input {without_secrets(source)} has no Parquet files, and no JSON Lines, CSV or "
            "media files."
        )
    return Rows(files.schema, files.read, folder)


def _form_of(file: InputFile) -> str | None:
    if file.suffix in (".jsonl", ".ndjson"):
        return "json"
    if file.suffix in (".csv", ".tsv", ".tab"):
        return "csv"
    if ParquetFiles.holds(file):
        return "parquet"
    if not file.named_alone or folder_source.media_files([file]):
        return "json" if file.suffix == ".json" and file.matched else None
    if file.suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise JobError(f"The input {file.name} is a workbook. Save its sheet as CSV.")
    if file.suffix == ".json" or file.start(64).lstrip(b"\xef\xbb\xbf \r\n").startswith(b'{"'):
        return "json"
    return "csv" if file.suffix == ".txt" else "parquet"


def _open_object(source: Any, settings: DatasetSettings) -> Rows:
    # A caller with such an object has imported its library; nobody else should pay for that.
    datasets, pandas = sys.modules.get("datasets"), sys.modules.get("pandas")
    if datasets and isinstance(source, datasets.Dataset | datasets.DatasetDict):
        return dataset_source.open_dataset(source, settings, Path.cwd())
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
