"""Linear layers in int8: weights scaled by output feature, and inputs row by row as they come.

A few features of a row are often far larger than the rest, and would leave those no precision.
So both sides first take a Hadamard transform within each block of features, and then between the
blocks. That spreads an outlier over its row, and leaves the product as it was.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.hardware import cpu_has
from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.native.calls import INT8, TYPES, call
from mmbatch.models.kernels.native.linear import DotLinear, FusedLinear

BLOCK = 64  # features, as in int8.h. The transform of both sides multiplies a product by this.
LARGEST_INPUT = 127
RAISED_BY = 128  # x86 multiplies unsigned inputs by signed weights
LEAST_ROWS = 32  # that CUDA's integer product takes
OUTPUT_ALIGNMENT = 8  # likewise


class Int8Linear(Linear):
    """The portable one. Its scaling is separate operations, which cost about what int8 gains."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._outputs = len(weight)
        self._hadamard = hadamard().to(weight.device)
        blocks = math.ceil(weight.shape[1] / BLOCK)
        self._signs = signs(blocks).to(weight.device)
        self._mixing = block_mixing(blocks).to(weight.device)
        rounded, scales = self._quantise(weight, _largest_weight(weight))
        self._scales = scales.flatten() / BLOCK
        super().__init__(F.pad(rounded, (0, 0, 0, -len(weight) % OUTPUT_ALIGNMENT)), bias)

    def __call__(self, x: Tensor) -> Tensor:
        rounded, scales = self._quantise(x, LARGEST_INPUT)
        padded = F.pad(rounded, (0, 0, 0, max(0, LEAST_ROWS - len(x))))
        sums = torch._int_mm(padded, self.weight.T).narrow(0, 0, len(x)).narrow(1, 0, self._outputs)
        result = (sums * self._scales).mul_(scales)
        if self.bias is not None:
            result += self.bias
        return result.to(x.dtype)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual.add_(self(x))

    def _quantise(self, rows: Tensor, largest: int) -> tuple[Tensor, Tensor]:
        blocks = F.pad(rows.float(), (0, -rows.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
        spread = (self._mixing @ (blocks * self._signs) @ self._hadamard).flatten(1)
        scales = (spread.abs().amax(1, keepdim=True) / largest).clamp_(min=1e-20)
        return spread.div_(scales).round_().to(torch.int8), scales


class CompiledInt8Linear(DotLinear):
    """One compiled call, from floats to floats."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight)
        reach = _reach(0)
        call("weight_reach", reach, self.RUN)
        raised, scales = _quantise(weight, reach)
        self._pack(raised, INT8, bias, scales / BLOCK)

    def _product(self, x: Tensor, finish: int, out: Tensor) -> Tensor:
        rows = x.shape[0]
        room = torch.empty(rows * (self._words + 1) + 16, dtype=torch.float32)
        call("product", self._address, x, room, out, rows, finish)
        return out


class FineInt8Linear(CompiledInt8Linear):
    """For decoders, whose answers rounding moves far more than an encoder's.

    Without VNNI, its shorter runs allow larger bytes, and take a sixth longer.
    """

    RUN = 32


class OnednnInt8Linear(FusedLinear):
    """oneDNN's product, between one compiled pass that scales in and one that scales out."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight)
        raised, scales = _quantise(weight, _reach(_largest_weight(weight)))
        signed = raised.bitwise_xor_(RAISED_BY).view(torch.int8)
        self.weight = torch.ops.onednn.qlinear_prepack(signed, None)
        self.bias = torch.zeros_like(scales) if bias is None else bias.float()
        self._scales = scales / BLOCK
        self._zero_points = torch.zeros(self._outputs, dtype=torch.int64)
        self._input_reach = _reach(LARGEST_INPUT)

    def _product(self, x: Tensor, finish: int, out: Tensor) -> Tensor:
        raised, scales = _quantise(x, self._input_reach)
        products = torch.ops.onednn.qlinear_pointwise(
            raised,
            1.0,  # the input's scale: `rescale` applies each row's own
            RAISED_BY,
            self.weight,
            self._scales,
            self._zero_points,
            None,  # no bias
            1.0,  # the output's scale, zero point and type
            0,
            torch.float32,
            "none",  # no fused activation
            [],
            "",
        ).contiguous()
        call("rescale", products, scales, self.bias, out, *out.shape, TYPES[out.dtype], finish)
        return out


def has_onednn_int8(dtype: torch.dtype) -> bool:
    is_built_in = "onednn" in torch.backends.quantized.supported_engines
    return is_built_in and hasattr(torch.ops.onednn, "qlinear_prepack")


def _reach(largest: int) -> Tensor:
    """The `Reach` of int8.h, with a limit on single bytes only."""
    return torch.tensor([largest, 0, 0, BLOCK], dtype=torch.int32)


def _quantise(rows: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    """The compiled form: bytes that are raised by 128, and each row's scale."""
    count, features = rows.shape
    raised = torch.empty(count, features + -features % BLOCK, dtype=torch.uint8)
    scales = torch.empty(count, dtype=torch.float32)
    call("quantise", rows.contiguous(), raised, scales, count, features, reach, TYPES[rows.dtype])
    return raised, scales


def hadamard() -> Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return functools.reduce(torch.kron, [pair] * (BLOCK.bit_length() - 1))


def signs(blocks: int) -> Tensor:
    """[blocks, BLOCK]. Without them, the transform would make an outlier of a row's mean."""
    by_feature = [(-1) ** (feature & feature >> 3).bit_count() for feature in range(BLOCK)]
    by_block = [(-1) ** (block * block * 2654435761 >> 31 & 1) for block in range(blocks)]
    return torch.outer(torch.tensor(by_block), torch.tensor(by_feature)).float()


@functools.cache
def block_mixing(blocks: int) -> Tensor:
    """Orthogonal, for any number of blocks: one that has no partner is left as it is."""
    mixing = torch.eye(blocks)
    for gap in reversed([1 << bit for bit in range((blocks - 1).bit_length())]):
        lows = [block for block in range(blocks - gap) if not block & gap]
        highs = [block + gap for block in lows]
        low, high = mixing[lows] * 0.5**0.5, mixing[highs] * 0.5**0.5
        mixing[lows], mixing[highs] = low + high, low - high
    return mixing


def _largest_weight(weight: Tensor) -> int:
    """Without VNNI, x86 adds pairs of products in 16 bits, which full weights would overflow."""
    overflows = cpu_has("avx2", "sse4_1") and not cpu_has("avx512_vnni", "avx_vnni", "amx_int8")
    return 63 if weight.is_cpu and overflows else 127
