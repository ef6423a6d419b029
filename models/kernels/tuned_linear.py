"""Linear layers on the CPU libraries that come with torch. Their operators are private."""

import torch
from torch import Tensor

from mmbatch.models.hardware import cpu_has
from mmbatch.models.kernels.linear import Linear

PACKED_FOR_ROWS = 512


class PackedLinear(Linear):
    """oneDNN's kernels, on weights that are laid out for them once."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight, PACKED_FOR_ROWS), bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._fused(x, "none", "")

    def gelu(self, x: Tensor, *, exact: bool = False) -> Tensor:
        # Without AVX-512, oneDNN's fused GELU takes five times as long as a separate one.
        if not cpu_has("avx512_f"):
            return super().gelu(x, exact=exact)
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


def has_onednn(dtype: torch.dtype) -> bool:
    if not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return True


def has_fbgemm(dtype: torch.dtype) -> bool:
    is_built_in = "fbgemm" in torch.backends.quantized.supported_engines
    return is_built_in and hasattr(torch.ops.quantized, "linear_prepack_fp16")
