"""On a real GPU, with random weights of SmolVLM2-256M's shape."""

import pytest
import torch

from mmbatch.pipeline.engine import graphs
from mmbatch.pipeline.engine.model_runner import ModelRunner
from tests.support import tiny, tiny_any
from tests.support.gpu_kernels import needs_gpu
from tests.support.jobs import SYSTEM, assert_matches, chat_of, error_ratio, questions
from tests.support.media import melody, wav
from tests.support.sweep import try_checkpoint

pytestmark = [needs_gpu, pytest.mark.usefixtures("no_fallback")]
ROWS = questions(2, 3)
CHATS = [chat_of(row["image"], row["question"], system=SYSTEM) for row in ROWS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.smolvlm(tmp_path_factory.mktemp("full"), full_size=True)


@pytest.fixture
def on_gpu(jobs, model):
    common = {"model": model, "device": "cuda", "system": SYSTEM, "engine": {"kv_tokens": 16_384}}
    return lambda rows=ROWS, **settings: jobs.run(rows, **common | settings)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 2e-3), ("float16", 0.05), ("auto", 0.3), ("int8", 0.5)]
)
def test_logits_match_transformers(on_gpu, model, precision, tolerance):
    result = on_gpu(precision=precision)
    assert_matches(result, model, CHATS, tolerance)
    kernels = result.report["kernels"]
    assert kernels["paged_attention"] == kernels["rowwise"] == ["triton"]
    assert kernels["decode_step"] == ["cuda_graphs"]


def test_a_step_does_not_wait_for_the_gpu(on_gpu, monkeypatch):
    def in_mode(mode, function):
        def wrapped(*arguments):
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode(mode)
            try:
                return function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode(before)

        return wrapped

    monkeypatch.setattr(ModelRunner, "run", in_mode("error", ModelRunner.run))
    monkeypatch.setattr(graphs, "agrees", in_mode("default", graphs.agrees))  # a capture waits
    report = on_gpu(precision="auto", max_tokens=20).report
    assert report["rows_failed"] == 0
    assert report["graph_steps"] > report["steps"] / 2


def test_choices_schemas_and_samples(on_gpu):
    tasks = {
        "a": {"prompt": "{image}{question}", "choices": ["yes", "no way"]},
        "b": {"prompt": "{image}", "schema": {"enum": ["x", "y"]}},
        "c": {"prompt": "{image}", "temperature": 1.0, "top_p": 0.9, "logprobs": True},
    }
    half, full = (on_gpu(prompt=None, tasks=tasks, precision=p) for p in ("auto", "float32"))
    assert half.column("error") == full.column("error") == [None] * len(ROWS)
    for ours, exact in zip(half.column("a_scores"), full.column("a_scores"), strict=True):
        assert ours == pytest.approx(exact, abs=0.05)


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "phi4", "whisper"])
def test_other_families_match_the_cpu(jobs, checkpoint, name):
    cell = wav(melody(0)) if name == "whisper" else ROWS[0]["image"]
    settings = {"model": checkpoint(name), "prompt": "{a}"}
    gpu, cpu = (
        jobs.run([{"a": cell}], device=one, store=jobs.folder / one, **settings)
        for one in ("cuda", "cpu")
    )
    assert torch.allclose(gpu.first_logits(0), cpu.first_logits(0), atol=0.02)


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "qwen3_5"])
def test_experts_and_recurrent_layers_in_the_default_precision(jobs, checkpoint, name):
    model = checkpoint(name)
    result = jobs.run(ROWS, model=model, system=SYSTEM, device="cuda", precision="auto")
    assert error_ratio(result, model, CHATS).median < 2


def test_the_generic_family(jobs, tmp_path):
    model = tiny_any.build("gemma3", tmp_path / "gemma3", "image")
    outcome = try_checkpoint(jobs, model, "image", device="cuda")
    assert (outcome.kind, outcome.note) == ("engine", "")


def test_the_cluster_runs_on_every_gpu(on_gpu):
    report = on_gpu(questions(16, 2), scheduler=None, precision="auto", engine={}).report
    assert (report["device"], report["rows_answered"]) == ("cuda", 32)
