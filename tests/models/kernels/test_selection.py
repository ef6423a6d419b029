"""Which kernel each kind of hardware gets, and what happens to a missing or a wrong one."""

import subprocess
import sys

import pytest
import torch

from mmbatch.models.hardware import Placement
from mmbatch.models.kernels import candidates, int8, selection, tuned_linear
from mmbatch.models.kernels.attention import CacheSizedAttention
from mmbatch.models.kernels.candidates import Candidate, Operation
from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.native import build
from mmbatch.models.kernels.rowwise import Rowwise
from tests.support.jobs import questions

CPU = Placement(torch.device("cpu"), torch.float32)
WEIGHT = torch.ones(16, 16)
FEATURES = {
    "sse": ["sse4_1"],
    "avx2": ["avx2"],
    "avx512": ["avx2", "avx512_f"],
    "avx512_vnni": ["avx2", "avx512_f", "avx512_vnni"],
    "avx512_bf16": ["avx2", "avx512_f", "avx512_bf16"],
    "amx": ["avx2", "avx512_f", "avx512_bf16", "amx_bf16", "amx_int8"],
    "arm": ["neon"],
    "arm_bf16": ["neon", "bf16"],
}
# The hardware, the float type and the compiler. Then the kernels: linear for few rows, for many
# rows and in int8; encoder attention, paged attention, and the row-wise steps.
CHOICES = """
avx2         float32   gcc   compiled  compiled  compiled_int8  compiled     compiled  compiled
avx2         float32   none  fbgemm    torch     torch_int8     torch        torch     torch
avx2         bfloat16  gcc   torch     torch     compiled_int8  compiled     compiled  compiled
avx2         float16   gcc   torch     torch     torch_int8     torch        torch     torch
avx512       float32   gcc   compiled  onednn    compiled_int8  compiled     compiled  compiled
avx512       float32   none  onednn    onednn    torch_int8     torch        torch     torch
avx512_bf16  bfloat16  gcc   compiled  compiled  compiled_int8  compiled     compiled  compiled
avx512_bf16  bfloat16  none  onednn    onednn    torch_int8     cache_sized  torch     torch
avx512_bf16  float32   gcc   compiled  onednn    compiled_int8  compiled     compiled  compiled
amx          bfloat16  gcc   onednn    onednn    onednn_int8    cache_sized  compiled  compiled
sse          float32   gcc   onednn    onednn    onednn_int8    compiled     compiled  compiled
arm          float32   gcc   onednn    onednn    onednn_int8    compiled     compiled  compiled
arm          float32   none  onednn    onednn    torch_int8     torch        torch     torch
arm_bf16     bfloat16  gcc   onednn    onednn    onednn_int8    cache_sized  compiled  compiled
cuda         bfloat16  gcc   torch     torch     torch_int8     torch        triton    triton
cuda         float16   gcc   torch     torch     torch_int8     torch        triton    triton
cuda         float32   gcc   torch     torch     torch_int8     torch        triton    triton
""".strip().splitlines()


@pytest.fixture
def kernels_on(monkeypatch):
    """The names chosen on faked hardware, where every kernel passes its check."""
    operators = (tuned_linear.has_onednn, tuned_linear.has_fbgemm, int8.has_onednn_int8)
    if not all(has_operator(torch.float32) for has_operator in operators):
        pytest.skip("this build of torch lacks oneDNN or FBGEMM")

    def choose_all(hardware, dtype, compiler, weight=WEIGHT, head_size=64):
        features = dict.fromkeys(FEATURES.get(hardware, ["avx2"]), True)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
        has_bfloat16 = any("bf16" in feature for feature in features)
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: has_bfloat16)
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_fp16_supported", lambda: False)
        monkeypatch.setattr(build, "library", lambda: object() if compiler == "gcc" else None)
        monkeypatch.setattr(selection, "passes_check", lambda *arguments: True)
        device = torch.device("cuda" if hardware == "cuda" else "cpu")
        placement = Placement(device, getattr(torch, dtype))
        selection.forget_kernels_in_use()
        names = []
        for operation, subject in [
            (candidates.LINEAR_FEW_ROWS, weight),
            (candidates.LINEAR_MANY_ROWS, weight),
            (candidates.LINEAR_INT8_MANY_ROWS, weight),
            (candidates.ENCODER_ATTENTION, head_size),
            (candidates.PAGED_ATTENTION, head_size),
            (candidates.ROWWISE, None),
        ]:
            selection.choose(operation, placement, subject)
            names += selection.kernels_in_use()[operation.name]
        return names

    return choose_all


@pytest.mark.parametrize("line", CHOICES, ids=lambda line: "-".join(line.split()[:3]))
def test_the_kernels_of_each_kind_of_hardware(kernels_on, line, monkeypatch):
    hardware, dtype, compiler, *expected = line.split()
    monkeypatch.delenv("MMBATCH_KERNELS", raising=False)
    assert kernels_on(hardware, dtype, compiler) == expected
    monkeypatch.setenv("MMBATCH_KERNELS", "portable")
    portable = ["torch", "torch", "torch_int8", "torch", "torch", "torch"]
    assert kernels_on(hardware, dtype, compiler) == portable


@pytest.mark.parametrize(
    ("hardware", "dtype", "expected"),
    [
        ("avx2", "float32", "compiled_int16"),
        ("avx512", "float32", "compiled"),
        ("avx512_vnni", "float32", "compiled_int16"),
        ("avx512_bf16", "bfloat16", "compiled"),
        ("arm", "float32", "compiled"),
    ],
)
def test_attention_takes_int16_only_under_int8_and_where_it_is_faster(
    kernels_on, hardware, dtype, expected, monkeypatch
):
    monkeypatch.delenv("MMBATCH_KERNELS", raising=False)
    kernels_on(hardware, dtype, "gcc")
    for is_int8, name in [(True, expected), (False, "compiled")]:
        selection.forget_kernels_in_use()
        selection.make_encoder_attention(Placement(CPU.device, getattr(torch, dtype), is_int8), 64)
        assert selection.kernels_in_use() == {"encoder_attention": [name]}


def test_a_kernel_that_does_not_fit_is_passed_over(kernels_on, monkeypatch):
    monkeypatch.delenv("MMBATCH_KERNELS", raising=False)
    odd_and_inexact = torch.full((7, 16), 1 / 3)
    chosen = kernels_on("avx2", "float32", "none", odd_and_inexact)
    assert chosen[:3] == ["onednn", "torch", "torch_int8"]
    assert kernels_on("avx512_bf16", "bfloat16", "gcc", torch.ones(16, 7))[:2] == ["onednn"] * 2
    for head_size in (63, 258):
        assert kernels_on("avx2", "float32", "gcc", head_size=head_size)[3:5] == ["torch"] * 2
    assert kernels_on("cuda", "float16", "gcc", head_size=256)[4] == "triton"
    assert kernels_on("cuda", "float16", "gcc", head_size=264)[4] == "torch"


def test_a_gpu_without_triton_gets_the_portable_kernels(kernels_on, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert kernels_on("cuda", "bfloat16", "gcc")[4:] == ["torch", "torch"]


def test_choosing_kernels_does_not_import_triton():
    code = "import sys, mmbatch.models.kernels.selection; sys.exit('triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def off_by_a_hundredth(self, x):
    return Linear.__call__(self, x) * 1.01


def not_a_number(self, x):
    return Linear.__call__(self, x) * torch.nan


def raising(self, x):
    raise RuntimeError("illegal instruction")


@pytest.mark.parametrize("call", [off_by_a_hundredth, not_a_number, raising])
@pytest.mark.parametrize(("is_present", "warnings"), [(True, 1), (False, 0)])
def test_a_wrong_kernel_warns_once_and_a_missing_one_never(call, is_present, warnings, caplog):
    kernel = type("Wrong", (Linear,), {"__call__": call})
    wrong = Candidate("wrong", kernel, has_operator=lambda dtype: is_present, is_portable=True)
    right = Candidate("right", type("Right", (Linear,), {}), is_portable=True)
    trial = candidates.LINEAR_FEW_ROWS.trial
    operation = Operation("linear", trial, (wrong, right), candidates.TORCH_LINEAR)
    assert [selection.choose(operation, CPU) for _ in range(2)] == [right.kernel] * 2
    assert caplog.text.count("Wrong failed its check") == len(caplog.records) == warnings


def test_kernels_that_this_machine_may_not_choose_pass_their_checks():
    attention = candidates.ENCODER_ATTENTION
    placement = Placement(CPU.device, torch.bfloat16)
    kernels = (CacheSizedAttention, attention.portable.kernel)
    assert selection.passes_check(attention.trial, *kernels, placement, (64,))


def test_the_report_names_the_kernels_of_its_own_run(jobs, kernel_set):
    selection.note_in_use("an operation", "of an earlier run")
    records = [jobs.run(questions(1, 1), store_size=0).report["kernels"] for _ in range(2)]
    assert records[0] == records[1]
    assert list(records[0]) == [
        "encoder_attention",
        "linear_few_rows",
        "linear_many_rows",
        "paged_attention",
        "rowwise",
    ]
    is_compiled = kernel_set == "fast" and build.library() is not None
    assert records[0]["paged_attention"] == ["compiled" if is_compiled else "torch"]
    assert (type(selection.make_rowwise(CPU)) is not Rowwise) == is_compiled
