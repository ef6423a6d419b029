"""Rotary positions: plain, scaled, partial, LongRoPE, and M-RoPE's three axes."""

from typing import Any

import torch
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.hardware import Placement
from mmbatch.models.kernels.rowwise import Rotation


class Rope:
    """LongRoPE has two regimes, and a sequence's length picks the one for all of its tokens."""

    def __init__(
        self, config: Any, head_size: int, placement: Placement, axes: list[int] | None = None
    ) -> None:
        """`axes` gives, for each frequency, the axis of the positions that it follows."""
        parameters = config.rope_parameters
        rope_type = parameters["rope_type"]
        self._switch: int | None = None  # the longest sequence of the first regime
        if rope_type == "longrope":
            self._switch = parameters["original_max_position_embeddings"]
        if rope_type == "default":
            width = int(head_size * parameters.get("partial_rotary_factor", 1.0))
            exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
            regimes = [(1.0 / parameters["rope_theta"] ** exponents, 1.0)]
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS  # slow

            if rope_type not in ROPE_INIT_FUNCTIONS:
                raise JobError(f"The model's RoPE type {rope_type} is not supported.")
            lengths = [None, self._switch + 1] if self._switch else [None]
            regimes = [ROPE_INIT_FUNCTIONS[rope_type](config, seq_len=length) for length in lengths]
        self._frequencies = torch.stack([regime[0] for regime in regimes]).to(placement.device)
        self._scale: float = regimes[0][1]
        self._axes = torch.tensor(axes or [0] * self._frequencies.shape[1]).to(placement.device)
        self._dtype = placement.dtype

    def regime(self, sequence_length: int) -> int:
        return int(self._switch is not None and sequence_length > self._switch)

    def __call__(self, positions: Tensor, regimes: Tensor) -> Rotation:
        """From positions of [tokens, 3], and each token's regime."""
        angles = positions[:, self._axes].float() * self._frequencies[regimes]
        cos = angles.cos() * self._scale
        sin = angles.sin() * self._scale
        return Rotation(cos.to(self._dtype), sin.to(self._dtype))
