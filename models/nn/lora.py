"""Low-rank adapters, chosen row by row within one batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from mmbatch.models.kernels.linear import Linear
from mmbatch.models.nn.weights import Weights

AdapterMasks = Mapping[str, Tensor]
"""For each adapter that a batch uses, [rows, 1]: one where a row uses it, and zero elsewhere."""


class Factors(NamedTuple):
    down: Linear
    up: Linear
    scale: float


@dataclass(frozen=True)
class Adapter:
    """Its tensors are named `LAYER.lora_A.weight` and `LAYER.lora_B.weight`."""

    weights: Weights
    scale: float

    def under(self, prefix: str) -> "Adapter":
        return Adapter(self.weights.under(prefix), self.scale)

    def factors(self, layer: str) -> Factors | None:
        if f"{layer}.lora_A.weight" not in self.weights:
            return None
        down = self.weights.linear(f"{layer}.lora_A")
        up = self.weights.linear(f"{layer}.lora_B")
        return Factors(down, up, self.scale)


class AdaptedLinear:
    def __init__(self, weights: Weights, adapters: Mapping[str, Adapter], *names: str) -> None:
        self._base = weights.decoder_linear(*names)
        self._adapters: dict[str, Factors] = {}
        for name, adapter in adapters.items():
            factors = adapter.factors(names[0])
            if factors:
                self._adapters[name] = factors

    def __call__(self, x: Tensor, masks: AdapterMasks) -> Tensor:
        return self._adapt(self._base(x), x, masks)

    def add_to(self, residual: Tensor, x: Tensor, masks: AdapterMasks) -> Tensor:
        return self._adapt(self._base.add_to(residual, x), x, masks)

    def _adapt(self, result: Tensor, x: Tensor, masks: AdapterMasks) -> Tensor:
        for name, (down, up, scale) in self._adapters.items():
            if name in masks:
                result = up.add_to(result, down(x).mul_(masks[name] * scale))
        return result
