"""The interface of a linear layer, with the activation or residual sum that follows it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


class Linear:
    """The portable layer, on [rows, features]. On a GPU it is also the fast one."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight = weight
        self.bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def gelu(self, x: Tensor, *, exact: bool = False) -> Tensor:
        """The layer, then GELU: in its tanh form, unless `exact`."""
        x = self(x)
        if exact or not (x.is_cpu and x.dtype == torch.float32):
            return F.gelu(x, approximate="none" if exact else "tanh")
        # The same function through a sigmoid, which CPUs compute twice as fast as tanh.
        slope = 2 * math.sqrt(2 / math.pi)
        gate = torch.addcmul(x.new_tensor(slope), x, x, value=0.044715 * slope)
        return x.mul_(gate.mul_(x).sigmoid_())

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        """`residual` plus the layer's output. It may overwrite `residual`."""
        residual.addmm_(x, self.weight.T)
        return residual if self.bias is None else residual.add_(self.bias)
