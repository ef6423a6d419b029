"""Chooses each operation's kernel: the first candidate that runs here and passes its check."""

import functools
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from mmbatch.models.hardware import Placement
from mmbatch.models.kernels import candidates
from mmbatch.models.kernels.attention import EncoderAttention
from mmbatch.models.kernels.candidates import Operation
from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.paged import PagedStep
from mmbatch.models.kernels.rowwise import Rowwise
from mmbatch.models.kernels.self_check import agrees

KernelT = TypeVar("KernelT")

_in_use: set[tuple[str, str]] = set()


def make_linear(
    weight: Tensor, bias: Tensor | None, *, many_rows: bool = False, int8: bool = False
) -> Linear:
    """`many_rows` promises hundreds of rows a call."""
    operation = candidates.LINEAR_MANY_ROWS if many_rows else candidates.LINEAR_FEW_ROWS
    if int8:
        operation = (
            candidates.LINEAR_INT8_MANY_ROWS if many_rows else candidates.LINEAR_INT8_FEW_ROWS
        )
    kernel = choose(operation, Placement(weight.device, weight.dtype), weight)
    return kernel(weight, bias)


def make_encoder_attention(placement: Placement, head_size: int) -> EncoderAttention:
    operation = candidates.ENCODER_ATTENTION
    if placement.int8:
        operation = candidates.ENCODER_ATTENTION_UNDER_INT8
    kernel = choose(operation, placement, head_size, (head_size,))
    return kernel()


def make_rowwise(placement: Placement) -> Rowwise:
    kernel = choose(candidates.ROWWISE, placement)
    return kernel()


def choose_paged_attention(
    placement: Placement, block_tokens: int, heads: int, kv_heads: int, head_size: int
) -> type[PagedStep]:
    sizes = (block_tokens, heads, kv_heads, head_size)
    kernel = choose(candidates.PAGED_ATTENTION, placement, head_size, sizes)
    return kernel.for_group(heads // kv_heads)


def choose(
    operation: Operation[KernelT],
    placement: Placement,
    subject: Tensor | int | None = None,
    sizes: tuple[int, ...] = (),
) -> type[KernelT]:
    """A candidate's `fits` is given `subject`, and the operation's trial is given `sizes`."""
    chosen = operation.portable
    for candidate in operation.candidates:
        if not candidate.runs_on(placement):
            continue
        if candidate.fits and not candidate.fits(subject):
            continue
        kernels: tuple[type, type] = (candidate.kernel, operation.portable.kernel)
        if passes_check(operation.trial, *kernels, placement, sizes):
            chosen = candidate
            break
    note_in_use(operation.name, chosen.name)
    return chosen.kernel


@functools.cache
def passes_check(
    trial: Callable[..., Tensor],
    kernel: type,
    portable: type,
    placement: Placement,
    sizes: tuple[int, ...],
) -> bool:
    """The verdict is remembered, so a wrong kernel warns once."""
    expected = trial(portable, placement, *sizes)
    return agrees(kernel.__name__, lambda: trial(kernel, placement, *sizes), expected)


def note_in_use(operation: str, kernel: str) -> None:
    _in_use.add((operation, kernel))


def kernels_in_use() -> dict[str, list[str]]:
    """For each operation, the sorted names of the kernels that this process has chosen."""
    by_operation: dict[str, list[str]] = {}
    for operation, kernel in sorted(_in_use):
        by_operation.setdefault(operation, []).append(kernel)
    return by_operation


def forget_kernels_in_use() -> None:
    """Start the record anew, so that an earlier run in this process is not counted."""
    _in_use.clear()
