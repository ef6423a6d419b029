"""How large a file may be, which small file takes new rows, and which are worth merging."""

from collections.abc import Mapping
from typing import NamedTuple

SMALL_FILL = 0.5
FEW_SMALL_FILES = 8
"""From this many of one kind on, new rows go into one of them."""
MOST_SMALL_FILES = 16
"""Beyond this many of one kind, some are merged."""
MOST_FILES_A_MERGE = 64


class Capacity(NamedTuple):
    """What makes a file full."""

    rows: int
    size: int

    @property
    def for_merging(self) -> "Capacity":
        """A small file may be rewritten at every commit, so it has far fewer bytes."""
        return Capacity(self.rows, self.size // 8)

    def fill(self, rows: int, size: float) -> float:
        return max(rows / self.rows, size / self.size)


def file_to_extend(fills: Mapping[str, float], fill: float) -> str | None:
    """The file that takes new rows of this fill, unless they get a new one.

    `fills` says how full each file is, from 0 to 1.
    """
    small = _small_files(fills)
    if len(small) < FEW_SMALL_FILES or fill > SMALL_FILL:
        return None
    return small[-1][1]


def files_to_merge(fills: Mapping[str, float]) -> list[str]:
    """The smallest files, as many as fit in one.

    A file joins only others that together have half its size. So each merge makes a row's file
    half as large again at least, and a large file is never rewritten for a few new rows.
    """
    small = _small_files(fills)
    if len(small) <= MOST_SMALL_FILES:
        return []
    count = 0
    total = 0.0
    for number, (fill, _) in enumerate(small[:MOST_FILES_A_MERGE], 1):
        if total + fill > 1:
            break
        if number > 1 and fill <= 2 * total:
            count = number
        total += fill
    return [name for _, name in small[:count]]


def _small_files(fills: Mapping[str, float]) -> list[tuple[float, str]]:
    return sorted((fill, name) for name, fill in fills.items() if fill <= SMALL_FILL)
