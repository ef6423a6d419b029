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


def make_linear(weight: Tensor, bias: Tensor | None, many_rows: bool = False) -> Linear:
    """The fastest layer for this hardware. `many_rows` promises hundreds of rows a call."""
    if not weight.is_cpu or not packing_works(weight.dtype):
        return Linear(weight, bias)
    # With AVX2 alone, MKL is about a tenth faster on large products, and slower on small ones.
    if many_rows and weight.dtype == torch.float32 and cpu_has("avx2") and not cpu_has("avx512_f"):
        return Linear(weight, bias)
    return PackedLinear(weight, bias)


@functools.cache
def packing_works(dtype: torch.dtype) -> bool:
    """The oneDNN operators are private, and missing for some builds and types: try them."""
    weight = torch.linspace(-1, 1, 32 * 32).view(32, 32).to(dtype)
    x, bias = weight[:4] / 8, weight[0]
    try:
        packed = PackedLinear(weight, bias).gelu(x)
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(packed, Linear(weight, bias).gelu(x), rtol=0.02, atol=0.02)
