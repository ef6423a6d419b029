"""The columns that say which input row an output row is, and with `each`, which excerpt of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa

from mmbatch.jobs.spec.each import MOST_EXCERPTS, Each, Excerpt

ExcerptForm = Literal["pages", "stretches"]
PART_BITS = MOST_EXCERPTS.bit_length()
_PLACE_TYPES = {
    None: {},
    "pages": {"page": pa.int64()},
    "stretches": {"start": pa.float64(), "end": pa.float64()},
}


@dataclass(frozen=True)
class RowColumns:
    """An output row's *key* is one number that sorts as these columns do.

    Without `each` it is the `row_index`. With it, `part_index` takes the lower bits.
    """

    excerpts: ExcerptForm | None = None

    @classmethod
    def of(cls, each: Each | None) -> "RowColumns":
        if each is None:
            return cls()
        return cls("pages" if each.by == "page" else "stretches")

    @property
    def part_bits(self) -> int:
        return PART_BITS if self.excerpts else 0

    @property
    def key_names(self) -> list[str]:
        return ["row_index", "part_index"] if self.excerpts else ["row_index"]

    @property
    def names(self) -> list[str]:
        return [*self.key_names, *_PLACE_TYPES[self.excerpts]]

    def key_of(self, row_index: int, part_index: int = 0) -> int:
        return row_index << self.part_bits | part_index

    def cells_of(self, key: int) -> dict[str, int]:
        """By `key_names`."""
        return dict(zip(self.key_names, divmod(key, 1 << self.part_bits), strict=False))

    def keys_in(self, table: pa.Table | pa.RecordBatch) -> list[int]:
        row_indices: list[int] = table["row_index"].to_pylist()
        if not self.excerpts:
            return row_indices
        return list(map(self.key_of, row_indices, table["part_index"].to_pylist()))

    def excerpt_in(self, row: Mapping[str, Any]) -> Excerpt | None:
        """None without `each`, and for a file that could not be cut."""
        excerpt = Excerpt(**{name: row[name] for name in _PLACE_TYPES[self.excerpts]})
        return None if excerpt == Excerpt() else excerpt

    def name_of(self, row: Mapping[str, Any]) -> str:
        """For people: `3`, `3 (page 2)` or `3 (0:10.0 to 0:20.0)`."""
        excerpt = self.excerpt_in(row)
        return f"{row['row_index']} ({place_of(excerpt)})" if excerpt else str(row["row_index"])

    def row_indices(self, keys: list[int]) -> list[int]:
        return [key >> PART_BITS for key in keys] if self.excerpts else keys

    def in_order(self, table: pa.Table) -> pa.Table:
        return table.sort_by([(name, "ascending") for name in self.key_names])

    def arrays(self, keys: list[int], excerpts: Sequence[Excerpt]) -> dict[str, Any]:
        arrays = {"row_index": pa.array(self.row_indices(keys), pa.int64())}
        if self.excerpts:
            arrays["part_index"] = pa.array([key % (1 << PART_BITS) for key in keys], pa.int64())
        for name, arrow_type in _PLACE_TYPES[self.excerpts].items():
            arrays[name] = pa.array([getattr(one, name) for one in excerpts], arrow_type)
        return arrays


WHOLE_ROWS = RowColumns()
"""Without `each`."""


def place_of(excerpt: Excerpt) -> str:
    if excerpt.start is None or excerpt.end is None:
        return f"page {excerpt.page}"
    return f"{clock(excerpt.start)} to {clock(excerpt.end)}"


def clock(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    hours = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)
    return f"{hours}:{tenths / 10:04.1f}"
