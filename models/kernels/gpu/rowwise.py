"""The decoder's RMS norm, rotation and gate on a GPU, each in one launch."""

import math

from torch import Tensor

from mmbatch.models.kernels.gpu.launching import launch, power_of_two, with_dense_rows
from mmbatch.models.kernels.rowwise import Rotation, Rowwise

PIECE = 1024  # numbers that one program takes, where it need not take a whole row


class TritonRowwise(Rowwise):
    def normalise(self, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        from mmbatch.models.kernels.gpu import rowwise_kernels

        width = x.shape[-1]
        rows = with_dense_rows(x.reshape(-1, width))
        out = x.new_empty(x.shape)
        if weight is not None:
            weight = weight.contiguous()
        warps = 8 if width > 2 * PIECE else 4
        launch(
            rowwise_kernels.normalise,
            (len(rows),),
            rows,
            weight,
            out,
            rows.stride(0),
            float(epsilon),
            width,
            power_of_two(width),
            num_warps=warps,
        )
        return out

    def gate(self, gates_and_values: Tensor) -> Tensor:
        from mmbatch.models.kernels.gpu import rowwise_kernels

        rows = with_dense_rows(gates_and_values)
        width = rows.shape[1] // 2
        out = rows.new_empty(len(rows), width)
        grid = (len(rows), math.ceil(width / PIECE))
        launch(rowwise_kernels.gate, grid, rows, out, rows.stride(0), width, PIECE)
        return out

    def rotate_(self, heads: Tensor, rotation: Rotation) -> None:
        _rotate(heads, rotation, None, 0.0)

    def normalise_and_rotate_(
        self, heads: Tensor, weights: Tensor, epsilon: float, rotation: Rotation
    ) -> None:
        _rotate(heads, rotation, weights.contiguous(), float(epsilon))


def _rotate(heads: Tensor, rotation: Rotation, weights: Tensor | None, epsilon: float) -> None:
    from mmbatch.models.kernels.gpu import rowwise_kernels

    dense = with_dense_rows(heads)
    tokens, head_count, size = heads.shape
    half = rotation.cos.shape[-1] // 2
    heads_at_once = min(power_of_two(head_count), max(1, 2 * PIECE // power_of_two(size)))
    launch(
        rowwise_kernels.rotate,
        (tokens, math.ceil(head_count / heads_at_once)),
        dense,
        rotation.cos.contiguous(),
        rotation.sin.contiguous(),
        weights,
        *dense.stride()[:2],
        epsilon,
        HEADS=head_count,
        SIZE=size,
        HALF=half,
        PADDED_HALF=power_of_two(half),
        PADDED_REST=power_of_two(size - 2 * half),
        HEADS_AT_ONCE=heads_at_once,
    )
    if dense is not heads:
        heads.copy_(dense)
