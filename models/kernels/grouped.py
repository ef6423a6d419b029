"""Grouped products: a linear layer for each expert, on rows that are sorted by expert."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.hardware import Placement
from mmbatch.models.kernels.candidates import Candidate, Operation
from mmbatch.models.kernels.selection import choose, make_linear, note_in_use


class GroupedLinear:
    """One product for each expert that has rows, by the device's best linear kernel."""

    suits_graphs = False  # the host must know the groups' sizes

    def __init__(self, weights: Sequence[Tensor], *, int8: bool = False) -> None:
        self._layers = [make_linear(weight.contiguous(), None, int8=int8) for weight in weights]

    def __call__(self, x: Tensor, ends: Tensor) -> Tensor:
        """`ends` has, for each expert, the row at which its group ends, in int32."""
        results = []
        start = 0
        for layer, end in zip(self._layers, ends.tolist(), strict=True):
            if end > start:
                results.append(layer(x[start:end]))
            start = end
        return torch.cat(results)


class StackedLinear(GroupedLinear):
    """torch's `grouped_mm`."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = torch.stack(list(weights)).mT
        # Elsewhere torch has no grouped kernel, and loops over sizes that it reads on the host.
        is_half = self._weights.is_cuda and self._weights.dtype == torch.bfloat16
        device = self._weights.device
        self.suits_graphs = is_half and torch.cuda.get_device_capability(device)[0] in (9, 10)

    def __call__(self, x: Tensor, ends: Tensor) -> Tensor:
        return F.grouped_mm(x, self._weights, offs=ends)


def make_grouped_linear(weights: Sequence[Tensor], *, int8: bool = False) -> GroupedLinear:
    """Each of the `weights` is [outputs, inputs]."""
    if int8:  # torch has no grouped product in int8
        note_in_use(GROUPED_LINEAR.name, GROUPED_LINEAR.portable.name)
        return GroupedLinear(weights, int8=True)
    first = weights[0]
    return choose(GROUPED_LINEAR, Placement(first.device, first.dtype), first)(weights)


def _trial(kernel: type[GroupedLinear], placement: Placement) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(4, 48, 64, generator=generator).to(placement.device, placement.dtype)
    x = torch.randn(40, 64, generator=generator).to(placement.device, placement.dtype)
    ends = torch.tensor([1, 1, 35, 40], dtype=torch.int32).to(placement.device)
    return kernel(list(weights))(x, ends)


def _has_grouped_mm(dtype: torch.dtype) -> bool:
    return hasattr(F, "grouped_mm") and torch.cuda.get_device_capability() >= (8, 0)


def _has_aligned_sides(weight: Tensor) -> bool:
    return all(side * weight.element_size() % 16 == 0 for side in weight.shape)


GROUPED_LINEAR: Operation[GroupedLinear] = Operation(
    "grouped_linear",
    _trial,
    (
        Candidate(
            "grouped_mm",
            StackedLinear,
            "cuda",
            has_operator=_has_grouped_mm,
            fits=_has_aligned_sides,
        ),
    ),
    Candidate("by_expert", GroupedLinear, is_portable=True),
)
