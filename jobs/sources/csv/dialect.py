"""Finds the separator that suits a CSV file best, and its columns under that separator."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile, islice
from typing import NamedTuple

from mmbatch.jobs.sources.csv.header import SampleRow, count_wanted, find_header
from mmbatch.jobs.sources.csv.split import filled_width, split_rows
from mmbatch.jobs.spec.input_settings import CsvSettings

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 200
_SEP_LINE = re.compile(r'sep=([^"\r\n])[\r\n]')  # a first line that Excel knows


class Fit(NamedTuple):
    """How well a separator suits a file. An earlier field outweighs the later ones."""

    wanted_columns: int
    has_several_columns: bool
    share_of_even_rows: float  # those with as many cells as the header
    width: int


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    spaced: bool  # a space follows each delimiter
    header_line: int
    skipped_lines: int  # above the header, apart from `sep=`
    names: list[str]
    fit: Fit
    passed_over: int | None  # a line that names more wanted columns, but can't be the header


# Not csv.Sniffer: it gives up on a title above the header, and on a single column.
def find_dialect(
    sample: str, wanted: Sequence[str], settings: CsvSettings, *, prefer_tabs: bool
) -> Dialect | None:
    """None if no row of the sample can be the header."""
    sep_line = _SEP_LINE.match(sample)
    if settings.delimiter:
        candidates = settings.delimiter
    elif sep_line:
        candidates = sep_line[1]
    elif prefer_tabs:
        candidates = "\t" + DELIMITERS
    else:
        candidates = DELIMITERS

    lines = io.StringIO(sample, newline="").readlines()
    dialects = []
    for candidate in dict.fromkeys(candidates):
        dialect = _try_delimiter(lines, candidate, wanted, settings.header_line)
        if dialect:
            dialects.append(dialect)

    # Below the header of an even table all is data, though another separator may split its cells.
    last_header_line = len(lines)
    for dialect in dialects:
        if dialect.fit.has_several_columns and dialect.fit.share_of_even_rows == 1:
            last_header_line = min(last_header_line, dialect.header_line)
    possible = [dialect for dialect in dialects if dialect.header_line <= last_header_line]
    return max(possible, key=lambda dialect: dialect.fit, default=None)


def _try_delimiter(
    lines: list[str], delimiter: str, wanted: Sequence[str], header_line: int | None
) -> Dialect | None:
    rows = _sample_rows(lines, delimiter, header_line or 1)
    if not rows:
        return None
    header = rows[0] if header_line else find_header(rows, wanted)
    if header is None:
        return None
    body = [row for row in rows if row.line > header.line and not row.is_broken]
    wanted_columns = count_wanted(header.cells, wanted)

    # An empty cell at the header's end is a column only if some row fills it.
    width = filled_width(header.cells)
    even_rows = 0
    passed_over = None
    for row in body:
        width = max(width, min(filled_width(row.cells), len(header.cells)))
        if len(row.cells) == len(header.cells):
            even_rows += 1
        if passed_over is None and count_wanted(row.cells, wanted) > wanted_columns:
            passed_over = row.line
    names = [cell or f"column_{place}" for place, cell in enumerate(header.cells[:width], 1)]

    fit = Fit(
        wanted_columns=wanted_columns,
        has_several_columns=width > 1,
        share_of_even_rows=even_rows / len(body) if body else 1.0,
        width=width,
    )
    skipped_lines = header.line - 1
    if skipped_lines and lines[0].startswith("sep="):
        skipped_lines -= 1
    return Dialect(delimiter, header.is_prose, header.line, skipped_lines, names, fit, passed_over)


def _sample_rows(lines: list[str], delimiter: str, first_line: int) -> list[SampleRow]:
    rows = []
    numbered = split_rows(lines, delimiter, spaced=True)
    for number, split in islice(dropwhile(lambda row: row[0] < first_line, numbered), SAMPLE_ROWS):
        text = lines[number - 1]
        cells = text.split(delimiter) if isinstance(split, str) else split
        if cells[0] == "sep=" or (number == 1 and _SEP_LINE.match(text)):
            continue
        row = SampleRow(
            line=number,
            cells=[cell.strip() for cell in cells],
            follows_gap=number > 1 and _is_empty(lines[number - 2], delimiter),
            is_prose=0 < text.count(delimiter) == text.count(f"{delimiter} "),
            is_broken=isinstance(split, str),
        )
        rows.append(row)
    return rows


def _is_empty(line: str, delimiter: str) -> bool:
    return all(cell.strip() in ("", '""') for cell in line.split(delimiter))
