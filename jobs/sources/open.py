"""Works out which source a job's input is, and opens it as `Rows`.

A source that is a file format goes into `_format_of` and `_open_tables`. One that is a whole
folder goes into `_open_path`, and one that is no path into `open_rows`.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from mmbatch.jobs.sources.csv import CsvFiles
from mmbatch.jobs.sources.folder import FOLDER_COLUMNS, find_media, open_folder
from mmbatch.jobs.sources.huggingface import is_saved_dataset, open_named_dataset
from mmbatch.jobs.sources.in_memory import open_object
from mmbatch.jobs.sources.jsonl import JsonFiles
from mmbatch.jobs.sources.listing import InputFile, list_input
from mmbatch.jobs.sources.parquet import ParquetFiles, is_parquet
from mmbatch.jobs.sources.rows import Rows, TableFiles, repeated_name
from mmbatch.jobs.spec.input_settings import CsvSettings, DatasetSettings
from mmbatch.jobs.spec.locations import PART_NAME, Outputs, is_url, without_secrets
from mmbatch.models.errors import JobError


class Format(Enum):
    PARQUET = auto()
    JSON = auto()
    CSV = auto()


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
        rows = open_object(source, dataset)
    elif dataset != DatasetSettings() or not _is_path(source):
        rows = open_named_dataset(source, dataset)
    else:
        rows = _open_path(source, output, wanted, csv or CsvSettings())
    repeated = repeated_name(rows.schema.names)
    if repeated is not None:
        raise JobError(f"The input has several columns named '{repeated}'. Rename all but one.")
    return rows


def _is_path(source: str) -> bool:
    return os.path.isabs(source) or is_url(source) or os.path.exists(source)


def _open_path(source: str, output: Outputs, wanted: Sequence[str], csv: CsvSettings) -> Rows:
    files, folder = list_input(source, output)
    if is_saved_dataset(files):
        return open_named_dataset(source, DatasetSettings())

    by_format = defaultdict(list)
    for file in files:
        by_format[_format_of(file)].append(file)

    if _prefers_media(wanted, by_format[Format.PARQUET]):
        # Cameras give photos names such as _DSC0001.JPG.
        all_files, _ = list_input(source, output, hidden=".")
        media = find_media(all_files)
        is_empty_folder = not all_files and os.path.isdir(source)
        if media or is_empty_folder:
            return open_folder(media, len(all_files), folder, wanted)

    tables = _open_tables(source, by_format, wanted, csv)
    if tables:
        return Rows(tables.schema, tables.read, folder)

    media = find_media(files)
    if media:
        return open_folder(media, len(files), folder, wanted)
    raise JobError(
        f"The input {without_secrets(source)} has no Parquet files, and no JSON Lines, CSV or "
        "media files."
    )


def _format_of(file: InputFile) -> Format | None:
    """None for a file that is no table."""
    if file.suffix in (".jsonl", ".ndjson"):
        return Format.JSON
    if file.suffix in (".csv", ".tsv", ".tab"):
        return Format.CSV
    if is_parquet(file):
        return Format.PARQUET
    if file.suffix == ".json" and file.matched:
        return Format.JSON
    if not file.named_alone or find_media([file]):
        return None

    # The user named this very file, so it is meant as a table.
    if file.suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise JobError(f"The input {file.name} is a workbook. Save its sheet as CSV.")
    if file.suffix == ".json" or file.start(64).lstrip(b"\xef\xbb\xbf \r\n").startswith(b'{"'):
        return Format.JSON
    if file.suffix == ".txt":
        return Format.CSV
    return Format.PARQUET


def _open_tables(
    source: str,
    by_format: defaultdict[Format | None, list[InputFile]],
    wanted: Sequence[str],
    csv: CsvSettings,
) -> TableFiles | None:
    """The files of one format, as one table."""
    if by_format[Format.PARQUET]:
        return ParquetFiles(by_format[Format.PARQUET])
    if by_format[Format.JSON] and by_format[Format.CSV]:
        raise JobError(
            f"The input {without_secrets(source)} has both CSV and JSON files. Choose some with a "
            "glob, such as *.csv."
        )
    if by_format[Format.JSON]:
        return JsonFiles(by_format[Format.JSON], wanted)
    if by_format[Format.CSV]:
        return CsvFiles(by_format[Format.CSV], wanted, csv)
    return None


def _prefers_media(wanted: Sequence[str], parquet_files: list[InputFile]) -> bool:
    """Whether media files, if there are any, are the rows even where tables lie among them."""
    if not wanted or not set(wanted) <= set(FOLDER_COLUMNS):
        return False
    return all(map(_is_part_of_another_output, parquet_files))


def _is_part_of_another_output(file: InputFile) -> bool:
    is_in_subfolder = len(file.name.parts) != 1
    return is_in_subfolder and PART_NAME.fullmatch(file.name.name) is not None
