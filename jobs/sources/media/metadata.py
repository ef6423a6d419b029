"""The `metadata.jsonl` or `metadata.csv` of a media folder, as `datasets` lays it out."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from mmbatch.jobs.sources.csv.files import CsvFiles
from mmbatch.jobs.sources.jsonl import JsonFiles
from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.parquet.files import ParquetFiles
from mmbatch.jobs.sources.rows import PROBLEM, TableFiles
from mmbatch.jobs.spec.input_settings import CsvSettings
from mmbatch.models.errors import JobError, cause_of

METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
FILE_COLUMNS = ("file_name", "filename", "file", "path")  # the first that a table has

Line = dict[str, Any]


def key_of(name: str) -> str:
    """Equal for a file's name as a disk lists it and as people type it, also on Windows."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")))


class Metadata:
    """Those of the `wanted` columns that any of the tables has. It holds them in memory."""

    def __init__(self, media: list[InputFile], wanted: Sequence[str], csv: CsvSettings) -> None:
        self.lines: dict[str, list[Line]] = defaultdict(list)  # by `key_of` their file
        self.problems: list[str] = []  # of the lines that name no file
        schemas = [pa.schema([])]
        for file in _tables_above(media) if wanted else []:
            table = _open(file, wanted, csv)
            names = [name for name in wanted if name in table.schema.names]
            if names:
                schemas.append(pa.schema([table.schema.field(name) for name in names]))
                self._add_lines(file, table, names)
        try:
            self.schema = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise JobError(f"The input's metadata files don't agree: {cause_of(error)}") from None

    def _add_lines(self, file: InputFile, table: TableFiles, names: list[str]) -> None:
        column = next((name for name in FILE_COLUMNS if name in table.schema.names), None)
        if column is None:
            raise JobError(
                f"{file.shown} has no column 'file_name' that says which file a line is about, "
                f"only {', '.join(table.schema.names)}."
            )
        for batch in table.read(list(dict.fromkeys([column, *names]))):
            for line in batch.to_pylist():
                named = str(line[column] or "").strip()
                if line.get(PROBLEM) or not named:
                    self.problems.append(
                        line.get(PROBLEM) or f"a line of {file.shown} has no {column}"
                    )
                else:
                    key = key_of(f"{PurePosixPath(file.shown).parent}/{named}")
                    self.lines[key].append({name: line[name] for name in names})


def _tables_above(media: list[InputFile]) -> list[InputFile]:
    """A glob lists none, so they are looked for in each folder that leads to a media file."""
    folders: set[PurePosixPath] = set()
    for parent in {file.name.parent for file in media}:
        folders.update([parent, *parent.parents])
    candidates = [
        media[0].other(folder / name) for folder in sorted(folders) for name in METADATA_NAMES
    ]
    return [file for file in candidates if file.exists()]


def _open(file: InputFile, wanted: Sequence[str], csv: CsvSettings) -> TableFiles:
    if file.suffix == ".jsonl":
        return JsonFiles([file], FILE_COLUMNS[:1])
    if file.suffix == ".csv":
        return CsvFiles([file], [FILE_COLUMNS[0], *wanted], csv)
    return ParquetFiles([file])
