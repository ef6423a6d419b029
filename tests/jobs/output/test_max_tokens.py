"""Raising `max_tokens` answers again only what was cut off."""

from contextlib import suppress
from dataclasses import replace

import pytest

from mmbatch import JobError
from tests.support.jobs import questions
from tests.support.mirror import Mirror, rows_of

pytestmark = pytest.mark.usefixtures("small_parts")
ROWS = [{"id": n, "prompt": f"{n}" + "x" * n} for n in range(10)]  # of 1 to 10 tokens
LOW = Mirror(ROWS, max_tokens=4)


def stop(slots):
    raise KeyboardInterrupt


@pytest.mark.parametrize(("tasks", "cut_off"), [(("",), [6, 3, 0]), (("a", "bb"), [15, 9, 0])])
def test_only_answers_that_were_cut_off_are_computed(tmp_path, tasks, cut_off):
    replace(LOW, tasks=tasks).run(tmp_path)
    for max_tokens, count in zip((7, 256, 300), cut_off, strict=True):
        mirror = Mirror(ROWS, tasks, max_tokens=max_tokens)
        assert mirror.run(tmp_path) == count
        mirror.assert_mirrored(tmp_path)
        assert not list(tmp_path.rglob("*.aside"))


def test_a_row_keeps_its_short_answer_until_it_has_a_longer_one(tmp_path):
    LOW.run(tmp_path)
    higher = Mirror(ROWS, max_tokens=7, answers_in_scan=False, answers_a_commit=2)
    with suppress(KeyboardInterrupt):
        higher.run(tmp_path, on_commit=stop)
    lengths = [row["output_tokens"] for row in rows_of(tmp_path)]
    assert (len(lengths), sum(length > 4 for length in lengths)) == (10, 2)
    assert higher.run(tmp_path) == 4
    higher.assert_mirrored(tmp_path)


def test_answers_set_aside_outlast_two_raises(tmp_path):
    LOW.run(tmp_path)
    assert Mirror(ROWS[9:], max_tokens=5).run(tmp_path) == 1
    assert Mirror(ROWS[9:], max_tokens=6).run(tmp_path) == 1
    assert Mirror(ROWS, max_tokens=6).run(tmp_path) == 5
    Mirror(ROWS, max_tokens=6).assert_mirrored(tmp_path)


def test_a_lower_cap_is_refused(tmp_path):
    LOW.run(tmp_path)
    with pytest.raises(JobError, match=r"was 4, is now 3\n.*may be raised, but not lowered"):
        replace(LOW, max_tokens=3).run(tmp_path)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_run_gives_what_a_new_output_would_have(jobs, tmp_path, temperature):
    rows = questions(2, 3)
    job = {"temperature": temperature, "max_tokens": 6}
    job["stop"] = [jobs.run(rows, **job | {"max_tokens": 2}).rows[0]["response"]]
    low = jobs.run(rows, output=tmp_path / "out", **job | {"max_tokens": 3})
    cut_off = low.column("finish_reason").count("length")
    assert 0 < cut_off == low.report["rows_cut_off"] < len(rows)
    raised = jobs.run(rows, output=tmp_path / "out", **job)
    assert (raised.report["rows_answered"], len(raised.traces)) == (cut_off, cut_off)
    assert raised.rows == jobs.run(rows, **job).rows
    assert raised.report["rows_cut_off"] == raised.column("finish_reason").count("length")
