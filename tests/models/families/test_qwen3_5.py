"""Qwen3.5, whose recurrent layers keep a state in place of KV."""

import itertools
import random

import pytest
import safetensors.torch
import torch

from mmbatch.models.families.qwen3_5 import Qwen35Text
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.layout import Prompt
from mmbatch.models.kernels.grouped import StackedLinear
from mmbatch.models.nn.layers import mlp
from mmbatch.pipeline.engine import model_runner
from mmbatch.pipeline.engine.cache.block_keys import BlockChain
from mmbatch.pipeline.engine.cache.block_pool import BlockPool
from mmbatch.pipeline.engine.cache.state_pool import StatePool
from mmbatch.pipeline.engine.model_runner import ModelRunner
from mmbatch.pipeline.engine.scheduler import Scheduler
from mmbatch.pipeline.engine.sequence import Sequence
from tests.models.families.test_text import changed
from tests.models.families.test_visual import CHATS, run
from tests.models.kernels.test_devices import OneDevice
from tests.pipeline.answers.test_choices import expected_scores
from tests.pipeline.engine.test_not_finite import CAUSE, FORMS, QUESTIONS
from tests.support.faulty import with_faulty_token
from tests.support.graphs import as_on_a_gpu
from tests.support.jobs import SYSTEM, assert_matches, chat_of, error_ratio, questions

pytestmark = pytest.mark.usefixtures("no_fallback")
ROWS = questions(2, 3)
ROW_CHATS = [chat_of(row["image"], row["question"], system=SYSTEM) for row in ROWS]


@pytest.mark.parametrize(
    ("family", "kernel_set", "engine"),
    [
        ("qwen3_5", "fast", {}),
        ("qwen3_5", "fast", {"batch_tokens": 7}),
        ("qwen3_5", "fast", {"prefix_cache": False}),
        ("qwen3_5_moe", "fast", {"max_sequences": 3}),
        ("qwen3_5_moe", "portable", {"batch_tokens": 50}),
        ("qwen3_vl_moe", "fast", {"batch_tokens": 50}),
    ],
    indirect=["kernel_set"],
)
def test_logits_with_images_and_video(jobs, checkpoint, family, kernel_set, engine):
    result = run(jobs, checkpoint(family), engine=engine)
    assert result.report["backend"] == "engine"
    assert_matches(result, checkpoint(family), CHATS)


def test_logits_after_preemption(jobs, checkpoint, monkeypatch):
    preempted, preempt = [], Scheduler._preempt_youngest
    monkeypatch.setattr(
        Scheduler, "_preempt_youngest", lambda *given: preempted.append(preempt(*given))
    )
    model, engine = checkpoint("qwen3_5"), {"kv_tokens": 160, "block_tokens": 4}
    result = jobs.run(ROWS, model=model, system=SYSTEM, engine=engine, max_tokens=30)
    assert len(preempted) > 1
    assert_matches(result, model, ROW_CHATS)


@pytest.mark.parametrize("engine", [{}, {"max_sequences": 1, "batch_tokens": 16}])
def test_six_questions_prefill_their_image_once(jobs, checkpoint, engine):
    result = jobs.run(questions(1, 6), model=checkpoint("qwen3_5"), system=SYSTEM, engine=engine)
    prompts = [tuple(result.trace(index).prompt) for index in range(6)]
    prefixes = {prompt[: length + 1] for prompt in prompts for length in range(len(prompt))}
    assert result.report["prefill_tokens"] == len(prefixes)


@pytest.mark.parametrize("form", ["greedy", "choices", "schema"])
def test_a_faulty_row_leaves_the_others_as_they_are_alone(jobs, checkpoint, form):
    rows, model = [{"a": question} for question in QUESTIONS], checkpoint("qwen3_5_moe_text")
    settings = {"prompt": "{a}", "system": SYSTEM, "logprobs": True, **FORMS[form]}
    alone = {"max_sequences": 1, "prefix_cache": False}
    sound = jobs.run(rows, model=model, engine=alone, **settings)
    faulty = with_faulty_token(model, jobs.folder / "model", torch.nan)
    result = jobs.run(rows, model=faulty, **settings)
    for question, row, expected in zip(QUESTIONS, result.rows, sound.rows, strict=True):
        if "~" in question + expected["response"][:-1]:
            assert (row["response"], row["error"]) == (None, CAUSE)
            continue
        assert (row["response"], row["error"]) == (expected["response"], None)
        assert row["response_logprobs"] == pytest.approx(expected["response_logprobs"], abs=1e-4)


def test_choices_in_several_branches(jobs, checkpoint):
    choices = [" ".join(word) for word in itertools.product("qwerty", repeat=3)]
    model, some = checkpoint("qwen3_5_text"), random.Random(0).sample(choices, 6)
    row = jobs.run([{"a": "Why?"}], model=model, prompt="{a}", choices=choices).rows[0]
    total = sum(row["response_scores"][choice] for choice in some)
    scores = {choice: row["response_scores"][choice] / total for choice in some}
    assert scores == pytest.approx(expected_scores(model, chat_of("Why?"), some), rel=2e-4, abs=0)


def test_out_of_memory_in_the_middle_of_a_step(jobs, checkpoint, monkeypatch, caplog):
    compute = ModelRunner.run

    def limited(self, step, embeddings):
        logits = compute(self, step, embeddings)
        if step.prefill_tokens > 100:
            raise torch.OutOfMemoryError
        return logits

    monkeypatch.setattr(ModelRunner, "run", limited)
    model = checkpoint("qwen3_5")
    assert_matches(jobs.run(ROWS, model=model, system=SYSTEM), model, ROW_CHATS)
    assert "half the batch" in caplog.text


def test_states_take_a_third_of_free_memory_at_most(jobs, checkpoint, monkeypatch):
    caches, make = [], model_runner.StateCache
    monkeypatch.setattr(model_runner, "StateCache", lambda *a: caches.append(make(*a)) or caches[0])
    monkeypatch.setattr(Placement, "free_bytes", lambda self: 600_000)
    model = checkpoint("qwen3_5")
    assert_matches(jobs.run(ROWS, model=model, system=SYSTEM), model, ROW_CHATS)
    assert 150_000 < caches[0].matrices.nbytes + caches[0].tails.nbytes <= 200_000


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_captured_step_advances_its_states_once(jobs, checkpoint, monkeypatch, is_faulty):
    replays = as_on_a_gpu(monkeypatch, factor=-1 if is_faulty else 1)
    monkeypatch.setattr("mmbatch.models.kernels.self_check.logger.warning", lambda *text: None)
    model, engine = checkpoint("qwen3_5"), {"max_sequences": 3}
    result = jobs.run(ROWS, model=model, system=SYSTEM, engine=engine, max_tokens=9)
    assert_matches(result, model, ROW_CHATS)
    assert len(replays) == 1 if is_faulty else len(replays) > 12


def test_no_step_reads_from_the_device(checkpoint, monkeypatch):
    """The meta device has no values to give, and shows tensors that were left on the CPU."""
    monkeypatch.setattr(mlp, "make_grouped_linear", lambda one, int8: StackedLinear(one))
    placement, states = Placement(torch.device("meta"), torch.bfloat16), StatePool(8, 4)
    decoder = Qwen35Text(checkpoint("qwen3_5_moe_text"), {}).load_decoder(placement)
    runner = ModelRunner(decoder, 32, 16, states.size)
    scheduler = Scheduler(BlockPool(32), 16, 500, 8, frozenset(), states)
    for last in (1, 2):
        prompt = Prompt([*range(70), last])
        scheduler.waiting.append(Sequence(b"", prompt, BlockChain(prompt, b"", 16), 4))
    with OneDevice():
        for _ in range(2):
            step = scheduler.schedule()
            logits = runner.run(step, {})
            assert (logits.device.type, logits.dtype, len(logits)) == ("meta", torch.bfloat16, 2)
            scheduler.complete(step, [1, 2])


def test_bfloat16_is_as_near_as_transformers(jobs, checkpoint):
    model = checkpoint("qwen3_5")
    result = jobs.run(ROWS, model=model, system=SYSTEM, precision="bfloat16")
    assert error_ratio(result, model, ROW_CHATS).median < 1.5


def test_a_text_model_with_the_published_names_and_a_draft_layer(jobs, checkpoint, tmp_path):
    model = changed(checkpoint("qwen3_5_text"), tmp_path / "m")
    tensors = {"mtp.layers.0.self_attn.q_proj.weight": torch.ones(2, 2)}
    for name, tensor in safetensors.torch.load((model / "model.safetensors").read_bytes()).items():
        plain = name.replace("language_model.", "")
        tensors[plain.replace("model.", "model.language_model.")] = tensor
    safetensors.torch.save_file(tensors, model / "model.safetensors", {"format": "pt"})
    result = jobs.run([{"a": "Why?"}], model=model, prompt="{a}")
    assert_matches(result, checkpoint("qwen3_5_text"), [chat_of("Why?")])
