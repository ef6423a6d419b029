import itertools
import random

import pytest

from mmbatch import JobError
from mmbatch.pipeline.engine.engine import Engine
from tests.support.jobs import chat_of, full_forward, questions, reference

MIXED = ["yes", "no", "cat", "cat in the image", "car", "A", "a", "1", "10", "<image>"]


def expected_scores(folder, chat, choices):
    """One plain forward pass for each spelling."""
    plain, owners = reference(folder), {}
    inputs, tokenizer = plain.inputs(chat), getattr(plain.processor, "tokenizer", plain.processor)
    for choice in choices:
        recased = choice[0].swapcase() + choice[1:]
        for word in {choice, choice if recased in choices else recased}:
            for text in (word, f" {word}"):
                owners[tuple(tokenizer.encode(text, split_special_tokens=True))] = choice
    own = {}
    for tokens in sorted(owners, key=len, reverse=True):
        logprobs = full_forward(plain.model, inputs, tokens[:-1]).double().log_softmax(-1)
        longer = sum(value for other, value in own.items() if other[: len(tokens)] == tokens)
        own[tokens] = float(logprobs[range(len(tokens)), tokens].sum().exp()) - longer
    sums = {c: sum(own[tokens] for tokens in own if owners[tokens] == c) for c in choices}
    return {choice: value / sum(sums.values()) for choice, value in sums.items()}


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        ("smolvlm", {}),
        ("smolvlm", {"batch_tokens": 7, "block_tokens": 4}),
        ("smolvlm", {"prefix_cache": False, "kv_tokens": 160}),
        ("qwen2_5_vl", {}),
        ("qwen3_vl", {}),
        ("qwen3_5", {}),
        ("qwen3_5", {"batch_tokens": 7, "block_tokens": 4}),
        ("qwen3_5", {"prefix_cache": False}),
    ],
)
def test_probabilities_match_transformers(jobs, checkpoint, name, engine):
    rows, model = questions(1, 2), checkpoint(name)
    result = jobs.run(rows, model=model, choices=MIXED, engine=engine, logprobs=True)
    for row, given in zip(result.rows, rows, strict=True):
        expected = expected_scores(model, chat_of(given["image"], given["question"]), MIXED)
        # Relative, because a random model gives long choices next to nothing.
        assert row["response_scores"] == pytest.approx(expected, rel=2e-4, abs=0)
        assert sum(row["response_scores"].values()) == pytest.approx(1)
        assert row["response"] == max(expected, key=expected.get)
        assert row["response_logprobs"]


def test_a_thousand_choices_take_no_step_for_each(jobs, monkeypatch):
    choices = [" ".join(word) for word in itertools.product("qwertyuiop", repeat=3)]
    steps, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: steps.append(1) or step(self))
    row = questions(1, 1)[0]
    result = jobs.run([row], choices=choices)
    scores, some = result.rows[0]["response_scores"], random.Random(0).sample(choices, 12)
    assert (len(scores), sum(scores.values())) == (1000, pytest.approx(1))
    expected = expected_scores(jobs.model, chat_of(row["image"], row["question"]), some)
    total = sum(scores[choice] for choice in some)
    assert {c: scores[c] / total for c in some} == pytest.approx(expected, rel=2e-4, abs=0)
    assert len(steps) < 20
    assert not result.traces  # nothing was sampled


def test_choices_ignore_the_temperature(jobs):
    rows, choices = questions(1, 1) * 2, ["a", "b"]
    warm, cold = (jobs.run(rows, choices=choices, temperature=t).rows for t in (2.0, 0.0))
    assert [row["request_hash"] for row in warm] == [row["request_hash"] for row in cold]


def test_too_little_cache_fails_the_row(jobs):
    result = jobs.run(questions(1, 1), choices=MIXED, engine={"kv_tokens": 16})
    assert "engine.kv_tokens" in result.rows[0]["error"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"choices": ["a"]}, "two or more"),
        ({"choices": ["a", " a"]}, "twice"),
        ({"choices": ["a", "b"], "schema": {"type": "integer"}}, "only one of"),
    ],
)
def test_refusals(jobs, settings, message):
    with pytest.raises(JobError, match=message):
        jobs.run(questions(1, 1), **settings)
