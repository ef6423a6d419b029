"""Other tools read an output with the very code that the docs give."""

import re
from pathlib import Path

import pyarrow as pa
import pytest

from tests.support.jobs import questions

DOCS = (Path(__file__).parents[3] / "docs" / "output.md").read_text()
SCHEMA = {
    "type": "object",
    "properties": {
        "cat": {"type": "boolean"},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2},
    },
    "required": ["cat", "tags"],
}


def read_with(library):
    (code,) = re.findall(rf"```python\n(import {library}\b.*?)```", DOCS, re.DOTALL)
    names = {}
    exec(code, names)
    return pa.table(names["answers"]).to_pylist()


@pytest.mark.parametrize(
    "asked",
    [{"schema": SCHEMA, "max_tokens": 60}, {"choices": ["yes", "no"]}],
    ids=["typed", "choices"],
)
def test_polars_and_duckdb(jobs, tmp_path, monkeypatch, asked):
    rows = [{"id": n, **row} for n, row in enumerate(questions(3, 2))]
    rows.insert(0, {"id": 9, "image": b"junk", "question": "Why?"})
    job = {"output": tmp_path / "answers", "commit_seconds": 0, **asked}
    jobs.run(rows, **job)
    result = jobs.run(rows, limit=4, **job)
    assert list(tmp_path.glob("answers/_mmbatch/*.aside"))
    assert [error is None for error in result.column("error")] == [False, True, True, True]
    monkeypatch.chdir(tmp_path)
    assert read_with("polars") == read_with("duckdb") == result.rows
