"""The compiled float32 layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.native.calls import ADDED, GELU_ERF, GELU_TANH, PLAIN, TYPES, call


class PanelLinear(Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        if weight.dtype != torch.float32:
            raise RuntimeError("it computes in float32")
        weight = weight.contiguous()
        self._outputs, inputs = weight.shape
        spare = -self._outputs % call("panel_width")
        dtype = torch.bfloat16 if call("fits_bfloat16", weight, weight.numel()) else torch.float32
        packed = torch.empty(self._outputs + spare, inputs, dtype=dtype)
        call("pack", weight, packed, self._outputs, inputs, TYPES[dtype])
        super().__init__(packed, None if bias is None else F.pad(bias, (0, spare)))

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x, PLAIN)

    def gelu(self, x: Tensor, *, exact: bool = False) -> Tensor:
        return self._product(x, GELU_ERF if exact else GELU_TANH)

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        if residual.is_contiguous() and residual.shape == (len(x), len(self.weight)):
            return self._product(x, ADDED, residual)
        return residual.add_(self(x))

    def _product(self, x: Tensor, finish: int, out: Tensor | None = None) -> Tensor:
        outputs, inputs = self.weight.shape
        x = x.contiguous()
        if x.shape[1:] != (inputs,) or x.dtype != torch.float32:
            raise RuntimeError(f"a layer of {inputs} float32 features got {x.shape}, {x.dtype}")
        if out is None:
            out = x.new_empty(len(x), outputs)
        stored = TYPES[self.weight.dtype]
        call("linear", x, self.weight, self.bias, out, len(x), inputs, outputs, stored, finish)
        return out if outputs == self._outputs else out[:, : self._outputs].contiguous()
