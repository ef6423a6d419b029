"""The CUDA path without a GPU: its indices and graphs on stand-ins, its devices on fake tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import varlen

from mmbatch.models.families.smolvlm import SmolVLM
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.chat import LaidOutItem
from mmbatch.models.inputs.message import Message
from mmbatch.models.kernels import candidates, selection
from mmbatch.models.kernels.flash import FlashAttention
from mmbatch.models.nn.weights import Weights
from mmbatch.pipeline.engine import graphs, model_runner
from mmbatch.pipeline.engine.block_keys import BlockChain
from mmbatch.pipeline.engine.block_pool import BlockPool
from mmbatch.pipeline.engine.sampler import Sampler
from mmbatch.pipeline.engine.scheduler import Scheduler
from mmbatch.pipeline.engine.sequence import Sequence
from mmbatch.pipeline.settings import Sampling
from tests.support.faulty import with_faulty_token
from tests.support.jobs import SYSTEM, assert_matches, chat_of, questions
from tests.support.media import picture

ROWS = questions(2, 3)
CHATS = [chat_of(row["image"], row["question"], system=SYSTEM) for row in ROWS]


def paged_varlen(query, key, value, cu_seq_q, cu_seq_k, *, max_q, max_k, **options):
    """`varlen_attn` as its documentation defines it."""
    used, table, results = options["seqused_k"], options["block_table"], []
    assert {one.dtype for one in (cu_seq_q, cu_seq_k, used, table)} == {torch.int32}
    assert (options["window_size"], cu_seq_k.diff().tolist()) == ((-1, 0), used.tolist())
    assert cu_seq_q.diff().max() <= max_q
    assert used.max() <= max_k
    for asking, pages, length in zip(
        query.split(cu_seq_q.diff().tolist()), table, used, strict=True
    ):
        pages = pages[: -(-length // key.shape[1])]  # whole pages are loaded, and then masked
        keys, values = (x[pages].flatten(0, 1).transpose(0, 1) for x in (key, value))
        seen = torch.ones(len(asking), keys.shape[1], dtype=torch.bool).tril(length - len(asking))
        attended = F.scaled_dot_product_attention(
            asking.transpose(0, 1), keys, values, seen, enable_gqa=True
        )
        results.append(attended.transpose(0, 1))
    return torch.cat(results)


@pytest.fixture
def replays(monkeypatch):
    """Takes the GPU's path on the CPU. A "graph" computes again from the tensors it first had."""
    calls = []

    def capture(compute, device, pool):
        return lambda: calls.append(compute) or compute()

    runs_on = candidates.Candidate.runs_on

    def flash_runs_too(self, placement):
        return self is candidates.FLASH or runs_on(self, placement)

    monkeypatch.setattr(candidates.Candidate, "runs_on", flash_runs_too)
    selection.passes_check.cache_clear()
    selection.forget_kernels_in_use()
    monkeypatch.setattr(varlen, "varlen_attn", paged_varlen)
    monkeypatch.setattr(graphs, "capture", capture)
    yield calls
    selection.passes_check.cache_clear()  # the verdicts were on stand-ins


@pytest.mark.parametrize("settings", [{}, {"block_tokens": 4, "batch_tokens": 50}])
@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl"])
def test_flash_indices_and_padded_graphs(jobs, checkpoint, replays, name, settings, caplog):
    result = jobs.run(ROWS, model=checkpoint(name), system=SYSTEM, engine=settings, max_tokens=12)
    assert_matches(result, checkpoint(name), CHATS)
    assert len(replays) > 2 * len(set(replays)) > 0
    assert "failed its check" not in caplog.text
    assert selection.kernels_in_use()["paged_attention"] == ["flash"]
    assert selection.kernels_in_use()["decode_step"] == ["cuda_graphs"]


def test_adapters_and_trees_on_that_path(jobs, checkpoint, replays, monkeypatch):
    rows = [*ROWS[:2], {"image": None, "question": "Why?"}]
    tasks = {"a": "{image}{question}", "b": {"prompt": "{image}", "choices": ["a cat", "a car"]}}
    fast = jobs.run(rows, model=checkpoint("phi4"), prompt=None, tasks=tasks, logprobs=True)
    assert replays
    assert selection.kernels_in_use()["paged_attention"] == ["flash", "torch"]
    monkeypatch.undo()
    plain = jobs.run(rows, model=checkpoint("phi4"), prompt=None, tasks=tasks, logprobs=True)
    for column in ("a_logprobs", "b_scores"):
        assert fast.column(column) == [pytest.approx(x, abs=1e-4) for x in plain.column(column)]


def test_a_failed_row_leaves_no_nan_in_its_pages(jobs, checkpoint, replays):
    model = with_faulty_token(checkpoint("llama"), jobs.folder / "model", torch.nan)
    rows = [{"a": f"{n} Is there{'~' * (n % 2)} a cat?" + " Why?" * (n % 3)} for n in range(8)]
    engine = {"kv_tokens": 256, "max_sequences": 1, "prefix_cache": False}
    result = jobs.run(rows, model=model, prompt="{a}", engine=engine)
    assert [error is None for error in result.column("error")] == [True, False] * 4


def absent(*arguments, **options):
    raise RuntimeError("no kernel for this GPU")


@pytest.mark.parametrize(
    ("module", "name", "faulty", "warning"),
    [
        (varlen, "varlen_attn", absent, "no kernel for this GPU"),
        (varlen, "varlen_attn", lambda *a, **k: paged_varlen(*a, **k).flip(0), "is off by"),
        (graphs, "capture", absent, "A CUDA graph failed"),
        (graphs, "capture", lambda compute, *_: lambda: -compute(), "A CUDA graph failed"),
    ],
)
def test_a_faulty_fast_path_falls_back(jobs, replays, module, name, faulty, warning, request):
    request.getfixturevalue("monkeypatch").setattr(module, name, faulty)
    log = request.getfixturevalue("caplog")
    assert_matches(jobs.run(ROWS, system=SYSTEM), jobs.model, CHATS)
    assert log.text.count(warning) == 1
    assert "decode_step" not in selection.kernels_in_use()


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="torch was built without CUDA")
def test_no_tensor_is_left_behind_and_no_step_waits(smolvlm, monkeypatch):
    """A fake tensor refuses to meet one of another device, and to give its values."""
    family, key = SmolVLM(smolvlm, {}), b"k" * 32
    placement = Placement(torch.device("cuda", 0), torch.bfloat16)
    processed = family.process("image", picture(0))
    scheduler = Scheduler(BlockPool(8), 256, 500, 8, frozenset())
    for question in ("Is it a cat?", "Is it a car?", "Why?"):
        parts = [LaidOutItem("image", key, processed.layout), question]
        prompt = family.chat.prompt([Message("user", parts)])
        scheduler.waiting.append(Sequence(b"", prompt, BlockChain(prompt, b"", 256), 4))
    real = Weights(smolvlm, Placement(torch.device("cpu"), torch.float32))
    shapes = {name: real[name].shape for name in real._stored}

    def fake_weight(self, name):
        return torch.empty(shapes[self._prefix + name], device="cuda:0", dtype=torch.bfloat16)

    monkeypatch.setattr(Weights, "__getitem__", fake_weight)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    monkeypatch.setattr(model_runner, "choose_paged_attention", lambda *shape: FlashAttention)
    monkeypatch.setattr(graphs, "capture", lambda compute, *_: compute)
    monkeypatch.setattr(graphs, "agrees", lambda name, fast, portable: fast() is not None)
    with FakeTensorMode(allow_non_fake_inputs=True):
        rows = family.load_encoder(placement, "image")([processed])[0]["embeddings"]
        assert rows.is_cuda
        stored = {key: {"embeddings": torch.empty(rows.shape, dtype=rows.dtype)}}
        steps = model_runner.ModelRunner(family.load_decoder(placement), 8, 256)
        sampler = Sampler(Sampling(top_k=5), frozenset(), repetition_penalty=1.1)
        for _ in range(3):
            step = scheduler.schedule()
            tokens = sampler.pick(steps.run(step, stored), scheduler.running)
            assert (tokens.is_cuda, tokens.shape) == (True, (3,))
            scheduler.complete(step, [1, 2, 3])
