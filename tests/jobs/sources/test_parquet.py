from datetime import datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmbatch import JobError
from mmbatch.jobs.sources.open import open_rows

SPARK = {"use_deprecated_int96_timestamps": True, "store_schema": False}
LAST, FIRST, USUAL = (
    datetime(9999, 12, 31, 23, 59, 59, 999999),
    datetime(1, 1, 1),
    datetime(2024, 5, 1),
)
FINE = pd.Timestamp("2024-05-01 00:00:00.123456789")


def write(folder, *columns, **options):
    """A file for each, after those that are there."""
    for column in columns:
        table = column if isinstance(column, pa.Table) else pa.table({"c": column})
        pq.write_table(table, folder / f"{len(list(folder.iterdir()))}.parquet", **options)


def read(folder, names=None):
    rows = open_rows(str(folder))
    return pa.Table.from_batches(rows.batches(names or rows.schema.names))


def test_int96_keeps_far_dates_and_the_nanoseconds_beside_them(tmp_path, caplog):
    far = pa.array([USUAL] * 700 + [LAST, None, FIRST])
    fine = pa.array([FINE] * len(far), pa.timestamp("ns"))
    both = pa.StructArray.from_arrays([far, fine], ["far", "fine"])
    offsets = list(range(len(far) + 1))
    table = pa.table(
        {
            "far": far,
            "fine": fine,
            "list": pa.ListArray.from_arrays(offsets, both),
            "map": pa.MapArray.from_arrays(offsets, pa.repeat("key", len(far)), far),
        }
    )
    write(tmp_path, table[:2], table, row_group_size=300, **SPARK)
    assert read(tmp_path).to_pylist() == table[:2].to_pylist() + table.to_pylist()
    assert not caplog.text


def test_the_ends_of_the_nanosecond_range(tmp_path):
    inside = [datetime(1677, 9, 21, 0, 12, 44), datetime(2262, 4, 11, 23, 47, 16)]
    early, late = [datetime(1677, 9, 21, 0, 12, 43)] * 2, [datetime(2262, 4, 11, 23, 47, 17)] * 2
    table = pa.table({"inside": inside, "early": early, "late": late})
    write(tmp_path, table, **SPARK)
    assert read(tmp_path).to_pydict() == table.to_pydict()
    assert [kind.unit for kind in read(tmp_path).schema.types] == ["ns", "us", "us"]


@pytest.mark.parametrize("options", [SPARK, {}])
def test_nanoseconds_in_one_column_with_far_dates_are_not_dropped_silently(
    tmp_path, caplog, options
):
    write(tmp_path, pa.array([FINE], pa.timestamp("ns")), [LAST], **options)
    assert read(tmp_path)["c"].to_pylist() == [datetime(2024, 5, 1, 0, 0, 0, 123456), LAST]
    assert "'c' has dates before 1677 or after 2262" in caplog.text


@pytest.mark.parametrize(
    "columns",
    [
        (pa.array(["a"]).dictionary_encode(), pa.array(["b"]), pa.array(["c"], pa.string_view())),
        (pa.array(["1"], pa.json_()), pa.array(["b"]), pa.nulls(1)),
        (pa.array([[], None, []]), pa.array([["a"]], pa.list_(pa.dictionary("int8", "string")))),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), pa.array([[300]], pa.large_list(pa.int16()))),
        (pa.array([Decimal("1.5")]), pa.array([2.25])),
    ],
)
def test_files_whose_types_differ(tmp_path, columns):
    write(tmp_path, *columns)
    expected = [value for column in columns for value in column.to_pylist()]
    assert read(tmp_path)["c"].to_pylist() == expected


def test_files_whose_structs_differ(jobs, tmp_path):
    def structs(name):
        kind = pa.struct([pa.field(name, pa.int8(), False), ("tags", pa.list_(pa.null()))])
        return pa.array([{name: 1, "tags": [None] * 3}, None], kind)

    (tmp_path / "in").mkdir()
    write(tmp_path / "in", structs("a"), structs("b"), pa.table({"text": ["Why?"]}))
    assert jobs.run(tmp_path / "in", prompt="Is it {text}").column("c") == [
        *({"a": 1, "b": None, "tags": [None] * 3}, None),
        *({"a": None, "b": 1, "tags": [None] * 3}, None, None),
    ]


def test_a_required_field_in_a_column_that_some_file_lacks(jobs, tmp_path):
    kind = pa.struct([pa.field("a", pa.int8(), False)])
    (tmp_path / "in").mkdir()
    write(tmp_path / "in", pa.array([{"a": 1}], kind), pa.table({"text": ["Why?"]}))
    assert jobs.run(tmp_path / "in", prompt="Is it {text}").column("c") == [{"a": 1}, None]


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ([1], ["a"], "int64 in 0.parquet, and string in 1.parquet"),
        ([2**53 + 1], [0.5], "0.parquet doesn't fit double"),
        ([Decimal("0.12345678901234567890123")], [0.5], "would lose digits"),
    ],
)
def test_a_column_with_no_common_type_can_be_left_out(tmp_path, first, second, cause):
    write(tmp_path, pa.table({"c": first, "id": [1]}), pa.table({"c": second, "id": [2]}))
    with pytest.raises(JobError, match=f"{cause}.*`keep`"):
        read(tmp_path)
    assert read(tmp_path, ["id"])["id"].to_pylist() == [1, 2]


def test_a_row_group_with_more_categories_than_its_codes_can_count(tmp_path):
    words = [f"shop {number}" for number in range(200)]
    kind = pa.dictionary(pa.int8(), pa.string())
    write(tmp_path, pa.chunked_array([pa.array(words[:100], kind), pa.array(words[100:], kind)]))
    assert read(tmp_path)["c"].to_pylist() == words
