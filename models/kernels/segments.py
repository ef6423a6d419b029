"""An encoder's attention over a pack, whose rows are segments of any lengths, end to end."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import varlen

from mmbatch.models.hardware import Placement, to_device
from mmbatch.models.inputs.layout import Ints
from mmbatch.models.kernels.attention import EncoderAttention
from mmbatch.models.kernels.candidates import Candidate, Operation
from mmbatch.models.kernels.selection import choose, make_encoder_attention


class Segments(NamedTuple):
    """Each row attends to the first `seen` rows of its own segment."""

    lengths: Ints
    seen: Ints

    @classmethod
    def whole(cls, lengths: Ints) -> "Segments":
        return cls(lengths, lengths)


class SegmentAttention(ABC):
    """Built once for a pack, and called by each layer."""

    def __init__(self, tiled: EncoderAttention, device: torch.device, segments: Segments) -> None:
        """`tiled` is this hardware's kernel for segments of one length."""
        self._tiled = tiled

    @abstractmethod
    def __call__(self, qkv: Tensor) -> Tensor:
        """[rows, 3, heads, head size] to [rows, features]."""


class _Group(NamedTuple):
    rows: Tensor
    length: int
    seen: int


class GroupedAttention(SegmentAttention):
    """The portable kernel: one call for all segments of the same shape. Nothing is padded."""

    def __init__(self, tiled: EncoderAttention, device: torch.device, segments: Segments) -> None:
        super().__init__(tiled, device, segments)
        starts = _bounds(segments.lengths)[:-1]
        self._groups = []
        for length, seen in np.unique(np.stack(segments, 1), axis=0):
            is_member = (segments.lengths == length) & (segments.seen == seen)
            rows = (starts[is_member, None] + np.arange(length)).ravel()
            self._groups.append(_Group(to_device(rows, device), int(length), int(seen)))

    def __call__(self, qkv: Tensor) -> Tensor:
        if len(self._groups) == 1:
            return self._attend(qkv, self._groups[0])
        attended = qkv.new_empty(len(qkv), qkv.shape[2] * qkv.shape[3])
        for group in self._groups:
            members = qkv.index_select(0, group.rows)
            attended.index_copy_(0, group.rows, self._attend(members, group))
        return attended

    def _attend(self, qkv: Tensor, group: _Group) -> Tensor:
        tiles = len(qkv) // group.length
        if group.seen == group.length:
            return self._tiled.in_tiles(qkv, tiles)
        # The tuned kernels take as many keys as queries.
        queries, keys, values = qkv.unflatten(0, (tiles, -1)).permute(2, 0, 3, 1, 4)
        keys, values = (x.narrow(2, 0, group.seen) for x in (keys, values))
        return EncoderAttention()(queries, keys, values).transpose(1, 2).reshape(len(qkv), -1)


class VarlenAttention(SegmentAttention):
    """torch's FlashAttention, in one call for the whole pack."""

    def __init__(self, tiled: EncoderAttention, device: torch.device, segments: Segments) -> None:
        super().__init__(tiled, device, segments)
        query_bounds = _bounds(segments.lengths)
        key_bounds = _bounds(segments.seen)
        self._bounds = [to_device(x.astype(np.int32), device) for x in (query_bounds, key_bounds)]
        self._longest = int(segments.lengths.max())
        self._key_rows = None
        if key_bounds[-1] < query_bounds[-1]:
            skipped = np.repeat((query_bounds - key_bounds)[:-1], segments.seen)
            self._key_rows = to_device(np.arange(key_bounds[-1]) + skipped, device)

    def __call__(self, qkv: Tensor) -> Tensor:
        seen = qkv if self._key_rows is None else qkv.index_select(0, self._key_rows)
        query_bounds, key_bounds = self._bounds
        # A window that hides nothing. Without one, torch 2.14 turns to cuDNN and its plans.
        window = (self._longest, self._longest)
        attended = varlen.varlen_attn(
            qkv.select(1, 0),
            seen.select(1, 1),
            seen.select(1, 2),
            query_bounds,
            key_bounds,
            self._longest,
            self._longest,
            window_size=window,
        )
        assert isinstance(attended, Tensor)
        return attended.flatten(1)


def _bounds(lengths: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(lengths)])


def _trial(kernel: type[SegmentAttention], placement: Placement, head_size: int) -> Tensor:
    """Segments longer and shorter than a kernel's blocks, without and with unseen rows."""
    lengths = np.array([4, 300, 64, 64, 1, 150])
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(int(lengths.sum()), 3, 2, head_size, generator=generator)
    qkv = qkv.to(placement.device, placement.dtype)
    cases = [Segments.whole(lengths), Segments(lengths, np.array([1, 270, 64, 49, 1, 150]))]
    return torch.cat([kernel(EncoderAttention(), placement.device, case)(qkv) for case in cases])


def _has_flash(dtype: torch.dtype) -> bool:
    """torch builds it for Ampere and later."""
    if not (torch.cuda.is_available() and torch.backends.cuda.is_flash_attention_available()):
        return False
    return torch.cuda.get_device_capability()[0] >= 8


VARLEN: Candidate[SegmentAttention] = Candidate(
    "varlen",
    VarlenAttention,
    "cuda",
    (torch.bfloat16, torch.float16),
    has_operator=_has_flash,
    fits=lambda head_size: head_size % 8 == 0 and head_size <= 256,
)
SEGMENT_ATTENTION: Operation[SegmentAttention] = Operation(
    "segment_attention", _trial, (VARLEN,), Candidate("grouped", GroupedAttention, is_portable=True)
)


def make_segment_attention(
    placement: Placement, head_size: int
) -> Callable[[Segments], SegmentAttention]:
    kernel = choose(SEGMENT_ATTENTION, placement, head_size, (head_size,))
    return partial(kernel, make_encoder_attention(placement, head_size), placement.device)
