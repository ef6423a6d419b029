"""Finds a CSV file's separator and header, and splits its lines into cells."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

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
    names: list[str]
    fit: Fit


# Not csv.Sniffer: it gives up on a title above the header, and on a single column.
def find_dialect(
    sample: str, wanted: Sequence[str], *, delimiter: str | None, prefer_tabs: bool
) -> Dialect | None:
    """None if no row of the sample can be read."""
    sep_line = _SEP_LINE.match(sample)
    if delimiter:
        candidates = delimiter
    elif sep_line:
        candidates = sep_line[1]
    elif prefer_tabs:
        candidates = "\t" + DELIMITERS
    else:
        candidates = DELIMITERS

    best = None
    for candidate in candidates:
        dialect = _try_delimiter(sample, candidate, wanted)
        if dialect and (best is None or dialect.fit > best.fit):
            best = dialect
    return best


def _try_delimiter(sample: str, delimiter: str, wanted: Sequence[str]) -> Dialect | None:
    lines = io.StringIO(sample, newline="").readlines()
    rows = {}
    for number, cells in islice(split_rows(lines, delimiter, spaced=True), SAMPLE_ROWS):
        if cells and cells[0] != "sep=":
            rows[number] = cells
    if not rows:
        return None

    header_line = _find_header(rows, wanted)
    header = rows[header_line]
    body = [cells for number, cells in rows.items() if number > header_line]

    # An empty cell at the header's end is a column only if some row fills it.
    width = filled_width(header)
    even_rows = 0
    for cells in body:
        width = max(width, min(filled_width(cells), len(header)))
        if len(cells) == len(header):
            even_rows += 1
    names = [cell.strip() or f"column_{place}" for place, cell in enumerate(header[:width], 1)]

    header_text = lines[header_line - 1]
    spaced = 0 < header_text.count(delimiter) == header_text.count(f"{delimiter} ")
    fit = Fit(
        wanted_columns=_count_wanted(header, wanted),
        has_several_columns=width > 1,
        share_of_even_rows=even_rows / len(body) if body else 1.0,
        width=width,
    )
    return Dialect(delimiter, spaced, header_line, names, fit)


def _find_header(rows: dict[int, list[str]], wanted: Sequence[str]) -> int:
    """The line of the row that names most wanted columns, or else of the first of usual width."""
    widths = sorted(map(filled_width, rows.values()))
    usual_width = widths[(len(widths) - 1) * 3 // 4]

    def rank(number: int) -> tuple[int, bool]:
        cells = rows[number]
        return _count_wanted(cells, wanted), filled_width(cells) >= usual_width

    return max(rows, key=rank)


def _count_wanted(cells: list[str], wanted: Sequence[str]) -> int:
    return len({cell.strip() for cell in cells}.intersection(wanted))


# Not pyarrow.csv: there, a stray quote merges rows without an error.
def split_rows(
    lines: Iterable[str], delimiter: str, *, spaced: bool
) -> Iterator[tuple[int, list[str] | None]]:
    """Each row that is not empty, with the number of its first line.

    The cells are None if the row's quotes don't pair up. That costs its first line and no other.
    """
    unread = enumerate(lines, 1)
    to_read_again: deque[tuple[int, str]] = deque()
    row_lines: list[tuple[int, str]] = []

    def next_line() -> str | None:
        numbered = to_read_again.popleft() if to_read_again else next(unread, None)
        if numbered is None:
            return None
        row_lines.append(numbered)
        return numbered[1]

    while True:
        reader = csv.reader(
            iter(next_line, None), delimiter=delimiter, strict=True, skipinitialspace=spaced
        )
        try:
            for cells in reader:
                if filled_width(cells):
                    yield row_lines[0][0], cells
                row_lines.clear()
            return
        except csv.Error:
            yield row_lines[0][0], None
            to_read_again.extendleft(reversed(row_lines[1:]))
            row_lines.clear()


def filled_width(cells: list[str]) -> int:
    """The number of cells, without empty ones at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width
