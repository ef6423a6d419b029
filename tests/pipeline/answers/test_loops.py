import json
import random

import numpy as np
import pytest

from mmbatch.jobs.report.summary import summarise
from mmbatch.pipeline.answers.loops import loop_end
from tests.support.media import melody, wav
from tests.support.scripted import script

WORDS = random.Random(0).choices(["a", "cat", "sits", "on", "the", "red", "mat", "now"], k=400)
PROSE = " ".join(WORDS) + ".\n"
START = "It begins well. "
ROWS = [{"question": "Why?"}, {"question": "How?"}]


@pytest.mark.parametrize(
    ("cycle", "within"),
    [
        ("a", 110),
        (" the", 110),
        ("I a ", 110),
        ("猫がいます。", 110),
        ("The cat sits on the mat. ", 140),
        (PROSE[:150], 460),
        (PROSE, 3 * len(PROSE) + 10),
        ("-", 410),
        ("\n", 410),
        ("0.0, ", 410),
        ("| cat | 1 | grey |\n", 620),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_loop_is_caught_early(cycle, within):
    assert loop_end(START + cycle * (6000 // len(cycle) + 1)) <= len(START) + within


@pytest.mark.parametrize(
    "text",
    [
        PROSE * 2,
        "Title\n" + "-" * 200 + "\nText",
        "Chapter 1 " + ". " * 80 + "7",
        "|" + "---|" * 40 + "\n" + "| none | none |\n" * 25,
        "<table>" + "<tr><td>none</td><td>none</td></tr>" * 25,
        "<otsl>" + ("<ecel>" * 12 + "<nl>") * 20,
        "".join(f"{number}. The same words in each line\n" for number in range(200)),
        "We sing the same line here\n" * 4,
        json.dumps([{"kind": "cat", "seen": True}] * 20),
        json.dumps([0] * 100),
        "",
    ],
    ids=lambda text: text[:12],
)
def test_honest_repetition_is_spared(text):
    assert loop_end(text) is None


@pytest.fixture
def run(jobs, checkpoint):
    shared = {"model": checkpoint("qwen3"), "prompt": "{question}", "max_tokens": 160}
    return lambda rows=ROWS, **keys: jobs.run(rows, **shared | keys)


def test_keep_stop_and_retry(run, checkpoint, monkeypatch):
    tried = {}

    def write(sequence):
        tried[round(sequence.sampling.temperature, 1)] = None
        return "Fine." if sequence.sampling.temperature > 0.5 else START + "the cat " * 100

    script(monkeypatch, checkpoint("qwen3"), write)
    kept = run().rows[0]
    result = run(loops="stop")
    stopped = result.rows[0]
    assert (kept["finish_reason"], stopped["finish_reason"]) == ("length", "repetition")
    assert kept["response"].startswith(stopped["response"])
    assert 110 < len(stopped["response"]) < 140
    assert "2 answers repeated themselves" in summarise(result.report)
    retried = run(loops="retry").rows[0]
    assert (retried["response"], retried["finish_reason"]) == ("Fine.", "stop")
    assert list(tried) == [0, 0.3, 0.6]


def test_if_every_attempt_loops_the_first_is_kept(run, checkpoint, monkeypatch):
    script(monkeypatch, checkpoint("qwen3"), lambda one: f"{one.sampling.temperature}" + " a" * 99)
    row = run(ROWS[:1], prompt=None, tasks={"say": "{question}"}, loops="retry").rows[0]
    assert (row["say"][:7], row["finish_reason"]) == ("0.0 a a", "repetition")


def test_a_retry_depends_on_the_seed_and_the_row_alone(run, checkpoint, monkeypatch):
    def write(sequence):
        return "Well" if sequence.sampling.temperature else " the" * 99

    script(monkeypatch, checkpoint("qwen3"), write)
    monkeypatch.setattr("mmbatch.pipeline.engine.attempts.RETRY_RISES", [1e4])
    job = {"loops": "retry", "max_tokens": 40}
    together = run(**job).column("response")
    assert run(ROWS[::-1], **job, engine={"max_sequences": 1}).column("response") == together[::-1]
    assert len({*together, *run(**job, seed=1).column("response")}) == 4


def test_json_that_loops_fails_its_row(run, checkpoint, monkeypatch):
    script(monkeypatch, checkpoint("qwen3"), lambda sequence: '"' + " the" * 200)
    assert "repeats itself" in run(schema={"type": "string"}, loops="stop").rows[0]["error"]


def test_only_the_window_that_loops_is_heard_again(jobs, checkpoint, monkeypatch):
    model = checkpoint("whisper")
    tried = set()
    always = False

    def write(sequence):
        tried.add((sequence.seed, sequence.sampling.temperature))
        return " the" * 99 if always or sequence.seed == (1).to_bytes(4) else " cat"

    script(monkeypatch, model, write, after="<|notimestamps|>")
    rows = [{"a": wav(np.concatenate([melody(seed) for seed in range(4)]))}]
    job = {"model": model, "prompt": "{a}", "max_tokens": 50}
    stopped = jobs.run(rows, **job, loops="stop").rows[0]
    windows = len(tried)
    assert (stopped["finish_reason"], windows > 1) == ("repetition", True)
    retried = jobs.run(rows, **job, loops="retry").rows[0]
    assert (retried["response"].split(), retried["finish_reason"]) == (["cat"] * windows, "stop")
    assert len(tried) == windows + 1
    tried.clear()
    always = True
    assert jobs.run(rows, **job, loops="retry").rows[0]["finish_reason"] == "repetition"
    assert len(tried) == 4 * windows
