import json
import random

import pytest

from mmbatch import JobError
from mmbatch.jobs.report.summary import summarise
from mmbatch.jobs.run.steps.threshold import Calibration, Trial
from mmbatch.pipeline.request import Answer, packed_details
from tests.jobs.steps.conftest import Killed
from tests.support.media import photo

CASCADE = {"image": {"max_pixels": 1000}}
# For a confidence, the chance that the cheap answer is the full one.
STAGES = {
    "calibrated": lambda confidence: confidence**0.3,
    "overconfident": lambda confidence: 0.5 + 0.48 * confidence**4,
    "blind": lambda confidence: 0.93,
    "contrary": lambda confidence: 1.25 - 0.45 * confidence,
}


def trial_of(chance, stage):
    confidence = round(chance.uniform(0.5, 1), 2)  # with ties
    return Trial(confidence, chance.random() < STAGES[stage](confidence), 0.0, 1.0)


@pytest.mark.parametrize("stage", STAGES)
def test_in_1000_jobs_agreement_is_below_its_promise_in_at_most_5_percent(stage):
    chance = random.Random(0)
    population = [trial_of(chance, stage) for _ in range(20_000)]
    broken = cheap = 0
    for _ in range(1000):
        rows = chance.sample(population, chance.choice([400, 1000, 4000]))
        calibration = Calibration(0.95)
        size = calibration.sample_size(len(rows))
        calibration.add(rows[:size])
        accepted = [row.agrees for row in rows[size:] if calibration.accepts(row.confidence)]
        broken += accepted.count(False) > 0.05 * len(rows)
        cheap += len(accepted) / len(rows)
    assert broken <= 50
    assert cheap > (300 if stage == "calibrated" else 20)


class Model:
    """Its cheap stage is wrong where it is unsure, and from `drift` on in a third of all rows."""

    drift = float("inf")
    cheap_tokens = 10

    def __call__(self, setup, task, prompt):
        if not prompt.isdigit():
            return Answer(prompt, "stop", 1, 1)
        number = int(prompt)
        confidence = random.Random(number).uniform(0.5, 1)
        answer = number % 2
        if not setup.image.max_pixels:
            confidence, tokens = 0.99, 100
        elif number % 97 == 5:
            return Answer.failed("decode", "too small")
        else:
            answer ^= confidence < 0.6 or (number >= self.drift and number % 3 == 0)
            tokens = self.cheap_tokens
        scores = [1 - confidence, confidence] if answer else [confidence, 1 - confidence]
        return Answer(
            ["even", "odd"][answer], "stop", tokens, 0, None, packed_details(scores=scores)
        )


@pytest.fixture
def run(jobs, script):
    script.reply = Model()

    def call(count, **keys):
        script.asked.clear()
        job = {"prompt": "{n}", "choices": ["even", "odd"], "cascade": CASCADE}
        keys = {**job, "output": jobs.folder / "out", **keys}
        return jobs.run([{"n": number} for number in range(count)], **keys)

    return call


def agreement(rows):
    return sum(row["response"] == ["even", "odd"][row["n"] % 2] for row in rows) / len(rows)


def test_only_the_sample_and_the_unsure_rows_are_asked_in_full(run, script):
    result = run(2000)
    cascade = result.report["cascade"]
    assert 0.55 < cascade["threshold"] < 0.6
    assert cascade["sampled"] == 160
    in_full = {int(prompt) for model, prompt in script.asked if model == 0}
    assert len(in_full) == 160 + cascade["escalated"] < 600
    assert in_full == {row["n"] for row in result.rows if row["response_stage"] == "full"}
    assert result.column("error") == [None] * 2000
    assert 0.95 <= agreement(result.rows) < 1
    assert script.loaded == [0, 1, 0]
    assert f"{cascade['cheap']:,} answered cheaply" in summarise(result.report)

    again = run(2000)
    assert (again.rows, script.asked) == (result.rows, [])
    later = run(2300).report["cascade"]
    assert (later["threshold"], later["sampled"]) == (cascade["threshold"], 15)
    with pytest.raises(JobError, match="--redo response"):
        run(2300, cascade=CASCADE | {"agreement": 0.99})


def test_new_rows_that_refute_the_threshold_get_a_new_one(run, script):
    first = run(1000).report["cascade"]
    script.reply.drift = 1000
    result = run(2000)
    assert result.report["cascade"]["sampled"] == 160
    assert (result.report["cascade"]["threshold"] or 1) > first["threshold"]
    assert agreement(result.rows[1000:]) >= 0.95


def test_a_cascade_that_does_not_pay_asks_in_full(run, script):
    script.reply.cheap_tokens = 90
    result = run(1000)
    assert set(result.column("response_stage")) == {"full"}
    assert len(script.asked) == 1160
    assert "does not pay" in summarise(result.report)


def test_a_cheap_stage_in_int8_counts_half(run, script, jobs):
    in_floats = run(200).report["cascade"]
    with pytest.raises(JobError, match="--redo response"):
        run(200, cascade=CASCADE | {"precision": "int8"})
    in_int8 = run(200, cascade=CASCADE | {"precision": "int8"}, output=jobs.folder / "int8")
    assert in_floats["cost"] - in_int8.report["cascade"]["cost"] == pytest.approx(0.05, abs=0.02)


def test_small_runs_add_up_to_a_sample(run, jobs):
    first = run(100)
    assert (first.report["cascade"]["threshold"], agreement(first.rows)) == (None, 1)
    assert "needs 60 more rows" in summarise(first.report)
    assert run(300).report["cascade"]["sampled"] == 60
    file = jobs.folder / "out" / "_mmbatch" / "cascade.json"
    file.write_text(json.dumps({"version": 2}))
    with pytest.raises(JobError, match="newer mmbatch"):
        run(300)


@pytest.mark.parametrize("answers", [100, 250, 900, 1250])
def test_the_threshold_and_the_table_survive_a_stop(run, script, jobs, answers):
    whole = run(1000, output=jobs.folder / "whole")
    work = len(script.asked)
    script.answers_left = answers
    with pytest.raises(Killed):
        run(1000)
    script.answers_left = float("inf")
    resumed = run(1000)
    assert resumed.report["cascade"]["threshold"] == whole.report["cascade"]["threshold"]
    assert resumed.rows == whole.rows
    assert len(script.asked) <= work - answers + 256  # a parcel is lost
    assert not list(jobs.folder.glob("out/_mmbatch/*.aside"))


def test_a_cascade_as_a_filter_and_in_shards(run, jobs):
    tasks = {
        "kind": {"prompt": "{n}", "choices": ["even", "odd"]},
        "say": {"prompt": "say {n}", "when": {"kind": "odd"}},
    }
    for shard in ("0/2", "1/2"):
        result = run(1000, prompt=None, choices=None, tasks=tasks, shard=shard)
    assert [row["say"] is not None for row in result.rows] == [
        row["kind"] == "odd" for row in result.rows
    ]
    total = json.loads((jobs.folder / "out" / "_mmbatch" / "report.json").read_text())
    assert total["cascade"]["tasks"]["kind"]["sampled"] == 320
    assert total["cascade"]["cheap"] == result.column("kind_stage").count("cheap") > 0
    assert total["skipped"]["say"] == result.column("say").count(None)


@pytest.mark.parametrize("cheap", ["processor", "model", "precision"])
def test_each_stage_answers_as_a_job_of_its_own(jobs, checkpoint, cheap):
    keys = {
        "processor": {"do_image_splitting": False},
        "model": checkpoint("siglip"),
        "precision": "int8-full",
    }
    cheaply = {cheap: keys[cheap]}
    rows = [{"image": photo(seed, (64, 64))} for seed in range(40)]
    job = {"prompt": "{image}", "choices": ["a", "a cat in detail"]}
    alone = {"full": jobs.run(rows, **job), "cheap": jobs.run(rows, **job, **cheaply)}
    result = jobs.run(rows, **job, cascade=cheaply | {"agreement": 0.5})
    assert set(result.column("response_stage")) == {"cheap", "full"}
    assert result.report["precision"] == "float32"
    for number, row in enumerate(result.rows):
        expected = alone[row["response_stage"]].rows[number]
        assert row["response_scores"] == pytest.approx(expected["response_scores"], abs=1e-4)
