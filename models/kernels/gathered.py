"""The portable attention over the paged cache: it gathers each context, and calls torch's."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.inputs.layout import Ints
from mmbatch.models.kernels.paged import AttentionForm, KVCache, PagedIndex, PagedStep

GROUP_TOKENS = {"cpu": 4096, "cuda": 1 << 17}  # on a CPU, a group's KV should stay in its cache
QUERIES_AT_ONCE = 512  # a long chunk attends in pieces, which skip most of what the mask hides


class _Piece(NamedTuple):
    length: int
    context: int  # how many keys it may see
    first_key: int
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
        self._groups: dict[AttentionForm, list[_Group]] = {}

    def attend(self, stored: Tensor, queries: Tensor, form: AttentionForm) -> Tensor:
        result = queries.new_empty(queries.shape)
        for group in self._groups_of(form):
            count, _, length, context = group.mask.shape
            gathered = stored.index_select(0, group.slots).unflatten(0, (count, context))
            keys, values = gathered.permute(2, 0, 3, 1, 4)
            asking = queries.index_select(0, group.rows)
            if length == 1:
                # Heads that share a KV head become its queries, so that it is read once.
                asking = asking.view(count, keys.shape[1], -1, keys.shape[3])
                attended = _attend(asking, keys, values, group.mask, form)
            else:
                asking = asking.unflatten(0, (count, length)).transpose(1, 2)
                attended = _attend(asking, keys, values, group.mask, form).transpose(1, 2)
            result.index_copy_(0, group.rows, attended.reshape(-1, *queries.shape[1:]))
        return result

    def _groups_of(self, form: AttentionForm) -> list[_Group]:
        masking = AttentionForm(window=form.window, sees_spans=form.sees_spans)
        if masking not in self._groups:
            first, last = self.index.key_range(masking)
            most_tokens = GROUP_TOKENS.get(self.cache.layers.device.type, 4096)
            similar = _similar_pieces(_pieces(self.index, first, last), most_tokens)
            self._groups[masking] = [self._group(pieces, first, last) for pieces in similar]
        return self._groups[masking]

    def _group(self, pieces: list[_Piece], first: Ints, last: Ints) -> _Group:
        _, contexts, first_keys, chunks, first_rows = np.array(pieces).T[..., None]
        rows = first_rows + np.arange(pieces[0].length)
        positions = first_keys + np.arange(pieces[0].context)
        keys = self.on_device(positions)[:, None]
        first_seen, last_seen = self.on_device(np.stack([first[rows], last[rows]]))[..., None]
        unseen = (keys < first_seen) | (keys > last_seen)
        for place, piece in enumerate(pieces):
            horizons = self.index.chunks[piece.chunk].horizons
            if horizons is not None:
                ends = self.on_device(horizons.take(positions[place], mode="clip"))
                unseen[place] |= ends <= last_seen[place]
        mask = self.cache.layers.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)
        slots = self.index.slots(chunks, np.minimum(positions, first_keys + contexts - 1))
        return _Group(self.on_device(rows.ravel()), self.on_device(slots.ravel()), mask[:, None])


def _attend(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, form: AttentionForm
) -> Tensor:
    group = queries.shape[1] // keys.shape[1]
    if form.soft_cap is None:
        return F.scaled_dot_product_attention(
            queries, keys, values, mask, scale=form.scale, enable_gqa=group > 1
        )
    scale = form.scale or queries.shape[-1] ** -0.5
    scores = (queries @ keys.repeat_interleave(group, 1).mT).float() * scale
    scores = form.soft_cap * torch.tanh(scores / form.soft_cap) + mask
    return scores.softmax(-1).to(values.dtype) @ values.repeat_interleave(group, 1)


def _pieces(index: PagedIndex, first: Ints, last: Ints) -> Iterator[_Piece]:
    for number, (start, stop) in enumerate(pairwise(index.first_rows.tolist())):
        for first_row in range(start, stop, QUERIES_AT_ONCE):
            rows = slice(first_row, min(first_row + QUERIES_AT_ONCE, stop))
            first_key = int(first[rows].min())
            context = int(last[rows].max()) + 1 - first_key
            yield _Piece(rows.stop - first_row, context, first_key, number, first_row)


def _similar_pieces(pieces: Iterator[_Piece], most_tokens: int) -> Iterator[list[_Piece]]:
    """Groups, longest context first, that waste little on padding."""
    group: list[_Piece] = []
    for piece in sorted(pieces, reverse=True):
        if group:
            longest = group[0]
            too_large = longest.context * (len(group) + 1) > most_tokens
            too_padded = piece.context * 1.25 + 32 < longest.context
            if too_large or too_padded or piece.length != longest.length:
                yield group
                group = []
        group.append(piece)
    yield group
