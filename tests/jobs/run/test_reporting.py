"""report.json while a run goes on, and as the sum of the shards."""

import json
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from mmbatch import RunError
from mmbatch.jobs.output.files import OutputFiles
from mmbatch.jobs.output.folder import open_output
from mmbatch.jobs.output.ledger import Finished
from mmbatch.jobs.report.stored import read_report
from mmbatch.jobs.report.summary import state_of, summarise
from mmbatch.jobs.run import reporting
from mmbatch.jobs.run.item_counts import ItemCounts
from mmbatch.jobs.run.progress import ProgressDisplay
from mmbatch.jobs.run.stats import RunStats
from mmbatch.jobs.spec.shard import WHOLE, Shard
from mmbatch.pipeline.request import Answer, Item

BROKEN = Answer.failed("decode", "broken")


class Runs:
    """Reporters on one output, under a clock that the test sets."""

    def __init__(self, out, resources):
        self.out = out
        self.now = 0.0
        self._resources = resources

    def start(self, shard=WHOLE, prompt="a"):
        folder = self._resources.enter_context(closing(open_output(self.out, shard)))
        folder.announce({"prompt": prompt}, [], overwrite=False)
        stats = self._resources.enter_context(closing(RunStats(time.perf_counter())))
        job = SimpleNamespace(describe=lambda: {"model": "m", "shard": str(shard)})
        reporter = reporting.Reporter(stats, ProgressDisplay(False), folder, job, dict)
        return SimpleNamespace(folder=folder, stats=stats, reporter=reporter)

    def whole(self, shard, *, input_rows=10, failures=(), scores=None, finished=True, prompt="a"):
        """A run with five rows, of which it reuses one."""
        run = self.start(shard, prompt)
        run.reporter.begin()
        run.stats.count_scanned(input_rows=input_rows, rows=5, reused=1)
        run.stats.end_scan()
        run.stats.count_finished(Finished(4 - len(failures), list(failures), 7))
        with closing(run.folder):
            return run.reporter.last_report(finished=finished, scores=scores)

    def stored(self, *keys):
        report = json.loads((self.out / "_mmbatch" / "report.json").read_text())
        return [report[key] for key in keys] if keys else report

    def states(self):
        return [shard["state"] for shard in self.stored()["shards"]]


@pytest.fixture
def runs(tmp_path, monkeypatch):
    with ExitStack() as resources:
        runs = Runs(tmp_path, resources)
        monkeypatch.setattr(reporting, "time", SimpleNamespace(monotonic=lambda: runs.now))
        yield runs


def advance(runs, run, seconds, *, scanned=0, answered=0):
    """Half of the scanned rows are reused."""
    runs.now += seconds
    run.stats.count_scanned(input_rows=scanned, rows=scanned, reused=scanned // 2)
    run.stats.count_finished(Finished(answered, [], 0))
    run.reporter.tick()


def test_the_rate_and_the_time_left_before_the_scan_has_ended(runs):
    keys = ("rows_per_second", "rows_left", "seconds_left")
    run = runs.start()
    run.reporter.begin()
    advance(runs, run, 10, scanned=2000, answered=100)
    assert runs.stored(*keys) == [10, None, None]
    assert runs.stored("finished", "running", "scan_finished") == [False, True, False]
    run.stats.expected_input_rows = 10_000
    advance(runs, run, 9, answered=100)
    assert runs.stored("rows_answered") == [100]
    advance(runs, run, 1)
    assert runs.stored(*keys) == [10, 4800, 480]
    assert "with about 8 min left" in state_of(runs.stored())
    advance(runs, run, 10, scanned=10_000, answered=100)
    assert runs.stored(*keys) == [10, None, None]
    run.stats.end_scan()
    advance(runs, run, 10, answered=100)
    assert runs.stored(*keys) == [10, 5600, 560]
    assert run.reporter.last_report(finished=False) == runs.stored()
    advance(runs, run, 100)
    assert runs.stored("running", "seconds_left") == [False, None]
    assert "broke off" in state_of(runs.stored())


def test_with_nothing_to_answer_the_scan_decides(runs):
    run = runs.start()
    run.reporter.begin()
    run.stats.expected_input_rows = 1000
    run.stats.count_scanned(input_rows=100, rows=100, reused=100)
    advance(runs, run, 10)
    assert runs.stored("rows_left", "seconds_left") == [0, 90]


def test_the_rate_is_that_of_the_last_minutes(runs):
    run = runs.start()
    run.reporter.begin()
    for answered in [60] * 20 + [600] * 10:
        advance(runs, run, 60, scanned=2 * answered, answered=answered)
    assert runs.stored("rows_per_second") == [10]


def test_the_last_report_stays_until_the_job_is_accepted(runs):
    report = runs.whole(WHOLE)
    advance(runs, runs.start(), 100, scanned=10)
    assert runs.stored() == report
    assert (state_of(report), report["seconds"]["first_commit"]) == ("", None)


def test_only_the_first_commit_is_noted(runs, monkeypatch):
    run = runs.start()
    for elapsed in (3, 5):
        monkeypatch.setattr(RunStats, "elapsed", elapsed)
        run.stats.note_commit()
    assert run.reporter.last_report(finished=True)["seconds"]["first_commit"] == 3


def test_a_refresh_that_fails_ends_no_run(runs):
    run = runs.start()
    (runs.out / "_mmbatch" / "report.json").mkdir()
    run.reporter.begin()
    with pytest.raises(RunError, match="Can't write"):
        run.reporter.last_report(finished=True)


def test_shards_add_up(runs):
    def score(right, row_index, label):
        figures = {"accuracy": right / 4, "labelled": 4, "right": right}
        matrix = {"yes": {"yes": right, "no": 0}, label: {"yes": 4 - right, "no": 0}}
        task = {"confusion_matrix": matrix, "mistakes": [{"row_index": row_index, "label": label}]}
        return figures | {"tasks": {"a": figures | task}}

    own = runs.whole(Shard(0, 2), failures=[BROKEN], scores=score(1, 8, "no"))
    assert (own["rows"], own["shards_unfinished"]) == (5, [1])
    assert "0/2, to which these figures belong. Shards finished: 1 of 2." in summarise(own)
    assert runs.stored("finished", "seconds_left") == [False, None]
    runs.whole(Shard(1, 2), failures=[BROKEN, BROKEN], scores=score(3, 2, "dog"))
    counts = ("input_rows", "rows", "rows_reused", "rows_answered", "rows_failed", "prompt_tokens")
    assert runs.stored(*counts) == [10, 10, 2, 5, 3, 14]
    assert runs.stored("finished", "errors", "accuracy") == [True, {"decode: broken": 3}, 0.5]
    task = runs.stored()["tasks"]["a"]
    assert [mistake["row_index"] for mistake in task["mistakes"]] == [2, 8]
    assert task["confusion_matrix"] == {
        "yes": {"yes": 4, "no": 0},
        "no": {"yes": 3, "no": 0},
        "dog": {"yes": 1, "no": 0},
    }
    assert runs.stored()["job"]["shard"] is None


def test_shards_that_have_not_finished_are_named(runs):
    runs.whole(Shard(0, 8), prompt="b")
    runs.whole(Shard(1, 8), input_rows=9)
    runs.whole(Shard(3, 8), finished=False)
    runs.start(Shard(4, 8)).reporter.begin()
    (runs.out / "_mmbatch" / "report.6-of-8.json").write_text('{"format": 1}')
    (runs.out / "_mmbatch" / "report.7-of-8.json").write_text("{")
    runs.whole(Shard(2, 8))
    expected = ["outdated", "outdated", "finished", "broke off", "running", *["not started"] * 3]
    assert runs.states() == expected
    assert "Shards finished: 1 of 8. Not finished: 0-1,3-7." in state_of(runs.stored())


def test_running_shards_add_their_rates_and_the_slowest_gives_the_time(runs):
    first = runs.start(Shard(0, 2))
    second = runs.start(Shard(1, 2))
    for run in (first, second):
        run.reporter.begin()
        run.stats.count_scanned(input_rows=500, rows=220, reused=0)
        run.stats.end_scan()
    advance(runs, first, 10, answered=20)
    advance(runs, second, 0, answered=120)
    assert runs.stored("rows_per_second", "rows_left", "seconds_left") == [14, 300, 100]


def test_an_older_sum_does_not_stay_in_place_of_the_last(runs, monkeypatch):
    slow = runs.start(Shard(0, 2))
    slow.stats.input_rows = 10
    write = slow.folder.write_total_report

    def write_late(content):
        monkeypatch.setattr(slow.folder, "write_total_report", write)
        runs.whole(Shard(1, 2))
        write(content)

    monkeypatch.setattr(slow.folder, "write_total_report", write_late)
    slow.reporter.last_report(finished=True)
    assert runs.states() == ["finished", "finished"]


def test_a_reader_adds_up_what_a_killed_shard_did_not(runs):
    runs.whole(Shard(0, 2))
    before = json.dumps(runs.stored())
    runs.whole(Shard(1, 2))
    (runs.out / "_mmbatch" / "report.json").write_text(before)
    assert state_of(read_report(OutputFiles(runs.out))) == "All 2 shards have finished."


@pytest.mark.parametrize("between", [WHOLE, Shard(0, 3)])
def test_reports_of_an_earlier_n_do_not_come_back(runs, between):
    for shard in (Shard(0, 2), Shard(1, 2), between, Shard(0, 2)):
        runs.whole(shard)
    assert runs.states() == ["finished", "not started"]


def test_the_summary_s_notes(runs):
    report = runs.whole(WHOLE)
    assert "Note" not in summarise(report)
    report |= {"rows_unchecked": 2, "rows_cut_off": 1200}
    report |= {"store_too_small": True, "store_size_needed": 12 * 10**9}
    summary = summarise(report)
    assert "2 rows keep their answers unchecked" in summary
    assert "1,200 rows were cut off by `max_tokens`. Raise it and run again: only those" in summary
    assert "`store_size: 12GB`" in summary


def test_an_item_counts_once_and_what_the_run_encoded_is_no_hit():
    a, b, c = Item("image", b"1" * 32), Item("video", b"1" * 32), Item("image", b"2" * 32)
    with closing(ItemCounts()) as counts:
        assert [counts.add_decoded([a, b, a]), counts.add_decoded([b, c])] == [2, 1]
        assert [counts.add_encoded([a]), counts.add_found([a, b]), counts.add_found([b])] == [
            1,
            1,
            0,
        ]
        assert counts.add_encoded([a, b]) == 1
