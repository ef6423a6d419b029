"""`make bench` judges fairly: by the better peer, and on the same tokens."""

import random

import numpy as np
import pyarrow as pa
import pytest
import torch

from benchmarks.contenders import Timing
from benchmarks.judging import perplexity
from benchmarks.judging.targets import verdicts
from benchmarks.long_speech.__main__ import MOST_CORRELATION, WINDOW, greatest_likeness, joined
from mmbatch.jobs.spec.job import Job
from tests.support.jobs import chat_of, full_forward, questions, read_output, reference


def rounds(*seconds, responses=(), **report):
    return [Timing(one, one, 1000, list(responses), report) for one in seconds]


def test_a_ratio_is_of_medians_and_against_the_better_mode():
    timings = {
        "int8-full": rounds(10, 5, 90),
        "vllm-compiled": rounds(30, 30, 30),
        "vllm-eager": rounds(1, 16, 16),
    }
    assert "vllm-eager / int8-full: 1.60x; target 1.7: MISSED" in next(
        verdicts("video", timings, None)
    )
    del timings["vllm-eager"]
    assert next(verdicts("video", timings, None)).endswith("not judged without vllm-eager")


def test_equal_accuracy_does_not_hide_changed_answers():
    timings = {
        "float32": rounds(1, responses="yyyyynnnnn", accuracy=0.8, right=8),
        "int8": rounds(1, responses="nyyyynnnny", accuracy=0.8, right=8),
    }
    _, lost, kept = verdicts("accuracy", timings, None)
    assert lost.endswith("0.00 points below float32; target 1.5: met")
    assert kept.endswith("80.0% of float32's answers; target 93: MISSED")


def test_words_agree_whatever_their_punctuation():
    timings = {
        "mmbatch": rounds(1, responses=["Ask not, 5-1 two."]),
        "int8-full": rounds(1, responses=["ask not five 1 2"]),
        "int8": rounds(1, responses=["Ask not 5"]),
    }
    _, same, fewer = verdicts("long_speech", timings, None)
    assert same.endswith("5 words, which agree with mmbatch's by 100%")
    assert fewer.endswith("3 words, which agree with mmbatch's by 75%")


def test_a_window_that_comes_again_is_found():
    noise = np.random.default_rng(0).normal(size=(2, 8000)).astype(np.float32)
    samples = joined([[noise[0]], [noise[1]]], 3, random.Random(0))
    assert greatest_likeness(samples) < MOST_CORRELATION
    samples[-WINDOW:] = samples[:WINDOW] / 2
    assert greatest_likeness(samples) > MOST_CORRELATION


def test_forced_tokens_get_the_log_probabilities_of_transformers(jobs, smolvlm):
    rows = questions(2, 1)
    table = pa.Table.from_pylist(rows)
    free = Job(**jobs.settings(input=table))
    exact = perplexity.score(free)
    names = [row["request_hash"] for row in read_output(free.output)]
    swapped = {names[0]: exact[names[1]], names[1]: exact[names[0]]}
    assert swapped[names[0]].tokens != exact[names[0]].tokens
    forced = perplexity.score(Job(**jobs.settings(input=table)), swapped)
    plain = reference(smolvlm)
    for name, row in zip(names, rows, strict=True):
        tokens = swapped[name].tokens
        inputs = plain.inputs(chat_of(row["image"], row["question"]))
        logprobs = full_forward(plain.model, inputs, tokens[:-1]).log_softmax(-1)
        expected = logprobs[torch.arange(len(tokens)), tokens].tolist()
        assert forced[name].logprobs == pytest.approx(expected, abs=1e-3)
    rounded = perplexity.score(Job(**jobs.settings(input=table, precision="int8-full")), exact)
    for name in names:
        assert rounded[name].tokens == exact[name].tokens
        assert rounded[name].logprobs != exact[name].logprobs
