"""The decoder's steps between its products: RMS norm, rotation, and the MLP's gate."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.hardware import Placement
from mmbatch.models.kernels.native.calls import TYPES, call, is_available
from mmbatch.models.kernels.self_check import agrees


class Rotation:
    """The rotation of each token in one step."""

    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        self.cos = torch.cat([cos, cos], -1)[:, None]
        self.sin = torch.cat([-sin, sin], -1)[:, None]

    def apply_(self, heads: Tensor) -> None:
        """Rotate [tokens, heads, size] in place. Features past the rotary width stay."""
        rotated = heads[..., : self.cos.shape[-1]]
        swapped = rotated.roll(rotated.shape[-1] // 2, -1)
        rotated.mul_(self.cos).addcmul_(swapped, self.sin)


class Rowwise:
    """The portable steps. Each is several of torch's operations."""

    def normalise(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return torch.rms_norm(x, x.shape[-1:], weight, epsilon)

    def gate(self, gates_and_values: Tensor) -> Tensor:
        gates, values = gates_and_values.chunk(2, -1)
        return F.silu(gates).mul_(values)

    def rotate_(self, heads: Tensor, rotation: Rotation) -> None:
        rotation.apply_(heads)


class CompiledRowwise(Rowwise):
    def normalise(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if weight.shape != x.shape[1:] or weight.dtype != x.dtype:
            return super().normalise(x, weight, epsilon)
        out, added = x.new_empty(x.shape), np.array([epsilon], np.float32)
        call("normalise", x.contiguous(), weight, added, out, *x.shape, TYPES[x.dtype])
        return out

    def gate(self, gates_and_values: Tensor) -> Tensor:
        out = gates_and_values.new_empty(len(gates_and_values), gates_and_values.shape[1] // 2)
        call("gate", gates_and_values.contiguous(), out, *out.shape, TYPES[out.dtype])
        return out

    def rotate_(self, heads: Tensor, rotation: Rotation) -> None:
        (rows, count, size), width = heads.shape, rotation.cos.shape[-1]
        if heads.stride(2) != 1 or width > size:
            return super().rotate_(heads, rotation)
        sizes = rows, count, *heads.stride()[:2], width
        call("rotate", heads, rotation.cos, rotation.sin, *sizes, TYPES[heads.dtype])


def choose_rowwise(placement: Placement) -> Rowwise:
    is_served = placement.device.type == "cpu" and placement.dtype in TYPES and is_available()
    return CompiledRowwise() if is_served and _passes(placement.dtype) else Rowwise()


@functools.cache
def _passes(dtype: torch.dtype) -> bool:
    noise = torch.randn(3, 10, 72, generator=torch.Generator().manual_seed(0)).to(dtype)

    def through(steps: Rowwise) -> Tensor:
        x = steps.normalise(noise[0], noise[1, 0], 0.5)
        steps.rotate_(x[:, None], Rotation(*noise[1:, :, :24]))
        return steps.gate(x)

    return agrees("CompiledRowwise", lambda: through(CompiledRowwise()), lambda: through(Rowwise()))
