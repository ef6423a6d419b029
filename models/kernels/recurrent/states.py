"""What recurrent layers remember of a sequence, and the stretches of tokens that change it."""

from typing import NamedTuple

import torch

from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.layout import Ints

START_SLOT = 0  # the state before any token; it is never written
SPARE_SLOT = 1  # takes the states that nobody needs; it is never read
FIXED_SLOTS = 2


class StateShape(NamedTuple):
    layers: int
    heads: int
    key_heads: int  # each serves several neighbouring heads
    key_size: int
    value_size: int
    tail_tokens: int  # how far the convolution looks back

    @property
    def channels(self) -> int:
        """Of a token's queries, keys and values, side by side."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    def slot_bytes(self, dtype: torch.dtype) -> int:
        matrices = self.heads * self.key_size * self.value_size * torch.float32.itemsize
        return self.layers * (matrices + self.tail_tokens * self.channels * dtype.itemsize)


class Segment(NamedTuple):
    """Tokens that begin with the state in one slot, and leave theirs in another, or the same.

    One without tokens copies the state.
    """

    start: int
    stop: int
    source: int
    target: int
    horizons: Ints | None = None  # in a tree: for each token, the first that no longer sees it

    @property
    def length(self) -> int:
        return self.stop - self.start

    def shifted(self, by: int) -> "Segment":
        return self._replace(start=self.start + by, stop=self.stop + by)


class StateCache:
    """By layer and slot: a matrix for each head, and the convolution's last inputs."""

    def __init__(self, slots: int, shape: StateShape, placement: Placement) -> None:
        self.shape = shape
        # Left empty, a slot costs no memory until it is used.
        self.matrices = torch.empty(
            (shape.layers, slots, shape.heads, shape.key_size, shape.value_size),
            device=placement.device,
            dtype=torch.float32,
        )
        self.tails = torch.empty(
            (shape.layers, slots, shape.tail_tokens, shape.channels),
            device=placement.device,
            dtype=placement.dtype,
        )
        self.matrices.select(1, START_SLOT).zero_()
        self.tails.select(1, START_SLOT).zero_()
