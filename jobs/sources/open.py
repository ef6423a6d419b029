"""Works out which source a job's input is, and opens it as `Rows`.

A source that is a file format goes into `_format_of` and `_open_tables`. One that is a whole
folder goes into `_open_path`, and one that is no path into `open_rows`.
"""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from functools import cache
from itertools import filterfalse
from typing import Any

from mmbatch.jobs.sources.csv.files import CsvFiles
from mmbatch.jobs.sources.huggingface import is_saved_dataset, open_named_dataset
from mmbatch.jobs.sources.in_memory import open_object
from mmbatch.jobs.sources.jsonl import JsonFiles
from mmbatch.jobs.sources.listing import InputFile, list_input
from mmbatch.jobs.sources.media.archives import about_archives, is_archive, is_tar
from mmbatch.jobs.sources.media.folder import (
    FOLDER_COLUMNS,
    MediaFile,
    as_wanted,
    find_media,
    glob_for,
    open_folder,
)
from mmbatch.jobs.sources.media.metadata import METADATA_NAMES
from mmbatch.jobs.sources.media.webdataset import open_shards
from mmbatch.jobs.sources.parquet.files import ParquetFiles
from mmbatch.jobs.sources.parquet.reading import is_parquet
from mmbatch.jobs.sources.parquet.table_formats import open_logged_table, open_parquet_files
from mmbatch.jobs.sources.rows import Rows, TableFiles, repeated_name, with_plain_layouts
from mmbatch.jobs.spec.input_settings import CsvSettings, DatasetSettings
from mmbatch.jobs.spec.locations import PART_NAME, Location, Outputs, is_url, without_secrets
from mmbatch.models.errors import JobError
from mmbatch.pipeline.media.sniff import CELL_MODALITIES, DOCUMENT, MODALITIES, modality_of_name

logger = logging.getLogger("mmbatch")


class Format(Enum):
    PARQUET = auto()
    JSON = auto()
    CSV = auto()
    ARCHIVE = auto()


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
    return with_plain_layouts(rows)


def _is_path(source: str) -> bool:
    return os.path.isabs(source) or is_url(source) or os.path.exists(source)


def _open_path(source: str, output: Outputs, wanted: Sequence[str], csv: CsvSettings) -> Rows:
    files, folder = list_input(source, output)
    if is_saved_dataset(files):
        return open_named_dataset(source, DatasetSettings())
    if not any(file.matched for file in files):
        logged = open_logged_table(source)
        if logged:
            return Rows(logged.schema, logged.read, folder)

    by_format = defaultdict(list)
    for file in files:
        by_format[_format_of(file)].append(file)
    archives = by_format[Format.ARCHIVE]

    parquet_files = [file for file in by_format[Format.PARQUET] if not _is_of_another_output(file)]

    @cache
    def all_files() -> list[InputFile]:
        return list_input(source, output, hidden=".")[0]  # cameras write _DSC0001.JPG

    media = cache(lambda: find_media(all_files()))

    def media_rows() -> Rows | None:
        is_wanted = any(modality in wanted for _, modality in as_wanted(media(), wanted))
        if any(map(is_tar, archives)) and not is_wanted:
            _warn_of(list(filterfalse(is_tar, archives)))
            return open_shards(list(filter(is_tar, archives)), folder, wanted)
        is_empty_folder = not all_files() and os.path.isdir(source)
        if not (media() or (is_empty_folder and not set(wanted).isdisjoint(FOLDER_COLUMNS))):
            return None
        _warn_of(archives)
        return open_folder(media(), all_files(), folder, wanted, csv)

    # Among photos or clips, a CSV or JSON file is the input only if the job needs more columns.
    tables = None
    needs_no_table = set(wanted) <= {"path", *MODALITIES} and not parquet_files
    if not (needs_no_table and any(modality != DOCUMENT for _, modality in media())):
        tables = _open_tables(source, by_format, wanted, csv)
    if tables:
        if _may_only_describe(tables, parquet_files, files, wanted):
            rows = media_rows()
            if rows and set(wanted) <= set(rows.schema.names):
                return rows
        _check_for_media_beside(tables, files, archives, folder, wanted)
        _warn_of(archives)
        if isinstance(tables, ParquetFiles):
            return Rows(tables.schema, tables.read, folder, tables.row_count, tables.row_files)
        return Rows(tables.schema, tables.read, folder)

    rows = media_rows()
    if rows:
        return rows
    if archives:
        raise JobError(
            f"The input {without_secrets(source)} has no rows: {about_archives(archives)}"
        )
    raise JobError(
        f"The input {without_secrets(source)} has no Parquet files, and no JSON Lines, CSV or "
        "media files."
    )


def _format_of(file: InputFile) -> Format | None:
    """None for a file that is neither a table nor an archive."""
    if file.named_alone and file.suffix in (".xlsx", ".xls", ".xlsm", ".ods", ".numbers"):
        raise JobError(f"The input {file.name} is a workbook. Save its sheet as CSV.")
    if is_archive(file):
        return Format.ARCHIVE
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
        return open_parquet_files(by_format[Format.PARQUET])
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


def _check_for_media_beside(
    tables: TableFiles,
    files: list[InputFile],
    archives: list[InputFile],
    folder: Location,
    wanted: Sequence[str],
) -> None:
    """A job that names `image`, which the tables lack, may mean the photos that lie among them."""
    missing = [
        name for name in CELL_MODALITIES if name in wanted and name not in tables.schema.names
    ]
    if not missing:
        return
    media = []
    for file in files:
        modality = modality_of_name(file.name.name)
        if modality in missing or (modality == "video" and "audio" in missing):
            media.append(MediaFile(file, modality))
    if not media and not archives:
        return
    cause = (
        f"The input's tables have no column '{missing[0]}', only {', '.join(tables.schema.names)}."
    )
    if not media:
        raise JobError(f"{cause} Beside them, {about_archives(archives)}")
    pattern = without_secrets(f"{folder}/{glob_for(media)}")
    raise JobError(
        f"{cause} To read the media files that lie beside them instead, choose those "
        f"with a glob, in quotes: --input '{pattern}'. Their columns are 'path' and '{missing[0]}'."
    )


def _warn_of(archives: list[InputFile]) -> None:
    if archives:
        logger.warning("Some of the input is left out: %s", about_archives(archives))


def _may_only_describe(
    tables: TableFiles,
    parquet_files: list[InputFile],
    files: list[InputFile],
    wanted: Sequence[str],
) -> bool:
    """Whether the job may mean media among the tables, since they lack some of its columns."""
    if set(wanted) <= set(tables.schema.names):
        return False
    # img2dataset leaves 00000.parquet beside 00000.tar, or beside the folder 00000.
    shards = {file.name.parent for file in files}
    shards.update(file.name.with_suffix("") for file in files if file.suffix == ".tar")
    return all(
        file.name.name in METADATA_NAMES or file.name.with_suffix("") in shards
        for file in parquet_files
    )


def _is_of_another_output(file: InputFile) -> bool:
    is_in_subfolder = len(file.name.parts) != 1
    return is_in_subfolder and PART_NAME.fullmatch(file.name.name) is not None
