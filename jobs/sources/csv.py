"""Reads CSV and TSV files as spreadsheets save them. Every column is text."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.rows import PROBLEM, Record, batches_of
from mmbatch.jobs.sources.text_files import NOT_TEXT, guessed_encoding, marked_encoding, open_text
from mmbatch.jobs.spec.input_settings import CsvSettings
from mmbatch.models.errors import JobError

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 200
SAMPLE_CHARACTERS = 1 << 20
CELL_CHARACTERS = 1 << 28  # a cell may hold a data: URL
_STATED = re.compile(r'sep=([^"\r\n])[\r\n]')  # a first line that Excel knows

_Line = tuple[int, list[str] | None]
"""A row's first line number and its cells; None if its quotes don't pair up."""


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    spaced: bool  # a space follows each delimiter
    header_line: int
    names: list[str]
    fitness: tuple[float, ...]


class CsvFiles:
    """Columns that a file lacks are null, and so are empty cells."""

    def __init__(self, files: list[InputFile], wanted: Sequence[str], settings: CsvSettings):
        csv.field_size_limit(max(csv.field_size_limit(), CELL_CHARACTERS))
        self._files = []
        for file in files:
            encoding = marked_encoding(file) or settings.encoding or guessed_encoding(file)
            with open_text(file, encoding) as text:
                sample = text.read(SAMPLE_CHARACTERS)
            order = DELIMITERS if file.suffix == ".csv" else f"\t{DELIMITERS}"
            order = stated[1] if (stated := _STATED.match(sample)) else order
            layouts = filter(
                None, (_layout(sample, d, wanted) for d in settings.delimiter or order)
            )
            if layout := max(layouts, key=lambda one: one.fitness, default=None):
                _check_header(file, layout.names)
                self._files.append((file, encoding, layout))
            elif sample.strip(f"{DELIMITERS} \r\n"):
                raise JobError(f"The input {file.path} has no header row that can be read.")
        names = [name for *_, layout in self._files for name in layout.names] or wanted
        self.schema = pa.schema(dict.fromkeys(names, pa.string()))

    def read(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        return batches_of(self._records(), self.schema, names)

    def _records(self) -> Iterator[Record]:
        for file, encoding, layout in self._files:
            with open_text(file, encoding) as text:
                for number, cells in _rows(text, layout.delimiter, layout.spaced):
                    if number > layout.header_line:
                        yield _record(cells, layout.names, f"line {number} of {file.shown}")


def _record(cells: list[str] | None, names: list[str], place: str) -> Record:
    if cells is None:
        return {PROBLEM: f"{place} has a quote that is not closed, or text after a closing one"}, 0
    row = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
    if unread := [name for name, cell in row.items() if NOT_TEXT.search(cell)]:
        row = {name: cell for name, cell in row.items() if name not in unread}
        row[PROBLEM] = f"{place} has bytes that are not text; set csv.encoding"
    if (count := _width(cells)) > len(names):
        row[PROBLEM] = f"{place} has {count} cells, and the header {len(names)}; quote its text"
    return row, sum(map(len, cells))


def _rows(text: Iterable[str], delimiter: str, spaced: bool) -> Iterator[_Line]:
    """Rows that are not empty. A stray quote costs its own line, and swallows no others."""
    source, again = enumerate(text, 1), deque[tuple[int, str]]()
    taken: list[tuple[int, str]] = []

    def next_line() -> str | None:
        if entry := again.popleft() if again else next(source, None):
            taken.append(entry)
        return entry[1] if entry else None

    while True:
        lines = iter(next_line, None)
        try:
            for cells in csv.reader(
                lines, delimiter=delimiter, strict=True, skipinitialspace=spaced
            ):
                if _width(cells):
                    yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error:
            yield taken[0][0], None
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _layout(sample: str, delimiter: str, wanted: Sequence[str]) -> _Layout | None:
    """The header is the row that names most wanted columns, or else the first of usual width."""
    lines = islice(_rows(io.StringIO(sample, newline=""), delimiter, True), SAMPLE_ROWS)
    if not (rows := [(number, cells) for number, cells in lines if cells and cells[0] != "sep="]):
        return None
    usual = sorted(_width(cells) for _, cells in rows)[(len(rows) - 1) * 3 // 4]

    def merit(cells: list[str]) -> tuple[int, bool]:
        return len({cell.strip() for cell in cells}.intersection(wanted)), _width(cells) >= usual

    line, header = max(rows, key=lambda row: merit(row[1]))
    body = [cells for number, cells in rows if number > line]
    width = max([_width(header), *(min(_width(cells), len(header)) for cells in body)])
    names = [cell.strip() or f"column_{place}" for place, cell in enumerate(header[:width], 1)]
    agreeing = sum(len(cells) == len(header) for cells in body) / len(body) if body else 1.0
    raw = next(islice(io.StringIO(sample, newline=""), line - 1, None))
    spaced = 0 < raw.count(delimiter) == raw.count(f"{delimiter} ")
    return _Layout(delimiter, spaced, line, names, (merit(header)[0], width > 1, agreeing, width))


def _check_header(file: InputFile, names: list[str]) -> None:
    if any(NOT_TEXT.search(name) or "\0" in name for name in names):
        raise JobError(f"The header of {file.path} is not text. If it is a CSV, set csv.encoding.")
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise JobError(f"{file.path} has several columns named '{repeated}'. Rename all but one.")


def _width(cells: list[str]) -> int:
    """Without empty cells at the end."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)
