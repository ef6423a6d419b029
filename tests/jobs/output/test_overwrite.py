"""`--overwrite` deletes answers only once a new one is there, and never mixes the two."""

import shutil
from dataclasses import replace

import pyarrow as pa
import pytest

import mmbatch
from mmbatch.jobs.output import aside
from mmbatch.jobs.output.folder import DiskOutput
from mmbatch.jobs.run.driver import _Driver
from mmbatch.jobs.run.dry_run import plan_job
from mmbatch.jobs.spec.load import load_job
from tests.support.jobs import questions, read_output
from tests.support.mirror import Mirror, after_each_change, rows_of

ROWS = [{"id": n, "prompt": f"p{n}"} for n in range(20)]
PROMPTS = frozenset(row["prompt"] for row in ROWS)
OLD = Mirror(ROWS, mark=" old")
NEW = Mirror(ROWS, mark=" new", overwrite=True)


@pytest.fixture
def out(tmp_path, small_parts):
    """With old answers, some of them set aside."""
    OLD.run(tmp_path / "out")
    replace(OLD, rows=ROWS[:15]).run(tmp_path / "out")
    return tmp_path / "out"


def ages(output):
    return {row["response"].split()[1] for row in rows_of(output) if row["response"]}


def test_a_kill_at_any_moment_leaves_old_answers_or_new_ones(out, tmp_path, monkeypatch):
    left = []

    def copy():
        left.append(shutil.copytree(out, tmp_path / str(len(left))))

    with after_each_change(monkeypatch, DiskOutput, copy):
        NEW.run(out)
    NEW.assert_mirrored(out)
    assert not list(out.rglob("*.aside"))
    outcomes = []
    for killed in left:
        assert len(ages(killed)) <= 1
        replace(NEW, overwrite=False).run(killed)
        assert len(rows_of(killed)) == len(ROWS)
        outcomes.append(ages(killed))
    assert (outcomes[0], outcomes[-1]) == ({"old"}, {"new"})
    assert {"old", "new"} not in outcomes


def test_failed_rows_wait_for_the_first_answer(out):
    nearly_all = replace(NEW, failing=PROMPTS - {"p3"})
    nearly_all.run(out)
    nearly_all.assert_mirrored(out)


def test_a_run_in_which_every_row_fails_changes_nothing(out, caplog):
    before = rows_of(out)
    replace(NEW, failing=PROMPTS).run(out)
    assert rows_of(out) == before
    assert "Nothing was overwritten. Every row failed" in caplog.text
    assert OLD.run(out) == 0


def test_failed_rows_are_written_where_there_is_no_answer_to_lose(tmp_path):
    failed = replace(NEW, failing=PROMPTS)
    for mirror in (failed, replace(failed, rows=ROWS[3:])):
        mirror.run(tmp_path)
        mirror.assert_mirrored(tmp_path)


def test_an_empty_input_only_sets_the_answers_aside(out, caplog):
    replace(NEW, rows=[]).run(out)
    assert (rows_of(out), len(list(out.glob("*.parquet")))) == ([], 1)
    assert "The input is empty" in caplog.text
    assert OLD.run(out) == 0


def test_new_answers_that_cannot_be_written_cost_no_old_ones(out, monkeypatch):
    def full_disk(stream, **content):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(mmbatch.RunError, match="No space"):
        patch.setattr(aside, "write_part", full_disk)
        NEW.run(out)
    assert OLD.run(out) == 0


def test_a_damaged_part_is_overwritten_too(out):
    for part in out.glob("*.parquet"):
        part.write_bytes(b"junk")
    NEW.run(out)
    NEW.assert_mirrored(out)


def test_a_signal_before_the_first_answer_and_a_plan_after_a_kill(jobs, tmp_path, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    rows, out = questions(2, 2), tmp_path / "out"
    before = jobs.run(rows, output=out).rows
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_Driver, "_answer", interrupt)
        jobs.run([*rows, {"image": None, "question": "?"}], output=out, overwrite=True)
    assert read_output(out) == before

    job = load_job(jobs.settings(input=pa.Table.from_pylist(rows), output=out), {})
    assert plan_job(job)["rows_reused"] == 4
    (out / "_mmbatch" / "discarded").touch()
    assert plan_job(job)["rows_reused"] == 0
