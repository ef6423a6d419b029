"""Padded graphs of mixed steps, and steps that are launched before the last tokens are read."""

import random

import pytest
import torch

from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.layout import PlacedItem, Prompt, Run
from mmbatch.models.kernels.recurrent.states import StateShape
from mmbatch.models.nn.packed import PackedDecoder
from mmbatch.pipeline.engine import graphs, model_runner
from mmbatch.pipeline.engine.engine import Engine
from mmbatch.pipeline.engine.sampler import Picks, Sampler
from mmbatch.pipeline.engine.sequence import Rules
from mmbatch.pipeline.settings import EngineSettings, Sampling
from tests.support.faulty import with_faulty_token
from tests.support.graphs import as_on_a_gpu
from tests.support.jobs import SYSTEM, assert_matches, chat_of, questions
from tests.support.media import photo

ROWS = questions(3, 3)
CHATS = [chat_of(row["image"], row["question"], system=SYSTEM) for row in ROWS]
ENGINES = {
    "chunked": {"batch_tokens": 48, "max_sequences": 4, "block_tokens": 4},
    "preempted": {"batch_tokens": 300, "kv_tokens": 240, "block_tokens": 4},
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "qwen3_5"])
def test_logits_are_those_of_transformers(jobs, checkpoint, monkeypatch, name, engine, caplog):
    as_on_a_gpu(monkeypatch)
    model = checkpoint(name)
    result = jobs.run(ROWS, model=model, system=SYSTEM, engine=ENGINES[engine], max_tokens=12)
    assert_matches(result, model, CHATS)
    assert "failed its check" not in caplog.text
    assert result.report["graph_steps"] > result.report["steps"] / 3


def test_one_graph_takes_media_at_other_places(jobs, monkeypatch):
    as_on_a_gpu(monkeypatch)
    rows = [{"text": "~" * (n + 1), "image": photo(n)} for n in range(6)]
    engine = {"max_sequences": 1, "prefix_cache": False}
    result = jobs.run(rows, prompt="{text}{image}", engine=engine, max_tokens=1)
    assert_matches(result, jobs.model, [chat_of(row["text"], row["image"]) for row in rows])
    assert result.report["graph_steps"] >= 4


def test_every_form_of_answer_is_as_on_a_cpu(jobs, monkeypatch):
    texts = jobs.run(ROWS, max_tokens=20).column("response")
    fields = {"first_key": {"enum": ["a cat", "no"]}, "second_key": {"type": "boolean"}}
    forms = {
        "stopped": {"stop": [text[4:6] for text in texts if text[4:6].isascii()][:4]},
        "sampled": {"temperature": 1.0, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        "typed": {"schema": {"properties": fields, "required": list(fields)}, "max_tokens": 60},
        "chosen": {"choices": ["a cat", "a car", "no"]},
        "short": {"max_tokens": 1},
    }
    tasks = {name: form | {"prompt": "{image}{question}"} for name, form in forms.items()}
    job = {"prompt": None, "tasks": tasks, "logprobs": True, "max_tokens": 20}
    job["engine"] = {"max_sequences": 7, "kv_tokens": 400, "block_tokens": 4}
    plain = jobs.run(ROWS, **job)
    as_on_a_gpu(monkeypatch)
    ahead = jobs.run(ROWS, **job)
    assert plain.column("error") == [None] * len(ROWS)
    assert "stop" in plain.column("stopped_finish_reason")
    for column, values in plain.rows[0].items():
        expected = plain.column(column)
        if column.endswith(("_logprobs", "_scores")) and values:
            expected = [pytest.approx(value, abs=1e-4) for value in expected]
        assert ahead.column(column) == expected, column


def test_a_row_that_is_not_finite_fails_alone(jobs, checkpoint, monkeypatch, caplog):
    model = with_faulty_token(checkpoint("llama"), jobs.folder / "model", torch.nan)
    rows = [{"a": f"Is there{'~' * (n % 2)} a cat {n}?"} for n in range(6)]
    expected = jobs.run(rows, model=model, prompt="{a}").rows
    as_on_a_gpu(monkeypatch)
    assert jobs.run(rows, model=model, prompt="{a}").rows == expected
    assert [row["error"] is None for row in expected] == [True, False] * 3
    assert "failed its check" not in caplog.text


class Blank(PackedDecoder):
    """It computes nothing, and notes each step's tokens. Its logits name the next token."""

    placement = Placement(torch.device("cpu"), torch.float32)
    context_tokens = 4096
    vocabulary_size = 16
    heads = 1
    kv_shape = (1, 1, 2)

    def __init__(self, switch=4096):
        self.batches = []
        self.switch = switch

    def regime(self, sequence_length):
        return int(sequence_length > self.switch)

    def __call__(self, batch):
        self.batches.append((batch.token_ids.tolist(), batch.regimes.tolist()))
        return torch.eye(16)[(batch.token_ids[batch.logit_rows] + 1) % 16]


def finish(engine, rows):
    ended = []
    while len(ended) < rows:
        ended += engine.step()
    return ended


@pytest.fixture
def ahead(monkeypatch):
    monkeypatch.setattr("mmbatch.pipeline.engine.engine.is_on_gpu", lambda placement: True)


def test_a_step_is_launched_before_the_last_one_is_read(ahead, monkeypatch):
    decoder, read, launched = Blank(), Picks.read, []
    monkeypatch.setattr(Picks, "read", lambda p: launched.append(len(decoder.batches)) or read(p))
    engine = Engine(
        decoder, EngineSettings(kv_tokens=64), Sampler(Sampling(max_tokens=4), frozenset([9])), ""
    )
    engine.add(b"long", Prompt([1]), b"", {})
    engine.add(b"short", Prompt([7]), b"", {})
    assert [one.output for one in finish(engine, 2)] == [[8, 9], [2, 3, 4, 5]]
    assert [tokens for tokens, _ in decoder.batches] == [[1, 7], [2, 8], [3, 9], [4]]
    assert launched == [2, 3, 4, 4]


def test_a_row_is_not_preempted_for_a_token_that_ends_it(ahead):
    sampler = Sampler(Sampling(max_tokens=3), frozenset([9]))
    engine = Engine(Blank(), EngineSettings(kv_tokens=32, prefix_cache=False), sampler, "")
    engine.add(b"long", Prompt([1] * 16), b"", {})
    engine.add(b"short", Prompt([8] * 16), b"", {})
    assert [one.output for one in finish(engine, 2)] == [[9], [2, 3, 4]]
    assert engine.prefill_tokens == 32


def test_a_row_that_changes_its_regime_starts_again(ahead):
    decoder = Blank(switch=3)
    engine = Engine(
        decoder, EngineSettings(kv_tokens=64), Sampler(Sampling(max_tokens=4), frozenset()), ""
    )
    engine.add(b"", Prompt([1, 2]), b"", {})
    assert finish(engine, 1)[0].output == [3, 4, 5, 6]
    assert decoder.batches[-2:] == [([1, 2, 3, 4], [1] * 4), ([5], [1])]


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_most_steps_of_a_run_with_mixed_lengths_are_graphs(monkeypatch, is_recurrent):
    """256 rows at a time, with photos of 200 to 400 tokens, and answers of 30 to 100."""
    as_on_a_gpu(monkeypatch)
    monkeypatch.setattr(model_runner.ModelRunner, "_recurrence", lambda *arguments: None)
    sizes, lay_out = [], model_runner.BatchState.lay_out

    def noting(self, step, idle_tokens):
        sizes.append((step.tokens, idle_tokens))
        return lay_out(self, step, idle_tokens)

    monkeypatch.setattr(model_runner.BatchState, "lay_out", noting)
    monkeypatch.setattr(Blank, "__call__", lambda self, b: torch.ones(len(b.logit_rows), 16))
    decoder, rng = Blank(), random.Random(0)
    decoder.state_shape = StateShape(1, 1, 1, 1, 1, 1) if is_recurrent else None
    settings = EngineSettings(batch_tokens=8192, max_sequences=256, kv_tokens=200_000)
    engine = Engine(decoder, settings, Sampler(Sampling(), frozenset()), "")
    assert sizes == ([] if is_recurrent else [(1, 8191)])  # the largest graph comes first
    sizes.clear()
    for number in range(3000):
        key, length = number.to_bytes(32), rng.randint(200, 400)
        prompt = Prompt([1] * (length + 30), (PlacedItem(key, (Run(15, length),)),))
        embeddings = {key: {"embeddings": torch.zeros(length, 2)}}
        engine.add(key, prompt, b"", embeddings, Rules(Sampling(max_tokens=rng.randint(30, 100))))
    finish(engine, 3000)
    real, idle = map(sum, zip(*sizes, strict=True))
    assert engine.graph_steps >= 0.8 * len(sizes)
    assert idle < 0.03 * real


def test_sizes_of_graphs():
    assert graphs.graph_sizes(700) == [
        1,
        2,
        4,
        8,
        16,
        *range(32, 257, 32),
        320,
        384,
        448,
        512,
        640,
        700,
    ]
