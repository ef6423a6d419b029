"""Gives kept columns a form that Parquet holds without loss, and that pandas reads."""

import heapq
import logging
from collections import defaultdict
from functools import reduce
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mmbatch.jobs.sources.nested import (
    ELEMENT,
    ITEM,
    KEY,
    Place,
    buffer_values,
    change_leaves,
    expanded,
    union_members,
)

MOST_CATEGORIES = 10_000
"""Beyond this many without an order, a part lists only those that its rows use."""
_CATEGORY_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
"""Parquet gives back dictionaries of no other values."""
_INTERVALS = {
    "month_interval": [("months", "i4")],
    "day_time_interval": [("days", "i4"), ("milliseconds", "i4")],
    "month_day_nano_interval": [("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")],
}

logger = logging.getLogger("mmbatch")


class StorableColumn:
    """Each batch has a dictionary of its own, so rows wait without one, and get it in a part."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._categories: dict[Place, _Categories] = {}

    @property
    def orders_seen(self) -> int:
        return sum(categories.orders_seen for categories in self._categories.values())

    def plain(self, array: pa.Array) -> pa.Array:
        """Without dictionaries, whose categories are noted."""
        return self._plain_at(array, ())

    def with_categories(self, plain: pa.Array) -> pa.Array:
        def encode(leaf: pa.Array, place: Place) -> pa.Array:
            if place in self._categories and leaf.type in _CATEGORY_TYPES:
                return self._categories[place].encode(leaf)
            return leaf

        return change_leaves(plain, encode)

    def _plain_at(self, array: pa.Array, place: Place) -> pa.Array:
        return change_leaves(expanded(array), self._plain_leaf, place)

    def _plain_leaf(self, leaf: pa.Array, place: Place) -> pa.Array:
        if pa.types.is_dictionary(leaf.type):
            if leaf.type.value_type in _CATEGORY_TYPES:
                if place not in self._categories:
                    self._categories[place] = _Categories(self._name, leaf.type)
                self._categories[place].note(leaf.dictionary)
            return self._plain_at(leaf.dictionary, place).take(leaf.indices)
        if pa.types.is_union(leaf.type):
            return self._union_as_struct(leaf, place)
        if pa.types.is_struct(leaf.type):  # without fields; JSON Lines input has it as text too
            return pc.if_else(leaf.is_valid(), "{}", None)
        if pa.types.is_interval(leaf.type):
            return _interval_as_struct(leaf)
        kind = _storable_type(leaf.type, in_list=bool(place) and place[-1] in (ELEMENT, KEY, ITEM))
        return leaf if kind == leaf.type else leaf.cast(kind)

    def _union_as_struct(self, union: pa.Array, place: Place) -> pa.Array:
        """A field for each member, which is null in the rows of the others."""
        members = {}
        for index, member in enumerate(union_members(union)):
            name = union.type.field(index).name
            if not name or name in members:
                name = f"{name}_{index}"
            members[name] = self._plain_at(member, (*place, name))
        nulls = reduce(pc.and_, [member.is_null() for member in members.values()])
        return pa.StructArray.from_arrays(members.values(), list(members), mask=nulls)


class _Categories:
    """Those of one place in a column, over all batches."""

    def __init__(self, column: str, kind: pa.DictionaryType) -> None:
        self._column = column
        self._kind = kind
        self._ranks: dict[bytes, int] = {}  # in the order of their first appearance
        self._lower: defaultdict[int, set[int]] = defaultdict(set)  # the ranks just before each
        self._last = pa.array([], kind.value_type)
        self._dictionary: pa.Array | None = None

    @property
    def orders_seen(self) -> int:
        """How many categories with an order, and pairs of neighbours among them, are known."""
        if not self._kind.ordered:
            return 0
        return len(self._ranks) + sum(map(len, self._lower.values()))

    def note(self, dictionary: pa.Array) -> None:
        if self._are_too_many() or dictionary.equals(self._last):
            return
        self._last = dictionary
        self._dictionary = None
        ranks = []
        for category in dictionary.drop_null().unique().cast(pa.large_binary()).to_pylist():
            ranks.append(self._ranks.setdefault(category, len(self._ranks)))
        if self._kind.ordered:
            for lower, higher in pairwise(ranks):
                self._lower[higher].add(lower)

    def encode(self, values: pa.Array) -> pa.Array:
        """With 32-bit codes, since the categories of many files outgrow those of each."""
        if self._are_too_many():
            return values.dictionary_encode()
        if self._dictionary is None:
            categories = list(self._ranks)
            in_order = [categories[rank] for rank in self._order()]
            self._dictionary = pa.array(in_order, self._kind.value_type)
        codes = pc.index_in(values, self._dictionary)
        return pa.DictionaryArray.from_arrays(codes, self._dictionary, ordered=self._kind.ordered)

    def _are_too_many(self) -> bool:
        return not self._kind.ordered and len(self._ranks) > MOST_CATEGORIES

    def _order(self) -> list[int]:
        """One that agrees with each batch's. Where that is open, the first seen goes first."""
        sorter = TopologicalSorter({rank: self._lower[rank] for rank in self._ranks.values()})
        try:
            sorter.prepare()
        except CycleError:
            logger.warning(
                "The input orders the categories of '%s' in several ways. The output has them in "
                "the order in which they first appear.",
                self._column,
            )
            return list(self._ranks.values())
        order: list[int] = []
        ready: list[int] = []
        while sorter.is_active():
            for rank in sorter.get_ready():
                heapq.heappush(ready, rank)
            order.append(heapq.heappop(ready))
            sorter.done(order[-1])
        return order


def _storable_type(kind: pa.DataType, *, in_list: bool) -> pa.DataType:
    """pandas reads neither short decimals nor bytes of a fixed size in a list or a map."""
    if pa.types.is_timestamp(kind) and kind.unit == "s":  # so that an overflow shows in the scan
        return pa.timestamp("ms", kind.tz)
    if pa.types.is_decimal(kind):
        scale = max(kind.scale, 0)
        digits = max(kind.precision - kind.scale, 0) + scale
        if (digits, scale) != (kind.precision, kind.scale) or (in_list and kind.bit_width < 128):
            return pa.decimal128(digits, scale) if digits <= 38 else pa.decimal256(digits, scale)
    if pa.types.is_fixed_size_binary(kind) and (in_list or not kind.byte_width):
        return pa.binary()
    return kind


def _interval_as_struct(intervals: pa.Array) -> pa.Array:
    layout = _INTERVALS[str(intervals.type)]
    values = buffer_values(intervals, 1, np.dtype(layout))
    names = [name for name, _ in layout]
    fields = [pa.array(values[name]) for name in names]
    return pa.StructArray.from_arrays(fields, names, mask=intervals.is_null())
