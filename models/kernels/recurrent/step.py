"""One step of the recurrent layers: the convolution and the delta rule, group by group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.hardware import to_device
from mmbatch.models.kernels.recurrent.delta_rule import Tokens, by_blocks, one_token
from mmbatch.models.kernels.recurrent.groups import Group, in_groups, indices_of
from mmbatch.models.kernels.recurrent.states import SPARE_SLOT, Segment, StateCache

CPU_CACHE_BYTES = 4 << 20


class RecurrentStep:
    """Indices are worked out once, and serve every layer. It never waits for the device.

    Segments take effect in their order, so one can begin with a state that an earlier one of the
    same step leaves.
    """

    def __init__(self, cache: StateCache, segments: Sequence[Segment]) -> None:
        """`segments` count in rows of the packed batch, and hold each row once."""
        self._cache = cache
        groups = [indices_of(group, cache.shape.tail_tokens) for group in in_groups(segments)]
        flat = [array.ravel() for group in groups for array in group]
        self._indices = to_device(np.concatenate(flat), cache.tails.device)
        pieces = iter(self._indices.split(list(map(len, flat))))
        self._groups: list[Group[Tensor]] = [
            Group(*(next(pieces).view(array.shape) for array in group)) for group in groups
        ]

    def __call__(
        self, layer: int, inputs: Tensor, taps: Tensor, log_decays: Tensor, strengths: Tensor
    ) -> Tensor:
        """What each token reads from its state, as [tokens, heads, size] in float32.

        `inputs` is [tokens, channels], and `taps` is the convolution's [tail tokens + 1, channels].
        The other two are [tokens, heads].
        """
        shape = self._cache.shape
        matrices = self._cache.matrices[layer]
        tails = self._cache.tails[layer]
        results = log_decays.new_empty(len(inputs), shape.heads, shape.value_size)
        for group in self._groups:
            if not group.rows.numel():
                for stored in (matrices, tails):
                    stored.index_copy_(0, group.targets, stored.index_select(0, group.sources))
                continue
            lines = torch.cat([tails.index_select(0, group.sources), inputs[group.rows]], 1)
            tails.index_copy_(0, group.targets, lines.flatten(0, 1)[group.new_tails])
            is_real = group.is_real[..., None]
            tokens = Tokens(
                *self._heads(_convolved(lines, taps, group)),
                (log_decays[group.rows] * is_real).mT[..., None],
                (strengths[group.rows] * is_real).mT[..., None],
            )
            read = _advance(matrices, tokens, group).transpose(1, 2).flatten(0, 1)
            results.index_copy_(0, group.real_rows, read.index_select(0, group.real_places))
        return results

    def graph_inputs(self) -> list[Tensor]:
        """Decode steps of as many rows launch the same kernels, and differ only in these."""
        return [self._indices]

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Meanwhile, a decode step gives its results but advances no state."""
        (group,) = self._groups
        targets = group.targets.clone()
        group.targets.fill_(SPARE_SLOT)
        try:
            yield
        finally:
            group.targets.copy_(targets)

    def _heads(self, channels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each as [segments, heads, tokens, size]."""
        shape = self._cache.shape
        width = 2 * shape.key_heads * shape.key_size
        both = channels[..., :width].unflatten(2, (-1, 1, shape.key_size))
        both = both * both.square().sum(-1, keepdim=True).add_(1e-6).rsqrt_()
        both = both.expand(-1, -1, -1, shape.heads // shape.key_heads, -1)
        queries, keys = both.permute(0, 2, 3, 1, 4).flatten(1, 2).chunk(2, 1)
        values = channels[..., width:].unflatten(2, (shape.heads, -1)).transpose(1, 2)
        return queries * shape.key_size**-0.5, keys, values


def _convolved(lines: Tensor, taps: Tensor, group: Group[Tensor]) -> Tensor:
    """[segments, tokens, channels] in float32, after the activation."""
    width = group.rows.shape[1]
    if group.lineages.numel():
        earlier = list(lines.flatten(0, 1)[group.lineages])
    else:
        earlier = [lines[:, tap : tap + width] for tap in range(len(taps))]
    total = earlier[0] * taps[0]
    for tap in range(1, len(taps)):
        total.addcmul_(earlier[tap], taps[tap])
    return F.silu(total, inplace=True)


def _advance(matrices: Tensor, tokens: Tokens, group: Group[Tensor]) -> Tensor:
    segments, width = group.rows.shape
    ancestry = None
    if group.horizons.numel():
        places = torch.arange(width, device=matrices.device)
        ancestry = (places <= places[:, None]) & (places[:, None] < group.horizons[:, None])
    # The rule passes over a matrix several times, so a CPU takes as many as stay in its cache.
    at_once = max(CPU_CACHE_BYTES // matrices[0].nbytes, 1) if matrices.is_cpu else segments
    results = []
    for first in range(0, segments, at_once):
        some = slice(first, first + at_once)
        own = Tokens(*(part[some] for part in tokens))
        states = matrices.index_select(0, group.sources[some])
        if width == 1:
            results.append(one_token(own, states))
        else:
            results.append(by_blocks(own, states, None if ancestry is None else ancestry[some]))
        matrices.index_copy_(0, group.targets[some], states)
    return torch.cat(results) if len(results) > 1 else results[0]
