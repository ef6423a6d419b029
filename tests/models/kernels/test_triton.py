"""The Triton kernels without a GPU: in the interpreter, and compiled ahead of time."""

import json
import os
import random
import subprocess
import sys

import pytest
import torch

from mmbatch.models.hardware import Placement
from mmbatch.models.kernels import candidates, selection
from mmbatch.models.kernels.gathered import GatheredAttention
from mmbatch.models.kernels.gpu import attention, plan, sharing
from mmbatch.models.kernels.gpu.attention import TritonAttention
from mmbatch.models.kernels.paged import AttentionForm, KVCache, PagedChunk, PagedIndex
from tests.support.gpu_kernels import (
    assert_close,
    check_attention,
    check_rowwise,
    moved,
    needs_interpreter,
    needs_triton,
)
from tests.support.paged import random_chunks

CPU = Placement(torch.device("cpu"), torch.float32)
SHARED_BYTES = {"80": 99 << 10, "90": 227 << 10}  # sm_86 and sm_89 have less than sm_80


@pytest.fixture
def few_programs(monkeypatch):
    """Each then takes several tiles, and few are idle, which is slow in the interpreter."""
    monkeypatch.setattr(attention, "_programs", lambda *arguments: 3)


@needs_interpreter
@pytest.mark.parametrize(
    ("dtype", "shape", "block_tokens", "seed"),
    [
        (torch.float32, (2, 1, 8), 16, 0),
        (torch.float32, (2, 2, 72), 5, 1),
        (torch.float32, (3, 1, 96), 1, 2),
        (torch.float16, (7, 1, 128), 16, 3),
        (torch.float16, (6, 2, 64), 16, 4),
        (torch.float16, (1, 1, 80), 3, 5),
        (torch.float16, (2, 1, 256), 64, 4),
        (torch.float16, (18, 1, 16), 16, 7),
    ],
)
def test_random_steps(dtype, shape, block_tokens, seed, monkeypatch, few_programs):
    monkeypatch.setattr(sharing, "LEAST_SHARED_TOKENS", 16)
    monkeypatch.setattr(plan, "LEAST_SPLIT_KEYS", 60)
    check_attention("cpu", dtype, shape, block_tokens, seed, most_chunks=10)


@needs_interpreter
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("heads", "size", "rotary_width"), [(3, 64, 64), (5, 72, 54), (33, 128, 96)]
)
def test_rowwise_steps(dtype, heads, size, rotary_width):
    check_rowwise("cpu", dtype, heads, size, rotary_width)


@needs_interpreter
def test_they_pass_their_checks():
    placement = Placement(CPU.device, torch.float16)
    for operation, sizes in [
        (candidates.PAGED_ATTENTION, (16, 2, 1, 32)),
        (candidates.ROWWISE, ()),
    ]:
        kernels = (operation.candidates[0].kernel, operation.portable.kernel)
        assert selection.passes_check(operation.trial, *kernels, placement, sizes)


@needs_interpreter
def test_offsets_past_32_bits(few_programs):
    """Only the touched pages of the 9 GB take memory."""
    torch.manual_seed(0)
    placement = Placement(CPU.device, torch.float16)
    results = []
    projected = torch.randn(20, 3, 64).half()
    for last in (2, 2_200_000):
        cache = KVCache(last + 1, 16, (1, 1, 64), placement)
        chunks = [PagedChunk([last, 0], 0, 19), PagedChunk([last - 1], 1, 2)]
        step = TritonAttention.for_group(1)(
            cache, PagedIndex(chunks, {last * 16 - 16: last * 16}, 16)
        )
        results.append(step(0, projected[:, :1], projected[:, 1:, None]))
        assert torch.equal(cache.layers[0, last * 16 - 16, :, 0], projected[0, 1:])
    assert torch.equal(*results)


@needs_interpreter
def test_a_step_runs_from_the_graph_inputs_of_another(few_programs):
    torch.manual_seed(0)
    cache = KVCache(16, 16, (1, 1, 16), CPU)
    cache.layers.normal_()
    prefix = list(range(9))
    chunks = [PagedChunk([*prefix, 9], 146, 147), PagedChunk([*prefix, 10], 145, 150)]
    copies = {160: 144}
    kernel = TritonAttention.for_group(2)
    first = kernel(cache, PagedIndex([PagedChunk([15], 0, 8)], {}, 16))
    second = kernel(cache, PagedIndex(chunks, copies, 16, idle_tokens=2))
    torch._foreach_copy_(first.graph_inputs(), second.graph_inputs())
    queries, kv, form = torch.randn(8, 2, 16), torch.randn(8, 2, 1, 16), AttentionForm(window=40)
    portable = GatheredAttention(moved(cache, "cpu"), PagedIndex(chunks, copies, 16))
    assert_close(first(0, queries, kv, form)[:6], portable(0, queries[:6], kv[:6], form))


@needs_triton
def test_launches_depend_only_on_the_number_of_tokens(monkeypatch):
    def described(value):
        return (value.shape, value.dtype) if torch.is_tensor(value) else value

    launches = []

    def record(*arguments, **named):
        launches[-1].append([*map(described, arguments), named])

    monkeypatch.setattr(attention, "launch", record)
    cache = KVCache(1, 16, (1, 2, 16), CPU)
    for seed in range(20):
        chunks, _ = random_chunks(random.Random(seed), 16, 12)
        idle = 2048 - sum(chunk.stop - chunk.start for chunk in chunks)
        copies = dict.fromkeys(range(seed), 0)
        step = TritonAttention.for_group(3)(cache, PagedIndex(chunks, copies, 16, idle))
        launches.append([])
        step(0, torch.empty(2048, 6, 16), torch.empty(2048, 2, 2, 16))
    assert launches == launches[:1] * 20


def test_a_plan_that_outgrows_its_room_takes_another_shape():
    cache = KVCache(1, 1, (1, 1, 16), CPU)
    shapes = []
    for context in (10, 200_000, 300_000):
        index = PagedIndex([PagedChunk([0] * context, context - 1, context)], {}, 1)
        shapes.append(TritonAttention.for_group(1)(cache, index).graph_inputs()[0].shape)
    assert shapes[0] == shapes[1] != shapes[2]


@needs_triton
def test_they_compile_and_fit_in_shared_memory(tmp_path):
    """The cases are a GPU, a float type, and the heads, KV heads and head size of a model."""
    cases = [
        "80,bfloat16,28,4,128",
        "80,float16,8,4,256",
        "90,float32,4,2,72",
        "90,bfloat16,28,4,128",
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.ahead_of_time", *cases]
    printed = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout
    kernels = [json.loads(line) for line in printed.splitlines()]
    names = ["write", "attend", "merge", "normalise", "rotate", "gate"]
    compiled = {(kernel["case"], kernel["kernel"]) for kernel in kernels}
    assert compiled == {(case, name) for case in cases for name in names}
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_BYTES[kernel["case"][:2]], kernel
        # In float32 they would round to TF32.
        should = kernel["kernel"] == "attend" and "float32" not in kernel["case"]
        assert kernel["uses_tensor_cores"] == should, kernel
