"""The kernels of each operation, fastest first. A new kernel is one more row."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from mmbatch.models.hardware import BFLOAT16_FEATURES, Placement, cpu_has
from mmbatch.models.kernels import int8, trials, tuned_linear
from mmbatch.models.kernels.attention import CacheSizedAttention, EncoderAttention
from mmbatch.models.kernels.gathered import GatheredAttention
from mmbatch.models.kernels.gpu import attention as gpu
from mmbatch.models.kernels.gpu.launching import has_triton
from mmbatch.models.kernels.gpu.rowwise import TritonRowwise
from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.native import attention as native
from mmbatch.models.kernels.native import build
from mmbatch.models.kernels.native.calls import TYPES
from mmbatch.models.kernels.native.linear import Bfloat16Linear, PanelLinear
from mmbatch.models.kernels.paged import PagedStep
from mmbatch.models.kernels.rowwise import CompiledRowwise, Rowwise

KernelT = TypeVar("KernelT", covariant=True)


@dataclass(frozen=True)
class Candidate(Generic[KernelT]):
    """A kernel and what it needs. A need that is left out is met everywhere."""

    name: str  # as the report gives it
    kernel: type[KernelT]
    device: str | None = None
    dtypes: tuple[torch.dtype, ...] = ()
    with_features: tuple[str, ...] = ()  # the CPU has one of these
    without_features: tuple[str, ...] = ()  # and none of these
    needs_compiler: bool = False
    has_operator: Callable[[torch.dtype], bool] | None = None  # in this build of torch
    fits: Callable[[Any], bool] | None = None  # is given a layer's weight, or a head's size
    is_portable: bool = False

    def runs_on(self, placement: Placement) -> bool:
        if build.wants_portable() and not self.is_portable:
            return False
        if self.device and placement.device.type != self.device:
            return False
        if self.dtypes and placement.dtype not in self.dtypes:
            return False
        if self.with_features and not cpu_has(*self.with_features):
            return False
        if cpu_has(*self.without_features):
            return False
        if self.has_operator and not self.has_operator(placement.dtype):
            return False
        return not self.needs_compiler or build.library() is not None


@dataclass(frozen=True)
class Operation(Generic[KernelT]):
    name: str  # as the report gives it
    trial: Callable[..., Tensor]  # runs a kernel on a small case
    candidates: tuple[Candidate[KernelT], ...]
    portable: Candidate[KernelT]  # what the candidates are checked against, and the last resort


FLOAT32 = (torch.float32,)
BFLOAT16 = (torch.bfloat16,)
COMPILED_TYPES = tuple(TYPES)
AVX2 = ("avx2",)
AVX512 = ("avx512_f",)
AVX512_BFLOAT16 = ("avx512_bf16",)
AMX = ("amx_bf16", "amx_int8")  # several times as fast as vectors, and used through oneDNN

TORCH_LINEAR = Candidate("torch", Linear, is_portable=True)
ONEDNN = Candidate("onednn", tuned_linear.PackedLinear, "cpu", has_operator=tuned_linear.has_onednn)
COMPILED_BFLOAT16 = Candidate(
    "compiled",
    Bfloat16Linear,
    "cpu",
    BFLOAT16,
    with_features=AVX512_BFLOAT16,
    without_features=AMX,
    needs_compiler=True,
    fits=Bfloat16Linear.has_even_inputs,
)

LINEAR_FEW_ROWS: Operation[Linear] = Operation(
    "linear_few_rows",
    trials.linear,
    (
        COMPILED_BFLOAT16,
        # On a few rows it is twice as fast as oneDNN, even with AVX-512.
        Candidate("compiled", PanelLinear, "cpu", FLOAT32, AVX2, needs_compiler=True),
        Candidate(
            "fbgemm",
            tuned_linear.HalfStoredLinear,
            "cpu",
            FLOAT32,
            with_features=AVX2,
            without_features=AVX512,
            has_operator=tuned_linear.has_fbgemm,
            fits=tuned_linear.HalfStoredLinear.loses_nothing,
        ),
        ONEDNN,
    ),
    TORCH_LINEAR,
)

# On AVX2, neither Strassen's method nor MKL's packed or transposed products gained anything.
LINEAR_MANY_ROWS: Operation[Linear] = Operation(
    "linear_many_rows",
    trials.linear,
    (
        COMPILED_BFLOAT16,
        # With AVX-512, oneDNN is a tenth faster on an encoder's shapes.
        Candidate(
            "compiled",
            PanelLinear,
            "cpu",
            FLOAT32,
            with_features=AVX2,
            without_features=AVX512,
            needs_compiler=True,
        ),
        # With AVX2 alone, torch's MKL is a tenth faster than oneDNN.
        Candidate("torch", Linear, "cpu", FLOAT32, with_features=AVX2, without_features=AVX512),
        ONEDNN,
    ),
    TORCH_LINEAR,
)


def _linear_int8(compiled: type[Linear]) -> Operation[Linear]:
    return Operation(
        "linear_int8",
        trials.linear,
        (
            Candidate(
                "compiled_int8",
                compiled,
                "cpu",
                COMPILED_TYPES,
                with_features=AVX2,
                without_features=AMX,
                needs_compiler=True,
            ),
            Candidate(
                "onednn_int8",
                int8.OnednnInt8Linear,
                "cpu",
                COMPILED_TYPES,
                needs_compiler=True,
                has_operator=int8.has_onednn_int8,
            ),
            Candidate("torch_int8", int8.Int8Linear, is_portable=True),
            *LINEAR_MANY_ROWS.candidates,  # without an integer product, layers stay in floats
        ),
        TORCH_LINEAR,
    )


LINEAR_INT8_FEW_ROWS = _linear_int8(int8.FineInt8Linear)
LINEAR_INT8_MANY_ROWS = _linear_int8(int8.CompiledInt8Linear)

# On AVX2, attention by blocks or by embedding bags gained nothing when written in torch.
ENCODER_ATTENTION: Operation[EncoderAttention] = Operation(
    "encoder_attention",
    trials.encoder_attention,
    (
        Candidate(
            "compiled",
            native.CompiledEncoderAttention,
            "cpu",
            BFLOAT16,
            with_features=AVX512_BFLOAT16,
            without_features=AMX,
            needs_compiler=True,
            fits=native.takes_head_size,
        ),
        # With bfloat16 instructions it takes half the time of torch's fused attention.
        Candidate("cache_sized", CacheSizedAttention, "cpu", BFLOAT16, BFLOAT16_FEATURES),
        Candidate(
            "compiled",
            native.CompiledEncoderAttention,
            "cpu",
            COMPILED_TYPES,
            needs_compiler=True,
            fits=native.takes_head_size,
        ),
    ),
    Candidate("torch", EncoderAttention, is_portable=True),
)

_INT16_ATTENTION = Candidate(
    "compiled_int16",
    native.Int16EncoderAttention,
    "cpu",
    FLOAT32,
    with_features=AVX2,
    without_features=AVX512,  # there, two integer instructions take as long as two float ones
    needs_compiler=True,
    fits=native.takes_head_size,
)
ENCODER_ATTENTION_UNDER_INT8 = replace(
    ENCODER_ATTENTION,
    candidates=(
        _INT16_ATTENTION,
        replace(_INT16_ATTENTION, with_features=("avx512_vnni",), without_features=()),
        *ENCODER_ATTENTION.candidates,
    ),
)

PAGED_ATTENTION: Operation[PagedStep] = Operation(
    "paged_attention",
    trials.paged_attention,
    (
        Candidate(
            "triton", gpu.TritonAttention, "cuda", has_operator=has_triton, fits=gpu.takes_head_size
        ),
        Candidate(
            "compiled",
            native.CompiledAttention,
            "cpu",
            COMPILED_TYPES,
            needs_compiler=True,
            fits=native.takes_head_size,
        ),
    ),
    Candidate("torch", GatheredAttention, is_portable=True),
)

ROWWISE: Operation[Rowwise] = Operation(
    "rowwise",
    trials.rowwise,
    (
        Candidate("triton", TritonRowwise, "cuda", has_operator=has_triton),
        Candidate("compiled", CompiledRowwise, "cpu", COMPILED_TYPES, needs_compiler=True),
    ),
    Candidate("torch", Rowwise, is_portable=True),
)
