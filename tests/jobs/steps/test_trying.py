"""`sample`, and `mmbatch report` on several outputs."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmbatch.jobs.compare.intervals import paired_difference, share_of
from mmbatch.jobs.run.scanning import drawing
from mmbatch.pipeline.request import Answer


@pytest.fixture(autouse=True)
def last_word(script):
    script.reply = lambda setup, task, prompt: Answer(
        prompt.split()[-1], "stop", len(prompt.split()), 1
    )


def test_a_draw_is_even_and_a_larger_one_holds_it(monkeypatch):
    drawn = drawing.draw_rows(100_000, 1000, seed=0)
    assert np.histogram(drawn, 10, (0, 100_000))[0].min() > 70
    assert set(drawing.draw_rows(100_000, 200, seed=0)) < set(drawn)
    assert len(set(drawing.draw_rows(100_000, 1000, seed=1)) & set(drawn)) < 30
    assert drawing.draw_rows(3, 5, seed=0).tolist() == [0, 1, 2]
    monkeypatch.setattr(drawing, "ROWS_AT_ONCE", 777)
    assert drawing.draw_rows(100_000, 1000, seed=0).tolist() == drawn.tolist()


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_sample_counts_toward_the_full_run(jobs, script, tmp_path, form):
    file = tmp_path / f"in.{form}"
    if form == "csv":
        file.write_text("n\n" + "".join(f"{number}\n" for number in range(3000)))
    else:  # heavy enough for the workers to read it
        table = pa.table({"n": [f"{'x' * 1100} {number}" for number in range(3000)]})
        pq.write_table(table, file, row_group_size=500)
    keys = {"prompt": "say {n}", "output": tmp_path / "out"}
    sample = jobs.run(str(file), sample=20, **keys)
    assert sample.column("row_index") == drawing.draw_rows(3000, 20, seed=0).tolist()
    assert sample.column("response") == list(map(str, sample.column("row_index")))
    full = jobs.run(str(file), **keys).report
    assert (full["rows_reused"], full["rows_answered"]) == (20, 2980)
    assert jobs.run(str(file), sample=20, **keys).rows == sample.rows
    assert jobs.run(str(file), **keys).report["rows_reused"] == 3000
    assert max(jobs.run(str(file), sample=20, limit=100, **keys).column("row_index")) < 100


def test_intervals_have_their_published_values():
    assert share_of(81, 263)[1:] == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert share_of(0, 20)[1:] == pytest.approx((0, 0.1611), abs=1e-4)
    chance = np.random.default_rng(0)
    draws = chance.multinomial(100, [0.08, 0.03, 0.89], 2000)
    intervals = [paired_difference(gained, lost, 100) for gained, lost, _ in draws]
    assert 0.93 < np.mean([one.low < 0.05 < one.high for one in intervals]) < 0.98


def test_report_compares_the_rows_that_outputs_share(jobs, command, tmp_path):
    rows = [
        {"a": "yes" if n % 10 else "no", "b": "<b>" if n == 7 else "yes", "y": "yes", "id": n}
        for n in range(100)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    source = str(tmp_path / "in.parquet")
    jobs.run(source, prompt="{id} {a}", label="y", output=tmp_path / "a")
    jobs.run(source, prompt="{id} at length {b}", label="y", output=tmp_path / "b", limit=50)
    code, printed = command("report", tmp_path / "a", tmp_path / "b")
    table = {line.split("  ")[0]: line for line in printed.splitlines()}
    assert code == 0
    assert "50 in common" in printed
    assert "6 of 50" in table["Answers that differ"]
    assert table["Accuracy"].split()[1::4] == ["90.0%", "98.0%"]
    assert "+8.0 (" in table["Against the first, in points"]
    assert table["Prompt tokens a row"].split()[-2:] == ["2.0", "4.0"]
    assert "{id} at length {b}" in table["prompt"]
    page = (tmp_path / "a" / "_mmbatch" / "comparison.html").read_text()
    assert page.count("<article") == 6
    assert "</small> &lt;b&gt;" in page
    assert "<p>7 yes</p>" in page


def test_outputs_of_other_inputs_are_not_paired(jobs, command, tmp_path):
    for name, first in (("a", 0), ("b", 5)):
        rows = [{"id": first + number} for number in range(3)]
        jobs.run(rows, prompt="{id}", output=tmp_path / name)
    code, printed = command("report", tmp_path / "a", tmp_path / "b")
    assert code == 2
    assert "kept columns differ" in printed
