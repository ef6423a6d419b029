"""Linear layers, with the activation or residual sum that follows them."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.hardware import cpu_has

PACKED_FOR_ROWS = 512


class Linear:
    """The portable layer, on [rows, features]. On a GPU it is also the fast one."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def gelu(self, x: Tensor) -> Tensor:
        """The layer, then GELU in its tanh form."""
        x = self(x)
        if not (x.is_cpu and x.dtype == torch.float32):
            return F.gelu(x, approximate="tanh")
        # The same function through a sigmoid, which CPUs compute twice as fast as tanh.
        slope = 2 * math.sqrt(2 / math.pi)
        gate = torch.addcmul(x.new_tensor(slope), x, x, value=0.044715 * slope)
        return x.mul_(gate.mul_(x).sigmoid_())

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """`residual` plus the layer's output. It may overwrite `residual`."""
        residual.addmm_(x, self.weight.T)
        return residual if self.bias is None else residual.add_(self.bias)


class PackedLinear(Linear):
    """oneDNN's kernels, on weights that are laid out for them once."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_FOR_ROWS), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._fused(x, "none", "")

    def gelu(self, x: Tensor) -> Tensor:
        # Without AVX-512, oneDNN's fused GELU takes five times as long as a separate one.
        return self._fused(x, "gelu", "tanh") if cpu_has("avx512_f") else super().gelu(x)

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
    if weight.dtype == torch.float32 and cpu_has("avx2") and not cpu_has("avx512_f"):
        if many_rows:  # with AVX2 alone, MKL is a tenth faster than oneDNN on large products
            return Linear(weight, bias)
        if works(HalfStoredLinear, weight.dtype) and HalfStoredLinear.loses_nothing(weight):
            return HalfStoredLinear(weight, bias)
    return (PackedLinear if works(PackedLinear, weight.dtype) else Linear)(weight, bias)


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
