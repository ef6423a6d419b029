"""Splits the lines of a CSV file into rows, in time that is linear whatever its quotes."""

import csv
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile

ROW_CHARACTERS = 1 << 28  # a cell may hold a data: URL
MOST_CELLS = 16_384  # in a row of several lines; a spreadsheet has no more columns
HELD_BYTES = 1 << 20  # lines that wait for a closing quote go to disk beyond this

STRAY_QUOTE = "has a quote that is not closed, or text after a closing one"
TOO_LONG = f"starts a row of more than {ROW_CHARACTERS:,} characters"

Row = tuple[int, list[str] | str]
"""The number of its first line, and its cells or else what is wrong with it."""


# Not pyarrow.csv: there, a stray quote merges rows without an error.
def split_rows(lines: Iterable[str], delimiter: str, *, spaced: bool) -> Iterator[Row]:
    """Each row that is not empty. A stray quote costs its own line and no other."""
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARACTERS))
    for number, cells in _Splitter(lines, delimiter, spaced=spaced).rows():
        if isinstance(cells, str) or filled_width(cells):
            yield number, cells


def filled_width(cells: list[str]) -> int:
    """The number of cells, without empty ones at the end."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


class _Splitter:
    def __init__(self, lines: Iterable[str], delimiter: str, *, spaced: bool) -> None:
        self._unread = enumerate(lines, 1)
        self._put_back: tuple[int, str] | None = None
        self._feed: list[str] = []
        self._line_reader = csv.reader(
            iter(self._feed.pop, None), delimiter=delimiter, strict=True, skipinitialspace=spaced
        )

    def rows(self) -> Iterator[Row]:
        for numbered in self._unread:
            self._put_back = numbered
            while self._put_back:
                number, line = self._put_back
                self._put_back = None
                cells, is_open = self._split_line(line)
                if is_open:
                    yield from self._rows_from_open_quote(number, line)
                else:
                    yield number, cells

    def _split_line(self, line: str) -> tuple[list[str] | str, bool]:
        """Its cells or its fault, and whether it ends inside quotes."""
        if len(line) > ROW_CHARACTERS:
            return TOO_LONG, False
        self._feed[:] = ['"', line]  # the reader takes the quote only to close a cell
        try:
            cells = next(self._line_reader)
        except csv.Error:
            return STRAY_QUOTE, False
        return cells, not self._feed

    def _rows_from_open_quote(self, first_number: int, first_line: str) -> Iterator[Row]:
        with SpooledTemporaryFile(
            HELD_BYTES, "w+", encoding="utf-8", errors="surrogatepass", newline=""
        ) as held:
            size = held.write(first_line)
            cell_count = 1
            is_closed = False
            for number, line in self._unread:
                if '"' in line:
                    cells, is_open = self._split_line('"' + line)
                    cell_count += len(cells) - 1
                    if isinstance(cells, str) or cell_count > MOST_CELLS:
                        self._put_back = number, line
                        break
                    is_closed = not is_open
                size += held.write(line)
                if is_closed:
                    break
            held.seek(0)
            if not is_closed:
                yield from self._rows_of_one_line(first_number, held)
            elif size > ROW_CHARACTERS:
                yield first_number, TOO_LONG
            else:
                yield first_number, next(csv.reader(held, self._line_reader.dialect))

    def _rows_of_one_line(self, first_number: int, lines: Iterable[str]) -> Iterator[Row]:
        """No quote that opens in these lines is closed: it would run on as the first one did."""
        for number, line in enumerate(lines, first_number):
            cells, is_open = self._split_line(line)
            yield number, STRAY_QUOTE if is_open else cells
