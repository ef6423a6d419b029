"""What the callers of Triton kernels share. It does not import Triton."""

import importlib.util
from typing import Any

import torch
from torch import Tensor


def has_triton(dtype: torch.dtype) -> bool:
    return importlib.util.find_spec("triton") is not None


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *others: Any, **named: Any) -> None:
    """On the device of `first`. Triton itself would take that of the calling thread."""
    with torch.cuda.device_of(first):
        kernel[grid](first, *others, **named)


def power_of_two(least: int) -> int:
    """Each side of a block in Triton is one."""
    return 1 << max(least - 1, 0).bit_length()


def with_dense_rows(x: Tensor) -> Tensor:
    """The kernels take any stride but the last."""
    return x if x.stride(-1) == 1 else x.contiguous()
