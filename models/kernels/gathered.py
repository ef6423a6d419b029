"""The portable attention over the paged cache: it gathers each context, and calls torch's."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.kernels.paged import KVCache, PagedIndex, PagedStep

GROUP_TOKENS = {"cpu": 4096, "cuda": 1 << 17}  # on a CPU, a group's KV should stay in its cache
QUERIES_AT_ONCE = 512  # a long chunk attends in pieces, which skip most of what the mask hides


class _Piece(NamedTuple):
    length: int
    stop: int
    chunk: int
    first_row: int


class _Group(NamedTuple):
    """Pieces of one length that attend in one call, padded to the longest context."""

    rows: Tensor  # [pieces * queries], in the packed batch
    slots: Tensor  # [pieces * context]
    mask: Tensor  # [pieces, 1, queries, context], added to the scores


class GatheredAttention(PagedStep):
    def __init__(self, cache: KVCache, index: PagedIndex) -> None:
        super().__init__(cache, index)
        most_tokens = GROUP_TOKENS.get(cache.layers.device.type, 4096)
        self._groups = list(map(self._group, _similar_pieces(index, most_tokens)))

    def attend(self, stored: Tensor, queries: Tensor) -> Tensor:
        result = queries.new_empty(queries.shape)
        for group in self._groups:
            count, _, length, context = group.mask.shape
            gathered = stored.index_select(0, group.slots).unflatten(0, (count, context))
            keys, values = gathered.permute(2, 0, 3, 1, 4)
            asking = queries.index_select(0, group.rows)
            if length == 1:
                # Heads that share a KV head become its queries, so that it is read once.
                asking = asking.view(count, keys.shape[1], -1, keys.shape[3])
                attended = F.scaled_dot_product_attention(asking, keys, values, group.mask)
            else:
                asking = asking.unflatten(0, (count, length)).transpose(1, 2)
                attended = F.scaled_dot_product_attention(
                    asking, keys, values, group.mask, enable_gqa=True
                ).transpose(1, 2)
            result.index_copy_(0, group.rows, attended.reshape(-1, *queries.shape[1:]))
        return result

    def _group(self, pieces: list[_Piece]) -> _Group:
        _, stops, chunks, first_rows = np.array(pieces).T[..., None]
        rows = first_rows + np.arange(pieces[0].length)
        context = np.arange(pieces[0].stop)
        asking = self.on_device(self.index.positions[rows])[..., None]
        unseen = self.on_device(context) > asking
        for place, piece in enumerate(pieces):
            horizons = self.index.chunks[piece.chunk].horizons
            if horizons is not None:
                ends = self.on_device(horizons.take(context, mode="clip"))
                unseen[place] |= ends <= asking[place]
        mask = self.cache.layers.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)
        slots = self.index.slots(chunks, np.minimum(context, stops - 1))
        return _Group(self.on_device(rows.ravel()), self.on_device(slots.ravel()), mask[:, None])


def _similar_pieces(index: PagedIndex, most_tokens: int) -> Iterator[list[_Piece]]:
    """Groups, longest context first, that waste little on padding."""
    pieces = []
    for number, chunk in enumerate(index.chunks):
        for start in range(chunk.start, chunk.stop, QUERIES_AT_ONCE):
            stop = min(start + QUERIES_AT_ONCE, chunk.stop)
            first_row = index.first_rows[number] + start - chunk.start
            pieces.append(_Piece(stop - start, stop, number, first_row))
    group: list[_Piece] = []
    for piece in sorted(pieces, reverse=True):
        if group:
            longest = group[0]
            too_large = longest.stop * (len(group) + 1) > most_tokens
            too_padded = piece.stop * 1.25 + 32 < longest.stop
            if too_large or too_padded or piece.length != longest.length:
                yield group
                group = []
        group.append(piece)
    yield group
