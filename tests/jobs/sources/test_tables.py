import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmbatch import JobError
from mmbatch.jobs.sources.open import open_rows
from tests.support.jobs import questions
from tests.support.media import photo

ROWS = questions(2, 2)
TABLE = pa.Table.from_pylist(ROWS)


def write(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
    return path


def with_images(cells):
    return TABLE.set_column(0, "image", pa.array(cells))


def test_every_form_gives_the_same_requests(jobs, tmp_path):
    names = [f"pictures/{index}.PNG" for index in range(len(ROWS))]
    (tmp_path / "pictures").mkdir()
    for name, row in zip(names, ROWS, strict=True):
        (tmp_path / name).write_bytes(row["image"])
    write(TABLE[:1], tmp_path / "parts" / "day=1" / "a.parquet")
    write(TABLE[1:], tmp_path / "parts" / "day=2" / "b")
    (tmp_path / "parts" / "_SUCCESS").touch()
    doubled = datasets.Dataset(pa.concat_tables([TABLE, TABLE])).cast_column(
        "image", datasets.Image()
    )
    forms = [
        write(TABLE, tmp_path / "one [1].parquet"),
        tmp_path / "parts",
        tmp_path / "parts" / "day=*",
        write(with_images(names), tmp_path / "paths.parquet"),
        write(with_images([{"bytes": None, "path": n} for n in names]), tmp_path / "cells.parquet"),
        with_images([{"bytes": row["image"], "path": None} for row in ROWS]),
        with_images([[None, row["image"]] for row in ROWS]),
        TABLE.cast(pa.schema({"image": pa.binary_view(), "question": pa.string_view()})),
        TABLE.to_pandas(),
        doubled.select(range(4, 8)).filter(lambda question: True, input_columns="question"),
    ]
    expected = jobs.run(TABLE)
    for form in forms:
        result = jobs.run(form)
        for column in ("request_hash", "response", "question"):
            assert result.column(column) == expected.column(column)
    assert jobs.run(tmp_path / "parts").column("day") == ["1", "2", "2", "2"]


def test_partitions_are_text(tmp_path):
    for folder in [
        "day=007/shop=1",
        "day=010/shop=a%2Fb",
        "day=011/shop=__HIVE_DEFAULT_PARTITION__",
    ]:
        write(TABLE[:1], tmp_path / folder / "a.parquet")
    table = pa.Table.from_batches(open_rows(str(tmp_path)).batches(["day", "shop"]))
    assert table.to_pydict() == {"day": ["007", "010", "011"], "shop": ["1", "a/b", None]}


def test_kept_columns(jobs):
    row = {**ROWS[0], "response": "mine", "thumbnail": photo(5), "uuid": b"\1\2", "tags": ["a"]}
    assert list(jobs.run([row]).rows[0]) == [
        "row_index", "question", "input_response", "uuid", "tags", "response", "finish_reason",
        "prompt_tokens", "output_tokens", "error", "request_hash",
    ]  # fmt: skip
    kept = jobs.run([row], keep=["image"]).rows[0]
    assert kept["image"] == row["image"]
    assert "question" not in kept


def test_media_key_beats_detection(jobs):
    rows = [{"image": photo(0), "question": "cat.jpg"}]
    assert "can't read" in jobs.run(rows).rows[0]["error"]
    assert jobs.run(rows, media={"question": "text"}).rows[0]["error"] is None


def test_an_output_inside_the_input_folder_is_not_input(jobs, tmp_path):
    write(TABLE, tmp_path / "data" / "a.parquet")
    for _ in range(2):
        assert jobs.run(tmp_path / "data", output=tmp_path / "data" / "answers").report["rows"] == 4


def test_an_empty_input_gives_an_empty_table(jobs, tmp_path):
    jobs.run(TABLE, output=tmp_path / "full")
    jobs.run(write(TABLE[:0], tmp_path / "none.parquet"), output=tmp_path / "empty")
    assert pq.read_table(tmp_path / "empty") == pq.read_table(tmp_path / "full")[:0]


def test_a_truncated_file_is_refused(jobs, tmp_path):
    file = write(TABLE, tmp_path / "data" / "b.parquet")
    write(TABLE, tmp_path / "data" / "a.parquet")
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(JobError, match=r"b\.parquet can't be read as Parquet"):
        jobs.run(tmp_path / "data")
