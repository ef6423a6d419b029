"""The compiled linear layers. Each lays its weights out once, in panels of output features."""

from abc import abstractmethod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.native.calls import ADDED, GELU_ERF, GELU_TANH, PLAIN, TYPES, call, word


class FusedLinear(Linear):
    """A layer whose compiled code also applies GELU, or adds the residual."""

    def __init__(self, weight: Tensor) -> None:
        self._outputs, self._inputs = weight.shape
        self._dtype = weight.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(self._checked(x), PLAIN, x.new_empty(x.shape[0], self._outputs))

    def gelu(self, x: Tensor, *, exact: bool = False) -> Tensor:
        finish = GELU_ERF if exact else GELU_TANH
        return self._product(self._checked(x), finish, x.new_empty(x.shape[0], self._outputs))

    def add_to(self, residual: Tensor, x: Tensor) -> Tensor:
        if residual.shape != (x.shape[0], self._outputs) or residual.dtype != x.dtype:
            return residual.add_(self(x))
        return self._product(self._checked(x), ADDED, residual.contiguous())

    def _checked(self, x: Tensor) -> Tensor:
        if x.shape[1:] != (self._inputs,) or x.dtype != self._dtype:
            raise RuntimeError(
                f"a layer of {self._inputs} features in {self._dtype} got {x.shape}, {x.dtype}"
            )
        return x.contiguous()

    @abstractmethod
    def _product(self, x: Tensor, finish: int, out: Tensor) -> Tensor:
        """Both are contiguous. It may overwrite `out`."""


class PanelLinear(FusedLinear):
    """In float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        if weight.dtype != torch.float32:
            raise RuntimeError("it computes in float32")
        super().__init__(weight)
        weight = weight.contiguous()
        self._spare = -self._outputs % call("panel_width")
        dtype = torch.bfloat16 if call("fits_bfloat16", weight, weight.numel()) else torch.float32
        self.weight = torch.empty(self._outputs + self._spare, self._inputs, dtype=dtype)
        call("pack", weight, self.weight, self._outputs, self._inputs, TYPES[dtype])
        self.bias = None if bias is None else F.pad(bias, (0, self._spare))

    def _product(self, x: Tensor, finish: int, out: Tensor) -> Tensor:
        if self._spare:  # it writes whole panels
            out = F.pad(out, (0, self._spare))
        sizes = (x.shape[0], self._inputs, out.shape[1])
        call("linear", x, self.weight, self.bias, out, *sizes, TYPES[self.weight.dtype], finish)
        return out[:, : self._outputs].contiguous() if self._spare else out


class DotLinear(FusedLinear):
    """On the instructions that multiply and add all the numbers in a 32-bit word."""

    RUN = 64  # features whose products int8 sums in 16 bits, where there is no VNNI

    def _pack(
        self, stored: Tensor, stored_type: int, bias: Tensor | None, scales: Tensor | None = None
    ) -> None:
        """`stored` is [outputs, inputs], with a whole number of words in each row."""
        self._words = stored.shape[1] * stored.element_size() // 4
        padded = self._outputs + -self._outputs % call("product_width")
        steps = call("product_steps", self._words, stored_type, self.RUN)
        self.weight = torch.empty(padded, steps, dtype=torch.int32)
        # Kept, because the kernel is given only their addresses.
        self._by_output = torch.zeros(3, padded)
        own_bias, own_scales, starts = self._by_output
        if bias is not None:
            own_bias[: self._outputs] = bias
        if scales is None:
            starts = own_bias
        else:
            own_scales[: self._outputs] = scales
        sizes = (self._outputs, self._words, stored_type, self.RUN)
        call("pack_words", stored.contiguous(), self.weight, starts, *sizes)
        layer = (self.weight, own_bias, own_scales, starts, self._inputs, *sizes)
        self._layer = np.array([*map(word, layer), TYPES[self._dtype]], np.int64)
        self._address = word(self._layer)


class Bfloat16Linear(DotLinear):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        if weight.dtype != torch.bfloat16 or not self.has_even_inputs(weight):
            raise RuntimeError("it computes on pairs of bfloat16")
        super().__init__(weight)
        self._pack(weight, TYPES[torch.bfloat16], bias)

    def _product(self, x: Tensor, finish: int, out: Tensor) -> Tensor:
        call("product", self._address, x, None, out, x.shape[0], finish)
        return out

    @staticmethod
    def has_even_inputs(weight: Tensor) -> bool:
        return weight.shape[1] % 2 == 0
