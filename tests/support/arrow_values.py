"""Draws Arrow arrays of nested types, each with the values that it must keep."""

import datetime
from decimal import Decimal
from typing import NamedTuple

import pyarrow as pa

WORDS = ["", "low", "high", "é", "a word of more than twelve bytes"]


class Drawn(NamedTuple):
    array: pa.Array
    values: list


def _number(rng):
    return rng.randrange(-100, 100)


def _moment(rng):
    return datetime.datetime(rng.choice([1, 1600, 1969, 2024, 9999]), 12, 31, 1, 2, 3)


def _bytes(size):
    return lambda rng: rng.randbytes(size)


def _decimal(exponent):
    return lambda rng: Decimal(rng.randrange(-99, 99)).scaleb(exponent)


def _word(rng):
    return rng.choice(WORDS)


# pyarrow writes those of the first list to Parquet, at any depth.
PARQUET_LEAVES = [
    (pa.null(), lambda rng: None),
    (pa.bool_(), lambda rng: rng.random() < 0.5),
    (pa.int8(), _number),
    (pa.uint64(), lambda rng: rng.randrange(2**64)),
    (pa.float16(), lambda rng: _number(rng) / 4),
    (pa.float64(), lambda rng: rng.random()),
    (pa.decimal32(5, 1), _decimal(-1)),
    (pa.decimal64(12, 3), _decimal(-3)),
    (pa.decimal256(60, 40), _decimal(-40)),
    (pa.string(), _word),
    (pa.large_string(), _word),
    (pa.binary(3), _bytes(3)),
    (pa.date32(), lambda rng: _moment(rng).date()),
    (pa.date64(), lambda rng: _moment(rng).date()),
    (pa.time32("s"), lambda rng: _moment(rng).time()),
    (pa.time64("ns"), lambda rng: datetime.time(1, 2, 3, rng.randrange(10**6))),
    (pa.duration("s"), lambda rng: datetime.timedelta(seconds=_number(rng))),
    (pa.timestamp("s"), _moment),
    (pa.timestamp("us", "UTC"), lambda rng: _moment(rng).replace(tzinfo=datetime.UTC)),
    (pa.json_(), lambda rng: str(_number(rng))),
]
OTHER_LEAVES = [
    (pa.string_view(), _word),
    (pa.binary_view(), _bytes(20)),
    (pa.decimal128(2, -3), _decimal(3)),
    (pa.binary(0), _bytes(0)),
    (pa.struct([]), lambda rng: {}),
    (pa.month_day_nano_interval(), lambda rng: (_number(rng), _number(rng), rng.randrange(2**62))),
]
PARQUET_KINDS = ["leaf", "category", "struct", "list", "fixed_list", "map", "list_view", "tagged"]
OTHER_KINDS = ["dictionary", "run_ends", "sparse_union", "dense_union"]


class Drawer:
    """`shapes` draws the type and `rng` the values, so that several arrays can share one type."""

    def __init__(self, shapes, rng, *, for_parquet):
        self.shapes, self.rng, self.for_parquet = shapes, rng, for_parquet

    def draw(self, count, depth):
        """A slice, since those are what readers get wrong."""
        kinds = PARQUET_KINDS if self.for_parquet else PARQUET_KINDS + OTHER_KINDS
        kind = self.shapes.choice(kinds if depth else ["leaf", "leaf", "leaf", "category"])
        skipped = self.rng.randrange(3)
        array, values = getattr(self, kind)(count + skipped, depth - 1)
        return Drawn(array[skipped:], values[skipped:])

    def nulls(self, count):
        return [self.rng.random() < 0.2 for _ in range(count)]

    def masked(self, values):
        nulls = self.nulls(len(values))
        kept = [None if null else value for null, value in zip(nulls, values, strict=True)]
        return pa.array(nulls, pa.bool_()), kept

    def leaf(self, count, depth):
        leaves = PARQUET_LEAVES if self.for_parquet else PARQUET_LEAVES + OTHER_LEAVES * 2
        kind, draw = self.shapes.choice(leaves)
        _, values = self.masked([draw(self.rng) for _ in range(count)])
        array = pa.array(values, kind)
        if kind == pa.struct([]):
            values = [None if value is None else "{}" for value in values]
        if kind == pa.month_day_nano_interval():
            names = ["months", "days", "nanoseconds"]
            values = [value and dict(zip(names, value, strict=True)) for value in values]
        return Drawn(array, values)

    def category(self, count, depth):
        """Two such arrays have more categories than their codes can count."""
        start = self.rng.randrange(200)
        words = [f"shop {number}" for number in range(start, start + 120)]
        return self.coded(count, Drawn(pa.array(words), words))

    def dictionary(self, count, depth):
        return self.coded(count, self.draw(4, depth))

    def coded(self, count, entries):
        _, codes = self.masked([self.rng.randrange(len(entries.values)) for _ in range(count)])
        ordered = self.shapes.random() < 0.5
        indices = pa.array(codes, pa.int8())
        array = pa.DictionaryArray.from_arrays(indices, entries.array, ordered=ordered)
        return Drawn(array, [None if code is None else entries.values[code] for code in codes])

    def tagged(self, count, depth):
        """An extension type."""
        storage, values = self.struct(count, depth)
        kind = pa.opaque(storage.type, "kind", "maker")
        return Drawn(pa.ExtensionArray.from_storage(kind, storage), values)

    def struct(self, count, depth):
        a, b = self.draw(count, depth), self.draw(count, depth)
        mask, values = self.masked([{"a": x, "b.c": y} for x, y in zip(a[1], b[1], strict=True)])
        return Drawn(pa.StructArray.from_arrays([a[0], b[0]], ["a", "b.c"], mask=mask), values)

    def stretches(self, count, depth):
        """Offsets, the array that they point into, the null mask, and the lists."""
        nulls = self.nulls(count)
        offsets = [0]
        for null in nulls:
            offsets.append(offsets[-1] + (0 if null else self.rng.randrange(3)))
        array, values = self.draw(offsets[-1], depth)
        lists = [None if nulls[n] else values[offsets[n] : offsets[n + 1]] for n in range(count)]
        return offsets, array, pa.array(nulls, pa.bool_()), lists

    def list(self, count, depth):
        offsets, array, mask, lists = self.stretches(count, depth)
        kind = self.shapes.choice([pa.ListArray, pa.LargeListArray])
        return Drawn(kind.from_arrays(offsets, array, mask=mask), lists)

    def list_view(self, count, depth):
        """Its rows run backwards through its values."""
        offsets, array, mask, lists = self.stretches(count, depth)
        sizes = [len(row or ()) for row in lists]
        kind = self.shapes.choice([pa.ListViewArray, pa.LargeListViewArray])
        mask = pa.array(mask.to_pylist()[::-1], pa.bool_())
        return Drawn(kind.from_arrays(offsets[-2::-1], sizes[::-1], array, mask=mask), lists[::-1])

    def fixed_list(self, count, depth):
        array, values = self.draw(2 * count, depth)
        mask, lists = self.masked([values[2 * n : 2 * n + 2] for n in range(count)])
        return Drawn(pa.FixedSizeListArray.from_arrays(array, 2, mask=mask), lists)

    def map(self, count, depth):
        offsets, items, mask, lists = self.stretches(count, depth)
        keys = pa.array(["key"] * len(items), self.shapes.choice([pa.string(), pa.string_view()]))
        maps = [row and [("key", item) for item in row] for row in lists]
        return Drawn(pa.MapArray.from_arrays(offsets, keys, items, mask=mask), maps)

    def run_ends(self, count, depth):
        ends = [*range(2, count, 2), count] if count else []
        array, values = self.draw(len(ends), depth)
        if pa.types.is_run_end_encoded(array.type):
            return self.leaf(count, depth)
        encoded = pa.RunEndEncodedArray.from_arrays(pa.array(ends, pa.int32()), array)
        return Drawn(encoded, [values[row // 2] for row in range(count)])

    def sparse_union(self, count, depth):
        return self.union(count, depth, rows=None)

    def dense_union(self, count, depth):
        return self.union(count, depth, rows=sorted(self.rng.choices(range(count), k=count)))

    def union(self, count, depth, rows):
        members = {5: self.draw(count, depth), 9: self.draw(count, depth)}
        codes = self.rng.choices([5, 9], k=count)
        arguments = [member.array for member in members.values()], ["m5", "m9"], [5, 9]
        types = pa.array(codes, pa.int8())
        if rows is None:
            array = pa.UnionArray.from_sparse(types, *arguments)
        else:
            array = pa.UnionArray.from_dense(types, pa.array(rows, pa.int32()), *arguments)
        values = []
        for code, row in zip(codes, rows or range(count), strict=True):
            value = members[code].values[row]
            values.append(None if value is None else {"m5": None, "m9": None, f"m{code}": value})
        return Drawn(array, values)
