"""Keeps timestamps that nanoseconds can't count: those before 1677 and after 2262.

Spark's INT96 holds any date to the nanosecond. Arrow must choose a unit, and wraps around silently.
"""

import logging
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from mmbatch.jobs.sources.listing import InputFile
from mmbatch.jobs.sources.nested import Place, change_leaves, empty, expanded, leaves_of
from mmbatch.jobs.sources.parquet.reading import read_file

_NANOSECONDS_IN = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}

logger = logging.getLogger("mmbatch")


class FarTimestamps:
    """The places that hold such a date are read in microseconds. All others keep their unit."""

    def __init__(self) -> None:
        self._places: dict[str, set[Place]] = {}
        self._warned: set[str] = set()

    def search(self, file: InputFile, names: list[str], schema: pa.Schema) -> None:
        """Reads these columns of the file, if the input's `schema` has nanoseconds in them."""
        in_nanoseconds = {}
        for name in names:
            leaves = leaves_of(empty(schema.field(name).type))
            places = {place for place, leaf in leaves if _unit(leaf) == "ns"}
            if places - self._places.get(name, set()):
                in_nanoseconds[name] = places
        if not in_nanoseconds:
            return
        for batch in read_file(file, list(in_nanoseconds), int96_unit="us"):
            for name, places in in_nanoseconds.items():
                for place, leaf in leaves_of(expanded(batch[name])):
                    if place in places and _is_far(leaf):
                        self._places.setdefault(name, set()).add(place)

    def field_for(self, field: pa.Field) -> pa.Field:
        if field.name not in self._places:
            return field
        nothing = empty(field.type)
        return field.with_type(self._merge(field.name, nothing, nothing).type)

    def read(self, file: InputFile, names: list[str], first_group: int) -> Iterator[pa.RecordBatch]:
        batches = read_file(file, names, int96_unit="ns", first_group=first_group)
        far_names = [name for name in names if name in self._places]
        if not far_names:
            yield from batches
            return
        # A file is read in one unit, so these columns are read a second time.
        coarse_batches = read_file(file, far_names, int96_unit="us", first_group=first_group)
        coarse = next(coarse_batches, None)
        for batch in batches:
            while len(batch):
                if not coarse:
                    coarse = next(coarse_batches)
                count = min(len(batch), len(coarse))
                yield self._merge_batch(batch[:count], coarse[:count])
                batch = batch[count:]
                coarse = coarse[count:]

    def _merge_batch(self, batch: pa.RecordBatch, coarse: pa.RecordBatch) -> pa.RecordBatch:
        for name in self._places.keys() & coarse.schema.names:
            merged = self._merge(name, expanded(batch[name]), expanded(coarse[name]))
            batch = batch.set_column(batch.schema.get_field_index(name), name, merged)
        return batch

    def _merge(self, name: str, column: pa.Array, coarse: pa.Array) -> pa.Array:
        coarse_leaves = dict(leaves_of(coarse))

        def choose(leaf: pa.Array, place: Place) -> pa.Array:
            if place not in self._places[name] or _unit(leaf) != "ns":
                return leaf
            chosen = coarse_leaves[place].cast(pa.timestamp("us", leaf.type.tz), safe=False)
            wrapped = pc.multiply(chosen.cast(pa.int64()), 1000)  # overflows as the reader does
            if name not in self._warned and not wrapped.equals(leaf.cast(pa.int64())):
                self._warned.add(name)
                logger.warning(
                    "The column '%s' has dates before 1677 or after 2262, so it is read in "
                    "microseconds. The nanoseconds that some of its rows have are dropped.",
                    name,
                )
            return chosen

        return change_leaves(column, choose)


def _unit(leaf: pa.Array) -> str | None:
    return leaf.type.unit if pa.types.is_timestamp(leaf.type) else None


def _is_far(leaf: pa.Array) -> bool:
    unit = _unit(leaf)
    if unit is None:
        return False
    ends = pc.min_max(leaf.cast(pa.int64())).as_py().values()
    # One unit further, for the nanoseconds that a coarser reading has cut off.
    return unit != "ns" and any((abs(end or 0) + 1) * _NANOSECONDS_IN[unit] > 2**63 for end in ends)
