"""Hands tensors to the compiled kernels."""

import ctypes
from typing import Any

import numpy as np
import torch

from mmbatch.models.kernels.native import build

TYPES = {torch.float32: 0, torch.bfloat16: 1}
INT8 = 2
PLAIN, GELU_TANH, GELU_ERF, ADDED = range(4)


def call(name: str, *arguments: Any) -> int:
    """Every argument is a word: a number, or a tensor's or an array's address. The last, which
    is added here, is the number of threads.
    """
    words = map(ctypes.c_int64, map(word, (*arguments, torch.get_num_threads())))
    return int(getattr(build.library(), name)(*words))


def word(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    if isinstance(value, np.ndarray):
        return int(value.ctypes.data)
    return int(value or 0)  # None is the null pointer
