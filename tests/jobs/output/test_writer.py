"""The output mirrors the input, across runs."""

import json
import shutil
from contextlib import closing

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmbatch import JobError, RunError
from mmbatch.jobs.cluster import inline
from mmbatch.jobs.output import table, writer
from mmbatch.jobs.output.folder import open_output
from tests.support.jobs import questions, read_output

ROWS = [{"id": index, **row} for index, row in enumerate(questions(3, 3))]
MANY_PARTS = {"commit_seconds": 0, "engine": {"max_sequences": 3}}


@pytest.fixture
def run(jobs, tmp_path):
    return lambda rows, **settings: jobs.run(rows, output=tmp_path / "out", **settings)


def test_readers_see_one_table(run, tmp_path):
    rows = [*ROWS, {"id": 9, "image": b"junk", "question": "Why?"}]
    result = run(rows, **MANY_PARTS)
    out = tmp_path / "out"
    assert len(list(out.glob("*.parquet"))) > 2
    assert result.column("row_index") == result.column("id") == list(range(10))
    assert len(pd.read_parquet(out)) == 10
    loaded = datasets.Dataset.from_parquet(f"{out}/*.parquet", cache_dir=tmp_path / "cache")
    assert sorted(loaded["id"]) == list(range(10))
    assert json.loads((out / "_mmbatch" / "report.json").read_text()) == result.report
    assert result.report["prompt_tokens"] == sum(result.column("prompt_tokens"))
    assert 0 < result.report["seconds"]["startup"] < result.report["seconds"]["total"]


def test_a_finished_job_loads_no_model_and_rewrites_nothing(run, tmp_path, monkeypatch):
    first, parts = run(ROWS), sorted((tmp_path / "out").iterdir())
    monkeypatch.setattr(inline, "build_stage", None)
    second = run(ROWS)
    assert (second.rows, second.report["rows_reused"]) == (first.rows, 9)
    assert sorted((tmp_path / "out").iterdir()) == parts


def test_only_new_and_changed_rows_are_computed(run, jobs):
    run(ROWS[:7], **MANY_PARTS)
    changed = [ROWS[8], {**ROWS[0], "id": 70}, *ROWS[5:1:-1], {**ROWS[1], "question": "New?"}]
    result = run(changed)
    assert (result.report["rows_reused"], len(result.traces)) == (5, 2)
    assert result.rows == jobs.run(changed).rows


def test_an_edited_kept_column_is_mirrored(run):
    run(ROWS)
    result = run([{**row, "id": -row["id"]} for row in ROWS])
    assert (result.column("id"), result.report["rows_reused"]) == (list(range(0, -9, -1)), 9)


def test_answers_that_left_the_input_come_back_for_free(run, tmp_path):
    first = run(ROWS)
    assert run(ROWS, limit=2).rows == first.rows[:2]
    assert run(ROWS, limit=0).rows == []
    again = run(ROWS)
    assert (again.rows, again.report["rows_reused"]) == (first.rows, 9)
    assert not list((tmp_path / "out" / "_mmbatch").glob("*.aside"))


def test_failed_rows_are_tried_again(run):
    assert run(ROWS, limits={"pixels": 10}).report["rows_failed"] == 9
    assert run(ROWS).column("error") == [None] * 9


def test_changed_settings_need_overwrite(run):
    run(ROWS)
    with pytest.raises(JobError, match=r"max_tokens: was 5, is now 2\n.*--overwrite"):
        run(ROWS, max_tokens=2)
    assert run(ROWS, max_tokens=2, overwrite=True).column("output_tokens") == [2] * 9


def test_a_part_appears_whole_or_not_at_all(run, jobs, tmp_path, monkeypatch):
    write_part, calls = table.write_part, []

    def fail_later(stream, **content):
        write_part(stream, **content)
        if calls.append(1) or len(calls) > 1:
            stream.truncate(50)
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(table, "write_part", fail_later)
        with pytest.raises(RunError, match="No space left"):
            run(ROWS, **MANY_PARTS)
    committed = len(read_output(tmp_path / "out"))
    resumed = run(ROWS)
    # The answers of the part that failed were set aside.
    assert 0 < committed < resumed.report["rows_reused"] < 9
    assert resumed.rows == jobs.run(ROWS).rows


def test_an_output_in_use_is_refused(run, tmp_path):
    with closing(open_output(tmp_path / "out")), pytest.raises(JobError, match="Another run"):
        run(ROWS)


def test_a_run_stops_when_its_folder_is_deleted_and_begun_again(run, tmp_path, monkeypatch):
    commit, second = writer.Output.commit, []

    def start_again(self):
        if list(tmp_path.glob("out/*.parquet")):
            monkeypatch.setattr(writer.Output, "commit", commit)
            shutil.rmtree(tmp_path / "out")
            second.append(open_output(tmp_path / "out"))
        return commit(self)

    monkeypatch.setattr(writer.Output, "commit", start_again)
    with pytest.raises(RunError, match="lost its lock"):
        run(ROWS, commit_seconds=0, engine={"max_sequences": 1})
    assert sorted(path.name for path in tmp_path.glob("out/**/*")) == ["_mmbatch", "lock"]
    second[0].close()


def test_other_files_are_never_overwritten(run, tmp_path):
    (tmp_path / "out").mkdir()
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "out" / "mine.parquet")
    with pytest.raises(JobError, match=r"mine\.parquet"):
        run(ROWS, overwrite=True)
    assert len(pq.read_table(tmp_path / "out")) == 1


def test_ctrl_c_commits_what_is_finished(run, tmp_path, monkeypatch):
    def interrupt(self, progress):
        if progress.done:
            raise KeyboardInterrupt

    monkeypatch.setattr("mmbatch.jobs.run.progress.ProgressDisplay.update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(ROWS, commit_seconds=3600, engine={"max_sequences": 1})
    report = json.loads((tmp_path / "out" / "_mmbatch" / "report.json").read_text())
    assert 0 < report["rows_answered"] == len(read_output(tmp_path / "out"))
    assert not report["finished"]


def test_an_extension_type_that_is_not_registered_keeps_its_name(jobs):
    tag = {b"ARROW:extension:name": b"shop.month", b"ARROW:extension:metadata": b"M"}
    schema = pa.schema([("question", pa.string()), pa.field("month", pa.int64(), metadata=tag)])
    pq.write_table(pa.table([["Why?"], [600]], schema=schema), jobs.folder / "in.parquet")
    jobs.run(jobs.folder / "in.parquet", prompt="{question}", output=jobs.folder / "out")
    assert tag.items() <= pq.read_table(jobs.folder / "out").field("month").metadata.items()
