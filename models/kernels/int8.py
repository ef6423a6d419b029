"""Linear layers in int8: weights scaled by output feature, and inputs row by row as they come."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.hardware import cpu_has
from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.native.calls import ADDED, GELU_ERF, GELU_TANH, PLAIN, TYPES, call

LEAST_ROWS = 32  # that CUDA's integer product takes


class Int8Linear(Linear):
    """The portable one. Its scaling is separate operations, which cost about what int8 gains."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        largest = _largest_weight(weight)
        weight = weight.float()
        self.scales = weight.abs().amax(1).clamp_(min=1e-20) / largest
        rounded = (weight / self.scales[:, None]).round_()
        self.sums = rounded.sum(1) * self.scales
        bias = torch.zeros_like(self.sums) if bias is None else bias.float()
        super().__init__(rounded.to(torch.int8), bias)

    def __call__(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        low, high = x.float().aminmax(dim=1, keepdim=True)
        step = ((high - low) / 255).clamp_(min=1e-20)
        signed = ((x - low) / step).round_().sub_(128).to(torch.int8)
        padded = F.pad(signed, (0, 0, 0, max(0, LEAST_ROWS - len(x))))
        products = torch._int_mm(padded, self.weight.T)[: len(x)] * self.scales
        return products.mul_(step).addcmul_(low + 128 * step, self.sums).add_(self.bias).to(x.dtype)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.add_(self(x))


class FusedInt8Linear(Int8Linear):
    """oneDNN's product, between one compiled pass that scales in and one that scales out."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self._outputs, self._inputs = weight.shape
        self._zero_points = torch.zeros(self._outputs, dtype=torch.int64)
        self.weight = torch.ops.onednn.qlinear_prepack(self.weight, None)

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x, PLAIN)

    def gelu(self, x: Tensor, *, exact: bool = False) -> Tensor:
        return self._product(x, GELU_ERF if exact else GELU_TANH)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        if residual.shape != (len(x), self._outputs) or residual.dtype != x.dtype:
            return super().add_to(residual, x)
        return self._product(x, ADDED, residual.contiguous())

    def _product(self, x: Tensor, finish: int, out: Tensor | None = None) -> Tensor:
        if x.shape[1:] != (self._inputs,) or x.dtype not in TYPES:
            raise RuntimeError(f"a layer of {self._inputs} features got {x.shape}, {x.dtype}")
        rows = len(x)
        type_code = TYPES[x.dtype]
        unsigned = torch.empty(x.shape, dtype=torch.uint8)
        steps, lows = torch.empty(2, rows)
        call("quantise", x.contiguous(), unsigned, steps, lows, rows, self._inputs, type_code)
        products = torch.ops.onednn.qlinear_pointwise(
            unsigned,
            1.0,  # the input's scale and zero point: `rescale` applies each row's own
            0,
            self.weight,
            self.scales,
            self._zero_points,
            None,  # no bias
            1.0,  # the output's scale, zero point and type
            0,
            torch.float32,
            "none",  # no fused activation
            [],
            "",
        ).contiguous()
        if out is None:
            out = products if x.dtype == torch.float32 else x.new_empty(products.shape)
        scaling = (steps, lows, self.sums, self.bias)
        call("rescale", products, *scaling, out, rows, self._outputs, type_code, finish)
        return out


def has_onednn_int8(dtype: torch.dtype) -> bool:
    is_built_in = "onednn" in torch.backends.quantized.supported_engines
    return is_built_in and hasattr(torch.ops.onednn, "qlinear_prepack")


def has_aligned_sides(weight: Tensor) -> bool:
    """CUDA's integer product takes no other sizes."""
    return all(size % 8 == 0 for size in weight.shape)


def _largest_weight(weight: Tensor) -> int:
    """Without VNNI, x86 adds pairs of products in 16 bits, which full weights would overflow."""
    overflows = cpu_has("avx2", "sse4_1") and not cpu_has("avx512_vnni", "avx_vnni", "amx_int8")
    return 63 if weight.is_cpu and overflows else 127
