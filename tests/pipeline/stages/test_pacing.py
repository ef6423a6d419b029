"""When a batch that is not full is finished. The clock is a stand-in."""

from itertools import cycle
from types import SimpleNamespace

import pytest

from mmbatch.pipeline.request import Answer
from mmbatch.pipeline.stages import generate, pacing
from tests.support.jobs import questions


class SlowEngine:
    """A prefill takes a second, and any other step 50 ms."""

    prefill_tokens = 0
    graph_steps = 0
    embeddings = SimpleNamespace(is_full=False)

    def __init__(self, clock, size):
        self.clock = clock
        self.size = size
        self.steps = 0
        self.rows = []

    @property
    def is_full(self):
        return len(self.rows) >= self.size

    def add(self, name, prompt, seed, embeddings, rules):
        self.rows.append(SimpleNamespace(name=name, output=[], length=prompt.answer_tokens))

    def step(self):
        prefills = sum(not row.output for row in self.rows)
        self.prefill_tokens += prefills
        self.clock.now += prefills or 0.05
        self.steps += 1
        for row in self.rows:
            row.output.append(0)
        ended = [row for row in self.rows if len(row.output) == row.length]
        self.rows = [row for row in self.rows if row not in ended]
        return ended


class OneByOne(SlowEngine):
    """Like transformers' `generate` on rows that can't share a batch: full while one runs."""

    @property
    def is_full(self):
        return any(row.output for row in self.rows)

    def step(self):
        self.rows, waiting = self.rows[:1], self.rows[1:]
        ended = super().step()
        self.rows += waiting
        return ended


@pytest.fixture
def arrivals(monkeypatch):
    """Feeds a row every 20 s. Gives the steps taken, and the answers after each row."""
    clock = SimpleNamespace(now=0.0)
    for module in (generate, pacing):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def feed(rows, max_tokens, answer_tokens, commit_seconds=30, size=64, kind=SlowEngine):
        prompt = SimpleNamespace(item_keys=(), answer_tokens=0)
        handoff = SimpleNamespace(prompt=prompt, task=0, options="", seed=b"")
        rules = SimpleNamespace(sampling=SimpleNamespace(max_tokens=max_tokens))
        passes = SimpleNamespace(prompt=prompt, seed=b"", rules=rules)
        passes.take = lambda ended: Answer("", "stop", 0, 0)
        monkeypatch.setattr(generate.Handoff, "from_bytes", lambda record: handoff)
        monkeypatch.setattr(generate, "Passes", lambda *arguments: passes)
        engine = kind(clock, size)
        stage = generate.GenerateStage(lambda _: engine, None, lambda *task: None, commit_seconds)
        lengths = cycle(answer_tokens)
        answered = []
        for row in range(rows):
            clock.now += 20
            prompt.answer_tokens = next(lengths)
            results = [stage.generate({bytes([row]): b""}, drain=row == rows - 1)]
            while results[-1].busy:
                results.append(stage.generate({}, drain=row == rows - 1))
            answered.append(sum(len(result.answers) for result in results))
        return engine.steps, answered

    return feed


def test_long_answers_wait_to_share_their_steps(arrivals):
    assert arrivals(6, max_tokens=500, answer_tokens=[500]) == (502, [0, 0, 0, 0, 0, 6])


def test_no_row_waits_over_ten_minutes(arrivals):
    _, answered = arrivals(32, max_tokens=2000, answer_tokens=[2000])
    assert answered == [0] * 29 + [30, 0, 2]


@pytest.mark.parametrize("commit_seconds", [0, 30, 3600])
def test_short_answers_wait_half_a_minute(arrivals, commit_seconds):
    assert arrivals(6, 10, [10], commit_seconds) == (30, [0, 2, 0, 2, 0, 2])


def test_answers_that_end_early_shorten_the_wait(arrivals):
    _, answered = arrivals(16, max_tokens=100, answer_tokens=[10])
    assert answered == [0] * 12 + [13, 0, 2, 1]


def test_a_batch_that_fills_late_is_not_drained(arrivals):
    """The second row comes after 40 s, and the first must then wait for the third."""
    assert arrivals(3, 10, [10, 2, 8], size=2) == (10, [0, 1, 2])


def test_overdue_rows_are_all_finished_also_in_several_batches(arrivals):
    assert arrivals(3, 10, [10], kind=OneByOne) == (30, [0, 2, 1])


def test_commit_seconds_changes_no_step(jobs, monkeypatch):
    monkeypatch.setattr(pacing, "LEAST_WAIT_SECONDS", 600)  # a busy machine may take 30 s
    rows = questions(12, 1)
    often = jobs.run(rows, max_tokens=20, commit_seconds=0, store=jobs.folder / "other")
    rarely = jobs.run(rows, max_tokens=20, commit_seconds=3600)
    assert often.report["steps"] == rarely.report["steps"] == 20
    assert often.rows == rarely.rows


def test_finished_answers_are_committed_while_others_go_on(jobs):
    output = jobs.folder / "out"
    jobs.run(questions(1, 6), output=output, commit_seconds=0, engine={"max_sequences": 2})
    assert len(list(output.glob("*.parquet"))) >= 3
