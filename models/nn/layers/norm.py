"""RMS norms, whose weights are stored around one or around zero."""

from typing import Any

import torch
from torch import Tensor

from mmbatch.models.hardware import Placement
from mmbatch.models.kernels.rowwise import Rotation
from mmbatch.models.kernels.selection import make_rowwise

QWEN3_5_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")


class Norm:
    def __init__(self, config: Any, weight: Tensor) -> None:
        """`weight` is [features], or [heads, features] for a norm of each head."""
        self._steps = make_rowwise(Placement(weight.device, weight.dtype))
        self._epsilon = config.rms_norm_eps
        self._weight = weight
        self._is_zero_centred = config.model_type in QWEN3_5_TYPES
        # In 16 bits, adding the one would round away most of a small weight.
        if self._is_zero_centred and weight.dtype == torch.float32:
            self._weight = weight + 1
            self._is_zero_centred = False

    def __call__(self, x: Tensor) -> Tensor:
        if self._weight.ndim == 1 and not self._is_zero_centred:
            return self._steps.normalise(x, self._weight, self._epsilon)
        normed = self._steps.normalise(x, None, self._epsilon)
        if self._is_zero_centred:
            return torch.addcmul(normed, normed, self._weight)
        return normed * self._weight

    def apply_and_rotate_(self, heads: Tensor, rotation: Rotation) -> None:
        """In place, on [tokens, heads, size]."""
        if self._is_zero_centred:
            self._steps.rotate_(heads.copy_(self(heads)), rotation)
        else:
            self._steps.normalise_and_rotate_(heads, self._weight, self._epsilon, rotation)
