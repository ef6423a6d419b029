import random
from collections import Counter

import pytest
import torch

from mmbatch.models.inputs.layout import Prompt
from mmbatch.pipeline.engine.arrays.penalties import Penalties
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.sequence import Sequence
from mmbatch.pipeline.settings import Sampling
from tests.support.jobs import questions
from tests.support.media import melody, wav


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
        ({"temperature": 1, "top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"temperature": 1, "top_p": 0.85}, [0.526, 0.316, 0.158, 0]),
    ],
)
def test_distribution(settings, expected):
    sequences = [Sequence(b"", Prompt([1]), None, 1, b"%d" % seed) for seed in range(4000)]
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().repeat(len(sequences), 1)
    counts = Counter(Sampler(Sampling(**settings), frozenset())(logits, sequences))
    assert [counts[token] / len(sequences) for token in range(4)] == pytest.approx(
        expected, abs=0.025
    )


def test_penalties_follow_rows_that_come_go_and_return():
    rng, penalties = random.Random(0), Penalties(1.2)
    rows = [Sequence(b"", Prompt(rng.choices(range(50), k=n + 1)), None, 1) for n in range(20)]
    for row in rows:
        row.repetition_penalty = rng.choice([None, 1.0, 0.7])
        row.frequency_penalty, row.presence_penalty = rng.choices([0, 0.5, -0.25], k=2)
    for _ in range(60):
        batch = [row for row in rows[: rng.randint(1, 20)] if rng.random() < 0.9] or rows[:1]
        logits = torch.randn(len(batch), 50, generator=torch.Generator().manual_seed(0))
        expected = logits.clone()
        for scores, row in zip(expected, batch, strict=True):
            factor = row.repetition_penalty or 1.2
            for token in {*row.prompt.token_ids, *row.output}:
                scores[token] *= factor if scores[token] < 0 else 1 / factor
            for token, count in Counter(row.output).items():
                scores[token] -= count * row.frequency_penalty + row.presence_penalty
        before = logits.clone()
        torch.testing.assert_close(penalties(logits, batch), expected)
        assert torch.equal(logits, before)
        for row in batch:
            row.output += rng.choices(range(50), k=rng.choice([1, 1, 3]))


def test_a_sample_depends_on_the_seed_and_the_row_alone(jobs):
    rows, job = questions(), {"temperature": 1.0, "seed": 3}
    together = jobs.run(rows, **job).column("response")
    alone = jobs.run(rows[::-1], **job, engine={"max_sequences": 1}).column("response")
    assert alone[::-1] == together
    assert jobs.run(rows, **job | {"seed": 4}).column("response") != together


def test_repeated_rows_get_different_samples(jobs):
    assert len(set(jobs.run(questions()[:1] * 6, temperature=1.0).column("response"))) == 6


def test_logprobs_match_the_logits(jobs, checkpoint):
    heard = {"model": checkpoint("whisper"), "prompt": "{a}"}
    for result in [
        jobs.run(questions(1, 2), logprobs=True, temperature=1.0),
        jobs.run([{"a": wav(melody(0))}], logprobs=True, **heard),
    ]:
        for index, logprobs in enumerate(result.column("response_logprobs")):
            trace = result.trace(index)
            steps = zip(trace.logits, trace.output, strict=True)
            assert logprobs == pytest.approx([float(x.log_softmax(-1)[t]) for x, t in steps])


def test_a_stop_string_ends_the_answer_before_it(jobs):
    whole = jobs.run(questions(1, 1), max_tokens=40).rows[0]["response"]
    stop = next(two for n in range(6, 30) if (two := whole[n : n + 3]).isascii())
    row = jobs.run(questions(1, 1), max_tokens=40, stop=["never said", stop]).rows[0]
    assert (row["response"], row["finish_reason"]) == (whole.split(stop)[0].strip(), "stop")
    assert row["output_tokens"] < 40
