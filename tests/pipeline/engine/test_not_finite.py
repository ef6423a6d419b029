"""Logits that are NaN or infinite fail their row, and no other."""

import pytest
import torch

from mmbatch.jobs.run.driver import run_job
from mmbatch.jobs.spec.load import load_job
from mmbatch.models.inputs.layout import Prompt
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.sequence import NO_TOKEN, Sequence
from mmbatch.pipeline.protocol import Mode
from mmbatch.pipeline.settings import Sampling
from tests.support.faulty import with_fault, with_faulty_token
from tests.support.jobs import SYSTEM, read_output
from tests.support.media import melody, photo, wav

CAUSE = "generate: the model's logits are not finite; try a wider `precision`, such as float32"
# The faulty rows come first and last among those that share a prefix, and in between.
QUESTIONS = ["!~", "A cat?", "A cat? ~", "A cat? Why?", "A car~ or a cat?", "Why?", "why~"]
FORMS = {
    "greedy": {},
    "sampled": {"temperature": 1.0, "top_p": 0.9, "top_k": 20, "logprobs": True},
    "stop": {"stop": "never said"},
    "choices": {"choices": ["a cat", "a car", "no"]},
    "schema": {"schema": {"enum": ["a cat", "no"]}, "max_tokens": 20, "logprobs": True},
}


def sample(logits, **settings):
    sequences = [Sequence(b"", Prompt([1]), None, 1, logprobs=[]) for _ in logits]
    return Sampler(Sampling(**settings), frozenset(), 1.1)(torch.tensor(logits), sequences)


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_sampler_picks_nothing_from_faulty_logits(temperature):
    nan, inf = torch.nan, torch.inf
    logits = [[0, nan, 99], [nan, nan, nan], [0, 1, inf], [-inf, -inf, -inf], [-inf, 0, 99]]
    assert sample(logits, temperature=temperature) == [NO_TOKEN] * 4 + [2]


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-60}, {"temperature": 1e60, "top_k": 1}, {"temperature": 1, "top_p": 1e-60}],
)
def test_extreme_settings_make_no_nan(settings):
    assert sample([[-torch.inf, 0, 1, 0.5]], **settings) == [2]


@pytest.mark.parametrize("engine", [{}, {"max_sequences": 2, "batch_tokens": 20, "kv_tokens": 96}])
@pytest.mark.parametrize("form", FORMS)
def test_rows_that_share_a_prefix_with_a_faulty_one(jobs, checkpoint, kernel_set, form, engine):
    rows = [{"a": question} for question in QUESTIONS]
    settings = {"prompt": "{a}", "system": SYSTEM, "engine": engine, **FORMS[form]}
    sound = jobs.run(rows, model=checkpoint("llama"), **settings)
    faulty = with_faulty_token(checkpoint("llama"), jobs.folder / "model", torch.inf)
    result = jobs.run(rows, model=faulty, **settings)
    for question, row, expected in zip(QUESTIONS, result.rows, sound.rows, strict=True):
        if "~" in question + expected["response"][:-1]:
            assert (row["response"], row["error"]) == (None, CAUSE)
            continue
        assert (row["response"], row["error"]) == (expected["response"], None)
        for column in {"response_logprobs", "response_scores"} & row.keys():
            assert row[column] == pytest.approx(expected[column], abs=1e-4)


def test_a_fault_in_one_choice_of_many(jobs, checkpoint):
    model = with_faulty_token(checkpoint("llama"), jobs.folder / "model", torch.nan)
    many = [f"{number} cats" for number in range(60)]
    tasks = {"a": {"prompt": "{q}", "choices": ["!~a", *many]}, "b": "{q}"}
    row = jobs.run([{"q": "Why?"}], model=model, prompt=None, tasks=tasks).rows[0]
    assert (row["a_error"], row["b_error"]) == (CAUSE, None)


def test_a_fault_in_the_middle_of_a_transcript(jobs, checkpoint):
    positions = "decoder.embed_positions.weight"
    model = with_fault(checkpoint("whisper"), jobs.folder / "model", positions, (6, 0), torch.nan)
    settings = {"model": model, "prompt": "{a}", "logprobs": True}
    rows = [{"a": wav(melody(0))}]
    assert jobs.run(rows, max_tokens=2, **settings).column("error") == [None]
    assert jobs.run(rows, max_tokens=9, **settings).column("error") == [CAUSE]


def test_an_embedding_that_overflows_as_it_is_pooled(jobs):
    model = with_fault(jobs.model, jobs.folder / "model", "projection.proj.weight", (0, 0), 1e30)
    (jobs.folder / "a.png").write_bytes(photo(0))
    settings = jobs.settings(input=jobs.folder / "*.png", model=model, prompt="{image}")
    run_job(load_job(settings, {}), Mode.EMBED)
    assert "not finite; try a wider `precision`" in read_output(settings["output"])[0]["error"]
