"""When a batch that is not full is finished. The clock is a stand-in."""

from types import SimpleNamespace

import pytest

from mmbatch.pipeline.request import Answer
from mmbatch.pipeline.stages import generate, pacing


class SlowEngine:
    """A prefill takes a second, and any other step 50 ms."""

    is_full = False
    prefill_tokens = 0
    graph_steps = 0
    embeddings = SimpleNamespace(is_full=False)

    def __init__(self, clock):
        self.clock = clock
        self.rows = []
        self.steps = 0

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


@pytest.fixture
def arrivals(monkeypatch):
    """Feeds a row every 20 s. Gives the steps taken, and the answers after each row."""
    clock = SimpleNamespace(now=0.0)
    for module in (generate, pacing):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def feed(rows, max_tokens, answer_tokens):
        prompt = SimpleNamespace(item_keys=(), answer_tokens=answer_tokens)
        handoff = SimpleNamespace(prompt=prompt, task=0, options="", seed=b"")
        rules = SimpleNamespace(sampling=SimpleNamespace(max_tokens=max_tokens))
        passes = SimpleNamespace(prompt=prompt, seed=b"", rules=rules)
        passes.take = lambda ended: Answer("", "stop", 0, 0)
        monkeypatch.setattr(generate.Handoff, "from_bytes", lambda record: handoff)
        monkeypatch.setattr(generate, "Passes", lambda *arguments: passes)
        engine = SlowEngine(clock)
        stage = generate.GenerateStage(lambda halvings: engine, None, lambda *task: None, 30)
        answered = []
        for row in range(rows):
            clock.now += 20
            results = [stage.generate({bytes([row]): b""}, drain=row == rows - 1)]
            while results[-1].busy:
                results.append(stage.generate({}, drain=row == rows - 1))
            answered.append(sum(len(result.answers) for result in results))
        return engine.steps, answered

    return feed


def test_long_answers_wait_to_share_their_steps(arrivals):
    assert arrivals(6, max_tokens=500, answer_tokens=500) == (502, [0, 0, 0, 0, 0, 6])


def test_no_row_waits_over_twenty_commits(arrivals):
    _, answered = arrivals(32, max_tokens=2000, answer_tokens=2000)
    assert answered == [0] * 29 + [30, 0, 2]


def test_short_answers_come_at_the_pace_of_commits(arrivals):
    assert arrivals(6, max_tokens=10, answer_tokens=10) == (30, [0, 2, 0, 2, 0, 2])


def test_answers_that_end_early_shorten_the_wait(arrivals):
    _, answered = arrivals(12, max_tokens=100, answer_tokens=10)
    assert answered == [0, 0, 0, 0, 5, 0, 2, 0, 2, 0, 2, 1]
