"""Builds a split's notes row by row, from rows that are scanned and rows that were before."""

from bisect import bisect_left, bisect_right
from typing import Any

from mmbatch.jobs.scan.notes import Notes
from mmbatch.jobs.scan.slots import OutputRow
from mmbatch.pipeline.keys import HASH_BYTES


class NoteTaker:
    def __init__(self, earlier: Notes | None, slots_a_row: int) -> None:
        self._earlier = earlier
        self._earlier_failed = set(earlier.failed if earlier else ())
        self._slots_a_row = slots_a_row
        self._offsets: list[int] = []
        self._excerpts: list[list[Any]] = []
        self._hashes: list[bytes] = []
        self._seeds: dict[int, str] = {}
        self._failed: list[int] = []

    def add(self, offset: int, row: OutputRow) -> int:
        """Returns the position of its first slot."""
        first = len(self._hashes)
        self._offsets.append(offset)
        if row.excerpt:
            self._excerpts.append(list(row.excerpt))
        for slot in row.slots:
            has_failed = bool(slot.failure and slot.failure.error)
            self._add_slot(slot.row_hash, slot.seed, has_failed=has_failed)
        return first

    def copy_row(self, offset: int) -> None:
        """As the earlier notes have it, with all its excerpts."""
        earlier = self._earlier
        assert earlier
        start, stop = bisect_left(earlier.offsets, offset), bisect_right(earlier.offsets, offset)
        self._offsets += earlier.offsets[start:stop]
        self._excerpts += earlier.excerpts[start:stop]
        for at in range(start * self._slots_a_row, stop * self._slots_a_row):
            row_hash = earlier.joined_hashes[at * HASH_BYTES : (at + 1) * HASH_BYTES]
            self._add_slot(row_hash, earlier.seeds.get(at), has_failed=at in self._earlier_failed)

    def notes(self, files: bytes, urls: bytes) -> Notes:
        hashes = b"".join(self._hashes)
        return Notes(self._offsets, hashes, self._seeds, self._failed, files, urls, self._excerpts)

    def _add_slot(self, row_hash: bytes, seed: str | None, *, has_failed: bool) -> None:
        if seed is not None:
            self._seeds[len(self._hashes)] = seed
        if has_failed:
            self._failed.append(len(self._hashes))
        self._hashes.append(row_hash)
