"""Holds a fast path against the portable one, before it is trusted with a row."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from mmbatch.models.errors import cause_of
from mmbatch.models.hardware import is_out_of_memory

logger = logging.getLogger("mmbatch")


def agrees(name: str, fast: Callable[[], Tensor], expected: Tensor) -> bool:
    """Whether `fast` gives the portable result, up to rounding. It warns if not."""
    tolerance = 1e-3 if expected.dtype == torch.float32 else 0.05
    try:
        error = float((fast().float() - expected.float()).abs().max() / expected.abs().max())
        if error <= tolerance:
            return True
        cause = f"it is off by {error:.1%}"
    except Exception as failure:  # a faulty kernel may raise anything
        if is_out_of_memory(failure):
            raise
        cause = cause_of(failure)
    logger.warning("%s failed its check, so a slower path is used: %.300s", name, cause)
    return False
