"""What the scan of a split notes for later runs."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import msgpack

from mmbatch.jobs.scan.stamps import Seen, stamp_now
from mmbatch.pipeline.keys import HASH_BYTES


@dataclass(frozen=True)
class Notes:
    offsets: list[int]  # of this shard's rows in the split, once for each of a row's excerpts
    joined_hashes: bytes  # the row hash of each of their slots
    seeds: dict[int, str]  # the `seed` setting, by the position of each sampled slot
    failed: list[int]  # the positions of the slots that could not be read
    files: bytes  # from `packed_seen`; the driver has no need to unpack them
    urls: bytes
    excerpts: list[list[Any]] = field(default_factory=list)  # with `each`, one for each offset

    @property
    def row_hashes(self) -> list[bytes]:
        joined = self.joined_hashes
        return [joined[start : start + HASH_BYTES] for start in range(0, len(joined), HASH_BYTES)]

    @property
    def has_sources(self) -> bool:
        """Whether the rows name any file or URL."""
        return bool(self.files or self.urls)

    def part_indices(self) -> list[int]:
        """For each offset, the number of its excerpt within its row."""
        indices: list[int] = []
        for _, of_row in groupby(self.offsets):
            indices += range(len(list(of_row)))
        return indices

    def positions_in(self, later: "Notes") -> dict[int, int]:
        """Where each slot stands in later notes, in which a row may have more excerpts or fewer."""
        slots_a_row = len(self.joined_hashes) // HASH_BYTES // max(len(self.offsets), 1)
        rows = zip(later.offsets, later.part_indices(), strict=True)
        numbers = {row: number for number, row in enumerate(rows)}
        positions = {}
        for number, row in enumerate(zip(self.offsets, self.part_indices(), strict=True)):
            for task in range(slots_a_row if row in numbers else 0):
                positions[number * slots_a_row + task] = numbers[row] * slots_a_row + task
        return positions

    def has_hashes_of(self, other: "Notes") -> bool:
        return self.joined_hashes == other.joined_hashes and self.seeds == other.seeds

    def seen(self) -> dict[bytes, Seen]:
        """Each file and URL, by its `source_key`."""
        return unpacked_seen(self.files) | unpacked_seen(self.urls)

    def files_are_unchanged(self) -> bool:
        records = _records_in(self.files)
        return all(stamp and stamp == stamp_now(path) for path, *_, stamp in records)

    def to_bytes(self) -> bytes:
        return bytes(msgpack.packb([getattr(self, name) for name in self.__dataclass_fields__]))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Notes":
        return cls(*msgpack.unpackb(data, strict_map_key=False))


def packed_seen(seen: Mapping[bytes, Seen]) -> bytes:
    """Empty for none. Equal mappings give equal bytes."""
    if not seen:
        return b""
    return zlib.compress(msgpack.packb([(key, *seen[key]) for key in sorted(seen)]), level=1)


def unpacked_seen(packed: bytes) -> dict[bytes, Seen]:
    return {key: Seen(*fields) for key, *fields in _records_in(packed)}


def _records_in(packed: bytes) -> list[Any]:
    return list(msgpack.unpackb(zlib.decompress(packed))) if packed else []


def is_url_key(key: bytes) -> bool:
    return key.startswith(b"\0")
