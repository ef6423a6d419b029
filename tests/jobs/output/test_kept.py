import ctypes
import random
import uuid
from contextlib import closing

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmbatch import JobError
from mmbatch.jobs.output import storable
from mmbatch.jobs.output.kept import KeptColumns, digest_table
from mmbatch.jobs.sources.open import open_rows
from tests.support.arrow_values import Drawer

ROWS = 9
FORMS = pytest.mark.parametrize("form", ["parquet", "memory"])


def drawn_input(seeds, form, folder):
    """Two files or chunks with a column for each seed, and the values of each column."""
    tables = [{"text": ["Why?"] * ROWS}, {"text": ["How?"] * ROWS}]
    values = {}
    for seed in seeds:
        rng = random.Random(seed)
        for table in tables:
            drawer = Drawer(random.Random(seed), rng, for_parquet=form == "parquet")
            table[f"c{seed}"], drawn = drawer.draw(ROWS, depth=seed % 4)
            values.setdefault(f"c{seed}", []).extend(drawn)
    if form == "memory":
        return pa.concat_tables(map(pa.table, tables)), values
    return write_files(folder / "in", map(pa.table, tables), row_group_size=4), values


def write_files(folder, tables, **options):
    folder.mkdir()
    for number, table in enumerate(tables):
        pq.write_table(table, folder / f"{number}.parquet", **options)
    return str(folder)


def parts_of(source, *row_lists):
    rows = open_rows(source)
    with closing(KeptColumns(rows.schema)) as kept:
        for batch in rows.batches(rows.schema.names):
            kept.append(batch)
        return [kept.take(indices) for indices in row_lists]


def categories(*words, used, ordered=True):
    return pa.DictionaryArray.from_arrays(pa.array(used, pa.int8()), words, ordered=ordered)


@FORMS
def test_every_type_keeps_its_values(tmp_path, form):
    source, values = drawn_input(range(200), form, tmp_path)
    row_lists = range(0, 2 * ROWS, 2), range(1, 2 * ROWS, 2), []
    parts = parts_of(source, *row_lists)
    output = write_files(tmp_path / "out", parts)
    table = pq.read_table(output)
    for name, expected in values.items():
        assert table[name].to_pylist() == expected[::2] + expected[1::2], name
    assert pd.read_parquet(output).shape == table.shape
    assert digest_table(parts_of(source, row_lists[0])[0]) == digest_table(parts[0])


@FORMS
def test_a_run_keeps_every_type_and_a_rerun_leaves_its_parts(jobs, tmp_path, form):
    source, values = drawn_input(range(300, 340), form, tmp_path)
    settings = {"prompt": "{text}", "output": tmp_path / "out", "max_tokens": 1}
    result = jobs.run(source, **settings)
    assert {name: result.column(name) for name in values} == values
    assert len(pd.read_parquet(tmp_path / "out")) == 2 * ROWS
    parts = set((tmp_path / "out").glob("*.parquet"))
    assert jobs.run(source, **settings).report["rows_reused"] == 2 * ROWS
    assert set((tmp_path / "out").glob("*.parquet")) == parts


def test_categories_keep_an_order_that_no_one_file_has(tmp_path):
    columns = [
        categories("high", used=[0]),
        categories("low", "medium", used=[0]),
        categories("unused", "low", used=[1]),
        categories("medium", "high", used=[0]),
    ]
    source = write_files(tmp_path / "in", [pa.table({"size": column}) for column in columns])
    sizes = pd.read_parquet(write_files(tmp_path / "out", parts_of(source, [0], [1, 2, 3])))["size"]
    assert list(sizes) == ["high", "low", "low", "medium"]
    assert sizes.dtype == pd.CategoricalDtype(["unused", "low", "medium", "high"], ordered=True)


def test_orders_that_conflict_are_reported(caplog):
    column = pa.chunked_array([categories("a", "b", used=[0]), categories("b", "a", used=[0])])
    (part,) = parts_of(pa.table({"size": column}), [0, 1])
    assert part["size"].to_pylist() == ["a", "b"]
    assert "categories of 'size' in several ways" in caplog.text


def test_a_new_category_leaves_other_rows_digest_alone_but_a_new_value_does_not():
    def digest(*words):
        column = categories(*words, used=[0], ordered=False)
        return digest_table(parts_of(pa.table({"shop": column}), [0])[0])

    assert digest("a") == digest("a", "b") != digest("b", "a")


def test_a_part_lists_only_its_own_of_very_many_categories(monkeypatch):
    table = pa.table({"shop": categories("a", "b", "c", used=[2, 1], ordered=False)})
    assert parts_of(table, [0])[0]["shop"].chunk(0).dictionary.to_pylist() == ["a", "b", "c"]
    monkeypatch.setattr(storable, "MOST_CATEGORIES", 2)
    assert parts_of(table, [0])[0]["shop"].chunk(0).dictionary.to_pylist() == ["c"]


def test_the_types_of_pandas(tmp_path):
    frame = pd.DataFrame(
        {
            "month": pd.period_range("2020-01", periods=2, freq="M"),
            "span": pd.interval_range(0, 2),
            "count": pd.array([1, None], "Int64"),
            "bin": pd.cut([1, 9], [0, 5, 10]),
        }
    )
    output = pd.read_parquet(write_files(tmp_path / "out", parts_of(frame, [0], [1])))
    for name in ("month", "span", "bin"):
        assert list(output[name]) == list(frame[name])


def test_uuids_are_bytes_only_where_pandas_needs_that(tmp_path):
    ids = pa.array([uuid.UUID(int=7).bytes], pa.uuid())
    table = pa.table({"id": ids, "ids": pa.ListArray.from_arrays([0, 1], ids)})
    output = write_files(tmp_path / "out", parts_of(table, [0]))
    assert pq.read_table(output).to_pylist() == [
        {"id": uuid.UUID(int=7), "ids": [uuid.UUID(int=7).bytes]}
    ]
    assert len(pd.read_parquet(output)) == 1


def imported_type(code):
    """pyarrow takes these types from other libraries, but has no function that makes them."""
    schema = (ctypes.c_void_p * 9)()
    pa.int32()._export_to_c(ctypes.addressof(schema))
    text = ctypes.create_string_buffer(code)
    schema[0] = ctypes.addressof(text)
    return pa.DataType._import_from_c(ctypes.addressof(schema))


def test_intervals_of_months_and_of_days():
    numbers = pa.array([1, 2, 3, 4], pa.int32()).buffers()
    months = pa.Array.from_buffers(imported_type(b"tiM"), 2, numbers)
    days = pa.Array.from_buffers(imported_type(b"tiD"), 2, numbers)
    (part,) = parts_of(pa.table({"a": months, "b": days}), [1])
    assert part.to_pylist() == [{"a": {"months": 2}, "b": {"days": 3, "milliseconds": 4}}]


@pytest.mark.parametrize(
    "column",
    [pa.array([2**62], pa.timestamp("s")), pa.nulls(1, pa.decimal256(70, -10))],
)
def test_a_column_that_parquet_cannot_hold_is_refused_before_any_work(jobs, tmp_path, column):
    table = pa.table({"text": ["Why?"], "odd": column})
    with pytest.raises(JobError, match=r"'odd' can't be written.*`keep`"):
        jobs.run(table, prompt="{text}", output=tmp_path / "out")
    assert not jobs.traces
    assert jobs.run(table, prompt="{text}", keep=["text"]).column("error") == [None]
