"""The CUDA path without a GPU: whole jobs in Triton's interpreter, and devices on fake tensors."""

import functools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from mmbatch.models.families.smolvlm import SmolVLM
from mmbatch.models.inputs.chat import LaidOutItem
from mmbatch.models.inputs.layout import embedding_count
from mmbatch.models.inputs.message import Message
from mmbatch.models.kernels import candidates, selection
from mmbatch.models.kernels.gpu import attention, rowwise, sharing
from mmbatch.pipeline.engine import graphs, model_runner
from mmbatch.pipeline.engine.cache.block_keys import BlockChain
from mmbatch.pipeline.engine.cache.block_pool import BlockPool
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.scheduler import Scheduler
from mmbatch.pipeline.engine.sequence import Sequence
from mmbatch.pipeline.settings import Sampling
from tests.support.fake_gpu import fake_gpu
from tests.support.faulty import with_faulty_token
from tests.support.gpu_kernels import needs_interpreter
from tests.support.jobs import assert_matches, chat_of, questions
from tests.support.media import melody, picture, wav

pytestmark = needs_interpreter
PASSES_CHECK = selection.passes_check
ROWS = questions(1, 2)
CHATS = [chat_of(row["image"], row["question"]) for row in ROWS]


@pytest.fixture
def replays(monkeypatch):
    """Takes the GPU's path on the CPU. A "graph" computes again from the tensors it first had."""
    calls = []

    def capture(compute, device, pool):
        return lambda: calls.append(compute) or compute()

    runs_on = candidates.Candidate.runs_on

    def triton_runs_too(self, placement):
        return self.name == "triton" or runs_on(self, placement)

    monkeypatch.setattr(candidates.Candidate, "runs_on", triton_runs_too)
    monkeypatch.setattr(graphs, "capture", capture)
    # The interpreter's time goes by programs and turns of loops, whatever their size.
    monkeypatch.setattr(attention, "_programs", lambda *arguments: 2)
    shapes = attention.shapes
    monkeypatch.setattr(attention, "shapes", lambda dtype, *heads: shapes(torch.float16, *heads))
    monkeypatch.setattr(sharing, "LEAST_SHARED_TOKENS", 16)  # the prompts are short
    monkeypatch.setattr(selection, "passes_check", lambda *arguments: True)  # tested on its own
    return calls


@pytest.mark.parametrize(
    ("name", "settings"), [("smolvlm", {}), ("qwen3_vl", {"block_tokens": 5, "batch_tokens": 20})]
)
def test_a_job_has_the_logits_of_transformers(jobs, checkpoint, replays, name, settings, caplog):
    result = jobs.run(ROWS, model=checkpoint(name), engine=settings, max_tokens=4)
    assert_matches(result, checkpoint(name), CHATS)
    assert len(replays) > len(set(replays)) > 0
    assert "failed its check" not in caplog.text
    kernels = result.report["kernels"]
    assert kernels["paged_attention"] == kernels["rowwise"] == ["triton"]
    assert kernels["decode_step"] == ["cuda_graphs"]


def test_adapters_and_trees_on_that_path(jobs, checkpoint, replays, monkeypatch):
    rows = [{"audio": wav(melody(0)[:8000])}, {"audio": None}]
    tasks = {"a": "{audio}Why?", "b": {"prompt": "{audio}Why?", "choices": ["a cat", "a car"]}}
    job = {"model": checkpoint("phi4"), "prompt": None, "tasks": tasks, "logprobs": True}
    fast = jobs.run(rows, **job, max_tokens=3)
    assert replays
    assert fast.report["kernels"]["paged_attention"] == ["triton"]
    monkeypatch.undo()
    plain = jobs.run(rows, **job, max_tokens=3)
    for column in ("a_logprobs", "b_scores"):
        assert fast.column(column) == [pytest.approx(x, abs=1e-4) for x in plain.column(column)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_failed_row_leaves_no_nan_in_its_blocks(jobs, checkpoint, replays):
    model = with_faulty_token(checkpoint("llama"), jobs.folder / "model", torch.nan)
    rows = [{"a": text} for text in ("Is there~ a cat? Why? Why?", "Is it a cat?")]
    engine = {"kv_tokens": 256, "max_sequences": 1, "prefix_cache": False}
    result = jobs.run(rows, model=model, prompt="{a}", engine=engine, max_tokens=2)
    assert [error is None for error in result.column("error")] == [False, True]


def absent(*arguments, **options):
    raise RuntimeError("no kernel for this GPU")


def test_kernels_that_do_not_launch_are_passed_over(jobs, replays, monkeypatch, caplog):
    monkeypatch.setattr(selection, "passes_check", functools.cache(PASSES_CHECK.__wrapped__))
    monkeypatch.setattr(attention, "launch", absent)
    monkeypatch.setattr(rowwise, "launch", absent)
    result = jobs.run(ROWS)
    assert_matches(result, jobs.model, CHATS)
    assert caplog.text.count("no kernel for this GPU") == 2
    assert "decode_step" not in result.report["kernels"]


@pytest.mark.parametrize("capture", [absent, lambda compute, *_: lambda: -compute()])
def test_a_faulty_graph_is_given_up(jobs, replays, monkeypatch, capture, caplog):
    monkeypatch.setattr(graphs, "capture", capture)
    result = jobs.run([{"a": "Why?"}], prompt="{a}", max_tokens=3)
    assert_matches(result, jobs.model, [chat_of("Why?")])
    assert caplog.text.count("A CUDA graph failed") == 1
    assert "decode_step" not in result.report["kernels"]


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="torch was built without CUDA")
def test_no_tensor_is_left_behind_and_no_step_waits(smolvlm, monkeypatch):
    """A fake tensor refuses to meet one of another device, and to give its values."""
    family, key = SmolVLM(smolvlm, {}), b"k" * 32
    processed = family.process("image", picture(0))
    scheduler = Scheduler(BlockPool(8), 256, 500, 8, frozenset())
    for question in ("Is it a cat?", "Is it a car?", "Why?"):
        parts = [LaidOutItem("image", key, processed.layout), question]
        prompt = family.chat.prompt([Message("user", parts)])
        scheduler.waiting.append(Sequence(b"", prompt, BlockChain(prompt, b"", 256), 4))
        scheduler.waiting[-1].frequency_penalty = 0.5
    width = family.config.text_config.hidden_size
    placement = fake_gpu(monkeypatch, smolvlm, torch.bfloat16)
    monkeypatch.delenv("MMBATCH_KERNELS")
    launched = set()

    def launch(kernel, grid, *arguments, **named):
        launched.add(kernel.__name__)
        assert all(one.is_cuda for one in arguments if torch.is_tensor(one))

    monkeypatch.setattr(attention, "launch", launch)
    monkeypatch.setattr(rowwise, "launch", launch)
    monkeypatch.setattr(graphs, "capture", lambda compute, *_: compute)
    monkeypatch.setattr(graphs, "agrees", lambda name, fast, portable: fast() is not None)
    with FakeTensorMode(allow_non_fake_inputs=True):
        rows = torch.empty(embedding_count(processed.layout.runs), width, dtype=torch.bfloat16)
        stored = {key: {"embeddings": rows}}
        steps = model_runner.ModelRunner(family.load_decoder(placement), 8, 256, 0, 500)
        sampler = Sampler(Sampling(top_k=5), frozenset(), repetition_penalty=1.1)
        for _ in range(3):
            step = scheduler.schedule()
            tokens = sampler.pick(steps.run(step, stored), scheduler.running)
            assert (tokens.is_cuda, tokens.shape) == (True, (3,))
            steps.awaited = tokens
            scheduler.complete(step, [1, 2, 3])
    assert steps.graphs.replays == 1
    assert launched == {"write", "attend", "merge", "normalise", "rotate", "gate"}
