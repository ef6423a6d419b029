"""FlashAttention over the paged cache, for a whole packed batch in one call."""

import numpy as np
from torch import Tensor

from mmbatch.models.kernels.paged import KVCache, PagedIndex, PagedStep

PAGE_TOKENS = 256  # its pages are a multiple of this


class FlashAttention(PagedStep):
    """A decode step's shapes depend only on its rows and on `longest`, as a graph needs."""

    def __init__(self, cache: KVCache, index: PagedIndex) -> None:
        super().__init__(cache, index)
        pages = 1 << (index.block_table.shape[1] - 1).bit_length()
        self.longest = pages * cache.block_tokens
        table = np.pad(index.block_table, [(0, 0), (0, pages - index.block_table.shape[1])])
        counts = index.first_rows, np.append(0, index.stops.cumsum()), index.stops, table.ravel()
        self.indices = self.on_device(np.concatenate(counts).astype(np.int32))
        *self._bounds, self._used, flat = self.indices.split(list(map(len, counts)))
        self._table, self._most_queries = flat.view(table.shape), int(index.lengths.max())

    def attend(self, stored: Tensor, queries: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        keys, values = stored.unflatten(0, (-1, self.cache.block_tokens)).unbind(2)
        attended = varlen_attn(
            *(queries, keys, values, self._bounds[0], self._bounds[1]),
            max_q=self._most_queries,
            max_k=self.longest,
            window_size=(-1, 0),  # causal, with a chunk's last query at its context's end
            enable_gqa=True,
            seqused_k=self._used,
            block_table=self._table,
        )
        assert isinstance(attended, Tensor)
        return attended
