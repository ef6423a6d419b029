"""Ranks items by their first rows, so that the input is read in its order and yet only once."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from mmbatch.pipeline.keys import Digest
from mmbatch.pipeline.scratch import execute_for_rows, scratch_database, select_columns

if TYPE_CHECKING:
    from mmbatch.pipeline.stages.ordering import Unhashed

MARK_BYTES = 8
WINDOW_DIGITS = 4
RANK_DIGITS = 6
WINDOW_BYTES = 64 << 20
WHOLE_INPUT = bytes(WINDOW_DIGITS)
MOST_COPIES = 1000


def marks_of(digests: Iterable[Digest]) -> bytes:
    return b"".join(digest[:MARK_BYTES] for digest in digests)


class ItemOrder:
    """A request's spot is a window, followed by the rank of its first item.

    Files can be read in any order, so their window is the whole input. Cells and downloads are
    ordered only within a stretch of the input that is quick to read again.
    """

    def __init__(self) -> None:
        self._database = scratch_database(
            """
            CREATE TABLE spots (mark BLOB PRIMARY KEY, spot BLOB) WITHOUT ROWID;
            CREATE TABLE copies (mark BLOB, places BLOB, PRIMARY KEY (mark, places)) WITHOUT ROWID;
            CREATE TABLE counted (mark BLOB PRIMARY KEY) WITHOUT ROWID
            """,
            page_bytes=2048,
        )
        self._ranks = 0
        self._streamed_bytes = 0
        self._taken_rank = b""
        self.count = 0

    def spots_of(self, requests: Sequence["Unhashed"]) -> list[bytes]:
        """For the next requests of the input."""
        spots: dict[bytes, bytes] = {}
        repeating = []
        for request in requests:
            window = WHOLE_INPUT
            if request.is_streamed:
                window = (1 + self._streamed_bytes // WINDOW_BYTES).to_bytes(WINDOW_DIGITS)
                self._streamed_bytes += request.size
            for mark in _each_mark(request.marks):
                if mark in spots:
                    repeating.append(request)
                else:
                    self._ranks += 1
                    spots[mark] = window + self._ranks.to_bytes(RANK_DIGITS)
        known = self._add(spots)
        if known:
            repeating += [one for one in requests if not known.isdisjoint(_each_mark(one.marks))]
        self.add_copies(repeating)
        self._count_excerpts(b"".join([request.excerpts for request in requests]))
        return [spots.get(request.marks[:MARK_BYTES], WHOLE_INPUT) for request in requests]

    def note_taken(self, rank: bytes) -> None:
        self._taken_rank = max(self._taken_rank, rank)

    def add_copies(self, requests: Sequence["Unhashed"]) -> None:
        """Every copy is noted, since the first may be deleted during the run."""
        rows = {
            (mark, request.places)
            for request in requests
            if not request.is_streamed
            for mark in _each_mark(request.marks)
        }
        execute_for_rows(self._database, "INSERT OR IGNORE INTO copies {rows}", list(rows))

    def copies(self, digest: Digest) -> list[bytes]:
        query = f"SELECT places FROM copies WHERE mark = ? LIMIT {MOST_COPIES}"
        return [places for (places,) in self._database.execute(query, (digest[:MARK_BYTES],))]

    def close(self) -> None:
        self._database.close()

    def _count_excerpts(self, pairs: bytes) -> None:
        """In place of their contents."""
        marks = _each_mark(pairs)
        self.count += self._count_new(b"e", marks[1::2]) - self._count_new(b"c", marks[::2])

    def _count_new(self, kind: bytes, marks: list[bytes]) -> int:
        """A lone image's only page has its content's mark, so `kind` tells them apart."""
        changes = self._database.total_changes
        rows = [(kind + mark,) for mark in set(marks)]
        execute_for_rows(self._database, "INSERT OR IGNORE INTO counted {rows}", rows)
        return self._database.total_changes - changes

    def _add(self, spots: dict[bytes, bytes]) -> set[bytes]:
        """Returns the marks that it had. Those that still wait get their spots back, in `spots`."""
        changes = self._database.total_changes
        execute_for_rows(self._database, "INSERT OR IGNORE INTO spots {rows}", list(spots.items()))
        added = self._database.total_changes - changes
        self.count += added
        if added == len(spots):
            return set()
        known = set()
        moved = []
        for mark, spot in self._stored(list(spots)):
            if spot == spots[mark]:
                continue
            known.add(mark)
            if spot[WINDOW_DIGITS:] > self._taken_rank:
                spots[mark] = spot
            else:
                moved.append((mark, spots[mark]))
        execute_for_rows(self._database, "REPLACE INTO spots {rows}", moved)
        return known

    def _stored(self, marks: list[bytes]) -> list[tuple[bytes, bytes]]:
        source = f"""
            json_each(?) CROSS JOIN spots ON mark = substr(?, 1 + key * {MARK_BYTES}, {MARK_BYTES})
        """
        values = (json.dumps([0] * len(marks)), b"".join(marks))
        positions, spots = select_columns(self._database, ["key", "hex(spot)"], source, *values)
        return [(marks[at], bytes.fromhex(spot)) for at, spot in zip(positions, spots, strict=True)]


def _each_mark(marks: bytes) -> list[bytes]:
    if len(marks) == MARK_BYTES:
        return [marks]
    return [marks[start : start + MARK_BYTES] for start in range(0, len(marks), MARK_BYTES)]
