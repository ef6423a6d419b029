"""FlashAttention over the paged cache, for a whole packed batch in one call."""

from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.kernels.paged import KVCache, PagedIndex, PagedStep

PAGE_TOKENS = 256  # its pages are a multiple of this


def has_varlen(dtype: torch.dtype) -> bool:
    return find_spec("torch.nn.attention.varlen") is not None


class FlashAttention(PagedStep):
    """A decode step's shapes depend only on its rows and on `longest`, as a graph needs."""

    def __init__(self, cache: KVCache, index: PagedIndex) -> None:
        super().__init__(cache, index)
        pages = 1 << (index.block_table.shape[1] - 1).bit_length()
        self.longest = pages * cache.block_tokens
        table = np.pad(index.block_table, [(0, 0), (0, pages - index.block_table.shape[1])])
        key_bounds = np.append(0, index.stops.cumsum())
        arrays = [index.first_rows, key_bounds, index.stops, table.ravel()]
        # One tensor, so that one transfer uploads them and one copy updates a graph.
        self.indices = self.on_device(np.concatenate(arrays).astype(np.int32))
        views = self.indices.split([len(array) for array in arrays])
        self._query_bounds, self._key_bounds, self._context_lengths, flat_table = views
        self._table = flat_table.view(table.shape)
        self._most_queries = int(index.lengths.max())

    def attend(self, stored: Tensor, queries: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        keys, values = stored.unflatten(0, (-1, self.cache.block_tokens)).unbind(2)
        attended = varlen_attn(
            queries,
            keys,
            values,
            self._query_bounds,
            self._key_bounds,
            max_q=self._most_queries,
            max_k=self.longest,
            window_size=(-1, 0),  # causal, with a chunk's last query at its context's end
            enable_gqa=True,
            seqused_k=self._context_lengths,
            block_table=self._table,
        )
        assert isinstance(attended, Tensor)
        return attended
