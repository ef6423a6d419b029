import json
import pickle

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import yaml

import mmbatch
from mmbatch.models.families.base import Family
from mmbatch.pipeline.stages import loading
from tests.support.documents import numbered_pdf
from tests.support.jobs import questions
from tests.support.media import photo, picture


@pytest.fixture
def keys(jobs):
    settings = jobs.settings()
    del settings["output"], settings["scheduler"]
    yield settings
    loading._kept.clear()


KINDS = {
    "pandas": (pd.DataFrame, lambda frame: frame.to_dict("list")),
    "polars": (pl.DataFrame, lambda frame: frame.to_dict(as_series=False)),
    "arrow": (pa.Table.from_pylist, pa.Table.to_pydict),
    "datasets": (datasets.Dataset.from_list, datasets.Dataset.to_dict),
    "list": (list, lambda rows: pa.Table.from_pylist(rows).to_pydict()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_kind_of_table_comes_back_in_order(jobs, keys, kind):
    make, columns_of = KINDS[kind]
    rows = [row | {"response": "mine"} for row in questions(2, 2)]
    frame = make(rows)
    answered = mmbatch.map(frame, **keys)
    assert type(answered) is type(frame)
    columns = columns_of(answered)
    assert list(columns)[:4] == ["image", "question", "input_response", "response"]
    assert columns["response"] == jobs.run(rows).column("response")
    assert columns["image"] == [row["image"] for row in rows]
    assert list(columns_of(frame)) == ["image", "question", "response"]
    pages = mmbatch.map(
        make([{"id": 1, "pdf": numbered_pdf(2)}, {"id": 2, "pdf": numbered_pdf(1)}]),
        **keys | {"prompt": "{pdf}Read.", "each": "page"},
    )
    assert [columns_of(pages)[name] for name in ("id", "page")] == [[1, 1, 2], [1, 2, 1]]


@pytest.mark.parametrize("kind", ["pandas", "polars", "list"])
def test_cells_may_be_images_arrays_and_paths_in_one_column(jobs, keys, tmp_path, kind, caplog):
    (tmp_path / "a.png").write_bytes(photo(0))
    cells = [
        picture(0),
        np.asarray(picture(0)),
        tmp_path / "a.png",
        photo(0),
        tmp_path / "gone.png",
    ]
    frame = [{"image": cell} for cell in cells]
    if kind == "pandas":
        frame = pd.DataFrame(frame, index=list("eddba"))
    if kind == "polars":
        frame = pl.DataFrame([pl.Series("image", cells, pl.Object)])
    answered = mmbatch.map(frame, **keys | {"prompt": "{image}What?"})
    if kind == "pandas":
        assert list(answered.index) == list("eddba")
    names = ("image", "response", "error")
    columns = {
        one: [row[one] for row in answered] if kind == "list" else list(answered[one])
        for one in names
    }
    assert columns["image"][0] is cells[0]
    (expected,) = jobs.run([{"image": photo(0)}], prompt="{image}What?").column("response")
    assert columns["response"][:4] == [expected] * 4
    assert "gone.png" in columns["error"][4] and "1 of 5 rows failed" in caplog.text


@pytest.mark.parametrize("backend", ["engine", "transformers"])
def test_a_second_call_loads_no_weights(jobs, keys, monkeypatch, backend):
    keys["backend"] = backend
    rows = [{"image": photo(seed), "question": "Why?"} for seed in (5, 6)]
    mmbatch.map(rows[:1], **keys)
    with monkeypatch.context() as patch:
        patch.setattr(Family, "weights", lambda *arguments: pytest.fail("loaded"))
        patch.setattr(Family, "plain_model", lambda *arguments: pytest.fail("loaded"))
        second = mmbatch.map(rows, **keys | {"prompt": "{image}What else?"})
    assert [row["response"] for row in second] == jobs.run(rows, prompt="{image}What else?").column(
        "response"
    )
    assert not loading._kept  # that run needed the room


def test_with_an_output_a_second_call_computes_nothing(keys, tmp_path):
    keys["output"] = tmp_path / "out"
    first = mmbatch.map(questions(1, 2), **keys)
    assert mmbatch.map(questions(1, 2), **keys) == first
    assert json.loads((tmp_path / "out/_mmbatch/report.json").read_text())["rows_reused"] == 2
    assert mmbatch.read(tmp_path / "out")["response"].to_pylist() == [
        row["response"] for row in first
    ]


def test_empty_tables_and_what_is_no_table(keys, tmp_path):
    empty = pd.DataFrame(questions(1, 1)).iloc[:0]
    assert "response" in mmbatch.map(empty, **keys) and mmbatch.map([], **keys) == []
    with pytest.raises(mmbatch.JobError, match=r"use `mmbatch\.run`"):
        mmbatch.map("photos/", **keys)
    with pytest.raises(mmbatch.JobError, match="holds no rows"):
        mmbatch.read(tmp_path / "nothing")


def test_a_report_prints_as_its_summary_and_stays_a_dict(jobs):
    report = jobs.run(questions(1, 1)).report
    assert repr(report).startswith("Rows:    1 in all; 1 answered")
    assert json.loads(json.dumps(report)) == yaml.safe_load(yaml.safe_dump(report)) == report
    assert type(pickle.loads(pickle.dumps(report))) is dict
