"""The decoder's steps between its products: RMS norm, rotation, and the MLP's gate."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.kernels.native.calls import TYPES, call


class Rotation:
    """The rotation of each token in one step."""

    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        self.cos = torch.cat([cos, cos], -1)[:, None]
        self.sin = torch.cat([-sin, sin], -1)[:, None]


class Rowwise:
    """The portable steps. Each is several of torch's operations."""

    def normalise(self, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        return torch.rms_norm(x, x.shape[-1:], weight, epsilon)

    def gate(self, gates_and_values: Tensor) -> Tensor:
        gates, values = gates_and_values.chunk(2, -1)
        return F.silu(gates).mul_(values)

    def rotate_(self, heads: Tensor, rotation: Rotation) -> None:
        """Rotate [tokens, heads, size] in place. Features past the rotary width stay."""
        rotated = heads[..., : rotation.cos.shape[-1]]
        swapped = rotated.roll(rotated.shape[-1] // 2, -1)
        rotated.mul_(rotation.cos).addcmul_(swapped, rotation.sin)

    def normalise_and_rotate_(
        self, heads: Tensor, weights: Tensor, epsilon: float, rotation: Rotation
    ) -> None:
        """Each head first takes a norm of its own. `weights` is [heads, size]."""
        heads.copy_(self.normalise(heads, None, epsilon) * weights)
        self.rotate_(heads, rotation)


class CompiledRowwise(Rowwise):
    def normalise(self, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        if weight is None or weight.shape != x.shape[1:] or weight.dtype != x.dtype:
            return super().normalise(x, weight, epsilon)
        out = x.new_empty(x.shape)
        boxed_epsilon = np.array([epsilon], np.float32)  # a float is passed by its address
        call("normalise", x.contiguous(), weight, boxed_epsilon, out, *x.shape, TYPES[x.dtype])
        return out

    def gate(self, gates_and_values: Tensor) -> Tensor:
        out = gates_and_values.new_empty(len(gates_and_values), gates_and_values.shape[1] // 2)
        call("gate", gates_and_values.contiguous(), out, *out.shape, TYPES[out.dtype])
        return out

    def rotate_(self, heads: Tensor, rotation: Rotation) -> None:
        rows, head_count, size = heads.shape
        width = rotation.cos.shape[-1]
        if heads.stride(2) != 1 or width > size:
            return super().rotate_(heads, rotation)
        sizes = rows, head_count, *heads.stride()[:2], width
        call("rotate", heads, rotation.cos, rotation.sin, *sizes, TYPES[heads.dtype])
