"""Chooses the fastest linear layer for the hardware, among those that work on it."""

import functools

import torch
from torch import Tensor

from mmbatch.models.hardware import cpu_has
from mmbatch.models.kernels.int8 import FusedInt8Linear, Int8Linear
from mmbatch.models.kernels.native.calls import TYPES, is_available
from mmbatch.models.kernels.native.linear import PanelLinear
from mmbatch.models.kernels.plain_linear import Linear
from mmbatch.models.kernels.self_check import agrees

__all__ = ["Linear", "make_int8_linear", "make_linear", "works"]

PACKED_FOR_ROWS = 512


class PackedLinear(Linear):
    """oneDNN's kernels, on weights that are laid out for them once."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_FOR_ROWS), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._fused(x, "none", "")

    def gelu(self, x: Tensor, exact: bool = False) -> Tensor:
        # Without AVX-512, oneDNN's fused GELU takes five times as long as a separate one.
        if not cpu_has("avx512_f"):
            return super().gelu(x, exact)
        return self._fused(x, "gelu", "none" if exact else "tanh")

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return self(x).add_(residual)

    def _fused(self, x: Tensor, operation: str, variant: str) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(
            x, self.weight, self.bias, operation, [], variant
        )
        return result


class HalfStoredLinear(Linear):
    """FBGEMM's float32 products, on weights stored in 16 bits: a step reads half as much memory."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(torch.ops.quantized.linear_prepack_fp16(weight, bias), None)

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, self.weight)
        return result

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return self(x).add_(residual)

    @staticmethod
    def loses_nothing(weight: Tensor) -> bool:
        """True, up to float32's own rounding, of weights that were trained in 16 bits."""
        error = weight.half().float().sub_(weight).abs_().max()
        return bool(error <= max(-weight.min(), weight.max()) * 2**-22)


def make_linear(weight: Tensor, bias: Tensor | None, many_rows: bool = False) -> Linear:
    """The fastest layer for this hardware. `many_rows` promises hundreds of rows a call."""
    if not weight.is_cpu:
        return Linear(weight, bias)
    is_x86_float32, is_wide = weight.dtype == torch.float32 and cpu_has("avx2"), cpu_has("avx512_f")
    # With AVX-512, oneDNN is a tenth faster on many rows, and half as fast on a few.
    prefers_panels = is_x86_float32 and not (is_wide and many_rows)
    if prefers_panels and is_available() and _passes(PanelLinear, weight.dtype, weight.device):
        return PanelLinear(weight, bias)
    if is_x86_float32 and not is_wide:
        if many_rows:  # with AVX2 alone, MKL is a tenth faster than oneDNN on large products
            return Linear(weight, bias)
        if works(HalfStoredLinear, weight.dtype) and HalfStoredLinear.loses_nothing(weight):
            return HalfStoredLinear(weight, bias)
    return (PackedLinear if works(PackedLinear, weight.dtype) else Linear)(weight, bias)


def make_int8_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    kind = weight.dtype, weight.device
    is_fusable = weight.is_cpu and weight.dtype in TYPES and is_available()
    if is_fusable and _passes(FusedInt8Linear, *kind):
        return FusedInt8Linear(weight, bias)
    # CUDA's integer product takes no other sizes.
    if all(size % 8 == 0 for size in weight.shape) and _passes(Int8Linear, *kind):
        return Int8Linear(weight, bias)
    return make_linear(weight, bias, many_rows=True)


@functools.cache
def _passes(kind: type[Linear], dtype: torch.dtype, device: torch.device) -> bool:
    """On numbers that int8 holds exactly, and that would overflow a narrow sum."""
    signs = torch.randn(48 + 45, 64, generator=torch.Generator().manual_seed(0)).sign()
    weight, x = (signs / 4).to(device, dtype).split([48, 45])
    bias = weight[0, :48]
    return agrees(
        kind.__name__, lambda: kind(weight, bias).gelu(x), lambda: Linear(weight, bias).gelu(x)
    )


@functools.cache
def works(kind: type[Linear], dtype: torch.dtype) -> bool:
    """The tuned operators are private, and missing for some builds and types: try them."""
    weight = torch.linspace(-1, 1, 32 * 32).view(32, 32).to(dtype)
    x, bias = weight[:4] / 8, weight[0]
    try:
        tuned = kind(weight, bias).gelu(x)
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(tuned, Linear(weight, bias).gelu(x), rtol=0.02, atol=0.02)
