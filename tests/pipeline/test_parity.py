"""Logits of whole runs against plain transformers."""

import pytest
import torch

from mmbatch.models.nn import rope
from mmbatch.pipeline.engine.scheduler import Scheduler
from tests.support.jobs import (
    SYSTEM,
    assert_matches,
    chat_of,
    error_ratio,
    logit_error,
    questions,
    reference,
)
from tests.support.media import photo

pytestmark = pytest.mark.usefixtures("no_fallback")
# Our error in 16 bits, over transformers' own. It is about 1, and over 10 with a wrong position.
MOST_ERROR_RATIO = 1.5
ROWS = [
    {"images": [photo(seed) for seed in seeds], "question": question}
    for question in ("Is there a cat?", "Is there a car?", "Compare them.")
    for seeds in ([0], [1], [], [0, 1], [1, 0], [2, 2])
] + [{"images": [photo(3, size)], "question": "Is there a cat?"} for size in [(20, 90), (33, 33)]]
CHATS = [chat_of(*row["images"], row["question"], system=SYSTEM) for row in ROWS]
JOB = {"prompt": "{images}{question}", "system": SYSTEM}


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("batch_tokens", [16, 37, 512, 8192])
def test_any_step_budget(jobs, prefix_cache, batch_tokens):
    engine = {"prefix_cache": prefix_cache, "batch_tokens": batch_tokens}
    result = jobs.run(ROWS, **JOB, engine=engine)
    assert_matches(result, jobs.model, CHATS)
    saved = result.report["prompt_tokens"] - result.report["prefill_tokens"]
    assert (saved > 0) == prefix_cache


def test_cold_then_warm_store(jobs):
    cold, warm = jobs.run(ROWS, **JOB), jobs.run(ROWS, **JOB)
    assert (cold.report["media_encoded"], warm.report["media_encoded"]) == (5, 0)
    assert_matches(warm, jobs.model, CHATS)


def test_alone(jobs):
    for row, chat in list(zip(ROWS, CHATS, strict=True))[:4]:
        assert_matches(jobs.run([row], **JOB), jobs.model, [chat])


@pytest.mark.parametrize("block_tokens", [1, 5, 16])
def test_kv_cache_that_evicts_and_preempts(jobs, block_tokens, monkeypatch):
    preempted, grow = [], Scheduler._grow_running
    monkeypatch.setattr(
        Scheduler, "_grow_running", lambda *args: preempted.append(grow(*args)) or preempted[-1]
    )
    engine = {"kv_tokens": 192, "block_tokens": block_tokens, "batch_tokens": 64}
    assert_matches(jobs.run(ROWS, **JOB, engine=engine, max_tokens=24), jobs.model, CHATS)
    assert any(preempted)


@pytest.mark.parametrize("store_size", [0, 9000])
def test_store_that_evicts(jobs, store_size):
    assert_matches(jobs.run(ROWS, **JOB, store_size=store_size), jobs.model, CHATS)
    again = jobs.run(ROWS, **JOB, store_size=store_size)
    assert_matches(again, jobs.model, CHATS)
    assert again.report["media_encoded"] >= 3


def shift_later_positions(monkeypatch):
    rotate = rope.Rope.__call__

    def shifted(self, positions, regimes):
        return rotate(self, positions + (positions > 20), regimes)

    monkeypatch.setattr(rope.Rope, "__call__", shifted)


def test_portable_kernels(jobs, monkeypatch):
    monkeypatch.setenv("MMBATCH_KERNELS", "portable")
    assert_matches(jobs.run(ROWS, **JOB), jobs.model, CHATS)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_is_as_close_as_transformers(jobs, precision, kernel_set):
    result = jobs.run(ROWS, **JOB, precision=precision)
    assert result.report["precision"] == precision
    ratio = error_ratio(result, jobs.model, CHATS)
    assert ratio.median < MOST_ERROR_RATIO
    assert ratio.largest < 2 * MOST_ERROR_RATIO  # one step's rounding varies more


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_position_off_by_one_is_noticed_in_half_precision(jobs, precision, monkeypatch):
    shift_later_positions(monkeypatch)
    result = jobs.run(ROWS[:6], **JOB, precision=precision)
    assert error_ratio(result, jobs.model, CHATS[:6]).median > 2 * MOST_ERROR_RATIO


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda(jobs):
    result = jobs.run(ROWS, **JOB, device="cuda")
    assert result.report["device"] == "cuda"
    assert_matches(result, jobs.model, CHATS, tolerance=1e-3)


def test_answers_equal_generate(jobs):
    result = jobs.run(ROWS, **JOB, max_tokens=12)
    expected = [reference(jobs.model).answer(chat, 12) for chat in CHATS]
    assert [(row["response"], row["prompt_tokens"]) for row in result.rows] == expected


def test_the_checkpoint_notices_a_wrong_image_and_wrong_positions(jobs, monkeypatch):
    row = questions()[0]
    chat = chat_of(row["image"], row["question"])
    assert (
        logit_error(jobs.run([row]).trace(0), jobs.model, chat_of(photo(9), row["question"])) > 0.1
    )
    shift_later_positions(monkeypatch)
    assert logit_error(jobs.run([row]).trace(0), jobs.model, chat) > 0.01
