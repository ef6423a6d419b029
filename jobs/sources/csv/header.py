"""Tells a CSV file's header from the titles above it, and from the data below it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mmbatch.jobs.sources.csv.split import filled_width

_NUMBER_OR_DATE = re.compile(r"[-+]?\d[\d.,:/ TZ%+-]*")
_FILE_OR_URL = re.compile(r"https?://\S+|\S+\.(?:jpe?g|png|webp|mp[34]|mov|wav|flac)", re.I)


class SampleRow(NamedTuple):
    line: int
    cells: list[str]  # without space around them
    follows_gap: bool  # the line above it is empty
    is_prose: bool  # a space follows each separator
    is_broken: bool  # its quotes don't pair up, so its cells are a guess


def find_header(rows: list[SampleRow], wanted: Sequence[str]) -> SampleRow | None:
    """Of the rows with only titles above them: the one that names most wanted columns, or else
    the first of usual width."""
    usual_width = _usual_width(rows)

    def rank(index: int) -> tuple[int, int]:
        cells = rows[index].cells
        return count_wanted(cells, wanted), min(filled_width(cells), usual_width)

    for index in sorted(range(len(rows)), key=rank, reverse=True):
        if not rows[index].is_broken and _has_only_titles_above(rows, index, wanted):
            return rows[index]
    return None


def count_wanted(cells: list[str], wanted: Sequence[str]) -> int:
    return len(set(wanted).intersection(cells))


def _has_only_titles_above(rows: list[SampleRow], index: int, wanted: Sequence[str]) -> bool:
    """A row that is much narrower than the table is a title. A wider one may be the real header,
    so other signs must speak against that: one if it is a little narrower, and else two."""
    header = rows[index]
    body = rows[index + 1 :]
    width = filled_width(header.cells)
    body_width = _usual_width(body) if body else 2
    rivals = []
    signs_needed = 0
    for row in rows[:index]:
        needed = _signs_needed(row, width, body_width)
        if needed:
            rivals.append(row)
            signs_needed = max(signs_needed, needed)
    if not rivals:
        return True
    if any(map(_is_value, header.cells)):
        return False

    is_double_spaced = bool(body) and all(row.follows_gap for row in body)
    has_gap = any(row.follows_gap for row in rows[: index + 1] if row.line > rivals[-1].line)
    signs = [
        has_gap and not is_double_spaced,
        all(_looks_like_title(row, header) for row in rivals),
        count_wanted(header.cells, wanted) > 1 or _heads_values(header, rivals, body),
    ]
    return sum(signs) >= signs_needed


def _signs_needed(row: SampleRow, header_width: int, body_width: int) -> int:
    filled = sum(map(bool, row.cells))
    if filled == 1 and row.cells[0].startswith("# "):  # a comment
        return 0
    if filled >= header_width or filled >= max(body_width, 2):
        return 2
    # pandas and R leave the first column without a name.
    lacks_one_name = filled == header_width - 1 and (filled > 1 or not row.cells[0])
    if lacks_one_name or filled >= body_width:
        return 1
    return 0


def _looks_like_title(row: SampleRow, header: SampleRow) -> bool:
    """Such as `# by hand`, `Author:,Kim`, `Saved,2024-05-01` or `Photos of May, by Kim`."""
    filled = [cell for cell in row.cells if cell]
    if not filled or filled[0].startswith("#") or filled[0].endswith(":"):
        return True
    is_one_phrase = len(filled) == 1 or (row.is_prose and not header.is_prose)
    if is_one_phrase:
        return " " in filled[0]
    return any(map(_NUMBER_OR_DATE.fullmatch, filled))


def _heads_values(header: SampleRow, above: list[SampleRow], body: list[SampleRow]) -> bool:
    """Whether some column holds numbers or files from the next row on, and none before."""
    for column, name in enumerate(header.cells):
        below = _column(body, column)
        has_values = name and below and all(map(_is_value, below))
        if has_values and not any(map(_is_value, _column(above, column))):
            return True
    return False


def _is_value(cell: str) -> bool:
    return bool(_NUMBER_OR_DATE.fullmatch(cell) or _FILE_OR_URL.fullmatch(cell))


def _column(rows: list[SampleRow], column: int) -> list[str]:
    """Its cells that are not empty."""
    return [row.cells[column] for row in rows if column < len(row.cells) and row.cells[column]]


def _usual_width(rows: list[SampleRow]) -> int:
    widths = sorted(filled_width(row.cells) for row in rows)
    return widths[(len(widths) - 1) * 3 // 4]
