"""Rotary positions."""

from typing import Any

import torch
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.hardware import Placement


class Rotation:
    """The rotation of each token in one step."""

    def __init__(self, cos: Tensor, sin: Tensor) -> None:
        self._cos = torch.cat([cos, cos], -1)[:, None]
        self._sin = torch.cat([-sin, sin], -1)[:, None]

    def apply_(self, heads: Tensor) -> None:
        """Rotate [tokens, heads, size] in place."""
        swapped = heads.roll(heads.shape[-1] // 2, -1)
        heads.mul_(self._cos).addcmul_(swapped, self._sin)


class Rope:
    def __init__(self, config: Any, head_size: int, placement: Placement) -> None:
        parameters = config.rope_parameters
        if parameters["rope_type"] != "default":
            raise JobError(f"The model's RoPE type {parameters['rope_type']} is not supported.")
        exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
        self._frequencies: Tensor = (1.0 / parameters["rope_theta"] ** exponents).to(
            placement.device
        )
        self._dtype = placement.dtype

    def __call__(self, positions: Tensor) -> Rotation:
        angles = positions[:, None].float() * self._frequencies
        return Rotation(angles.cos().to(self._dtype), angles.sin().to(self._dtype))
