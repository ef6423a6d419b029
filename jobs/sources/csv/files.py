"""Reads CSV and TSV files as spreadsheets save them. Every column is text."""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from mmbatch.jobs.sources.csv.dialect import DELIMITERS, Dialect, find_dialect
from mmbatch.jobs.sources.csv.split import filled_width, split_rows
from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.rows import PROBLEM, Record, batches_of, repeated_name
from mmbatch.jobs.sources.text_files import NOT_TEXT, find_encoding, open_text
from mmbatch.jobs.spec.input_settings import CsvSettings
from mmbatch.models.errors import JobError

SAMPLE_CHARACTERS = 1 << 20

logger = logging.getLogger("mmbatch")


class _CsvFile(NamedTuple):
    file: InputFile
    encoding: str
    dialect: Dialect


class CsvFiles:
    """Columns that a file lacks are null, and so are empty cells."""

    def __init__(self, files: list[InputFile], wanted: Sequence[str], settings: CsvSettings):
        self._files = []
        names = []
        for file in files:
            inspected = _inspect(file, wanted, settings)
            if inspected:
                self._files.append(inspected)
                names += inspected.dialect.names
        self.schema = pa.schema(dict.fromkeys(names or wanted, pa.string()))

    def read(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        return batches_of(self._records(), self.schema, names)

    def _records(self) -> Iterator[Record]:
        for file, encoding, dialect in self._files:
            file_name = file.shown
            with open_text(file, encoding) as text:
                for number, cells in split_rows(text, dialect.delimiter, spaced=dialect.spaced):
                    if number > dialect.header_line:
                        yield _record(cells, dialect.names, f"line {number} of {file_name}")


def _inspect(file: InputFile, wanted: Sequence[str], settings: CsvSettings) -> _CsvFile | None:
    """None for an empty file."""
    encoding = find_encoding(file, settings.encoding)
    with open_text(file, encoding) as text:
        sample = text.read(SAMPLE_CHARACTERS)
    dialect = find_dialect(sample, wanted, settings, prefer_tabs=file.suffix != ".csv")
    if dialect is None:
        if sample.strip(f"{DELIMITERS} \r\n"):
            raise JobError(f"The input {file.path} has no header row that can be read.")
        return None
    if any(NOT_TEXT.search(name) or "\0" in name for name in dialect.names):
        raise JobError(f"The header of {file.path} is not text. If it is a CSV, set csv.encoding.")
    repeated = repeated_name(dialect.names)
    if repeated is not None:
        raise JobError(f"{file.path} has several columns named '{repeated}'. Rename all but one.")
    if dialect.passed_over:
        raise JobError(_header_in_doubt(file, dialect, wanted))
    if dialect.skipped_lines and not settings.header_line:
        lines = "1 line" if dialect.skipped_lines == 1 else f"{dialect.skipped_lines} lines"
        logger.warning("Skipped %s above the header of %s.", lines, file.shown)
    return _CsvFile(file, encoding, dialect)


def _header_in_doubt(file: InputFile, dialect: Dialect, wanted: Sequence[str]) -> str:
    missing = ", ".join(f"'{name}'" for name in wanted if name not in dialect.names)
    return (
        f"The job names {missing}, which {file.path} lacks. Its columns, in line "
        f"{dialect.header_line}, are: {', '.join(dialect.names)}. Line {dialect.passed_over} holds "
        "such a name, but it is taken for data, because the lines above it look like part of the "
        "same table. If it is the header, set csv.header_line to its number."
    )


def _record(cells: list[str] | str, names: list[str], place: str) -> Record:
    if isinstance(cells, str):
        return {PROBLEM: f"{place} {cells}"}, 0
    row = {}
    for name, cell in zip(names, cells, strict=False):
        if NOT_TEXT.search(cell):
            row[PROBLEM] = f"{place} has bytes that are not text; set csv.encoding"
        elif cell:
            row[name] = cell
    width = filled_width(cells)
    if width > len(names):
        row[PROBLEM] = f"{place} has {width} cells, and the header {len(names)}; quote its text"
    return row, sum(map(len, cells))
