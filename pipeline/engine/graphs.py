"""Steps as CUDA graphs, so that a step is one launch in place of hundreds."""

import functools
from bisect import bisect_left
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmbatch.models.kernels.gpu.launching import power_of_two
from mmbatch.models.kernels.selection import note_in_use
from mmbatch.models.kernels.self_check import agrees
from mmbatch.models.nn.packed import Batch, PackedDecoder

MOST_GRAPHS = 128
FREE_PADDING = 256  # idle tokens that cost less than launching a step's kernels one by one


class _Graph(NamedTuple):
    batch: Batch  # whose tensors it reads
    replay: Callable[[], Tensor]


class StepGraphs:
    """One for each shape of step, captured when that first comes, and checked against that step.

    Idle tokens pad a step to one of a few sizes. It may hold prefills as well as decoding rows.
    """

    def __init__(self, decoder: PackedDecoder, most_tokens: int) -> None:
        self.enabled = True
        self.replays = 0
        self.takes_prefills = decoder.state_shape is None
        self.most_tokens = most_tokens
        self._decoder = decoder
        self._sizes = graph_sizes(most_tokens)
        self._pool: list[Any] = []
        self._graphs: dict[tuple[Any, ...], _Graph] = {}
        # All graphs share these, which would otherwise be most of their memory.
        self._media: dict[int, Tensor] = {}  # by width
        self._logits: dict[int, Tensor] = {}  # by the power of two that holds their rows

    def size_for(self, tokens: int) -> int | None:
        """None for a step that no graph holds, or so large that padding would cost more."""
        if tokens > self.most_tokens:
            return None
        size = self._sizes[bisect_left(self._sizes, tokens)]
        return size if size - tokens <= max(FREE_PADDING, tokens // 8) else None

    def good_budgets(self) -> list[int]:
        """Numbers of tokens that fill a large graph, but for the idle one that media needs."""
        return [size - 1 for size in self._sizes if size > FREE_PADDING]

    def padded_media(self, pieces: list[Tensor], tokens: int) -> Tensor:
        """The pieces end to end, and then rows of no meaning."""
        width = pieces[0].shape[1]
        if width not in self._media:
            self._media[width] = pieces[0].new_zeros(self.most_tokens, width)
        torch.cat(pieces, out=self._media[width].narrow(0, 0, sum(map(len, pieces))))
        return self._media[width].narrow(0, 0, tokens)

    def __call__(self, batch: Batch) -> Tensor:
        """The logits, which hold until the next call."""
        inputs = _inputs(batch)
        media_width = 0 if batch.media is None else batch.media.shape[1]
        shape = (media_width, *sorted(batch.adapters), *(tensor.shape for tensor in inputs))
        graph = self._graphs.get(shape)
        if graph:
            torch._foreach_copy_(_inputs(graph.batch), inputs)
            self.replays += 1
            return graph.replay()
        if len(self._graphs) >= MOST_GRAPHS:
            return self._decoder(batch)

        def capture_and_replay() -> Tensor:
            shared = self._shared_logits(logits)
            replay = capture(lambda: shared.copy_(self._decoder(batch)), shared.device, self._pool)
            self._graphs[shape] = _Graph(batch, replay)
            return finite(replay())

        # A step that runs again writes the same KV again, but it would advance a state further.
        with batch.recurrence.rehearsal() if batch.recurrence else nullcontext():
            logits = self._decoder(batch)
            is_right = agrees("A CUDA graph", capture_and_replay, finite(logits))
        if is_right:
            note_in_use("decode_step", "cuda_graphs")
            return self._graphs[shape].replay() if batch.recurrence else logits
        self.enabled = False
        self._graphs = {}
        return self._decoder(batch)  # the graph may have written wrong KV

    def _shared_logits(self, like: Tensor) -> Tensor:
        rows = power_of_two(len(like))
        if rows not in self._logits:
            self._logits[rows] = like.new_empty(rows, like.shape[1])
        return self._logits[rows].narrow(0, 0, len(like))


def graph_sizes(most_tokens: int) -> list[int]:
    """Powers of two up to 32, then in steps of 32, and from 256 on four for each doubling."""
    sizes = [1]
    while sizes[-1] < most_tokens:
        size = sizes[-1]
        sizes.append(size + min(size, max(32, power_of_two(size + 1) // 8)))
    sizes[-1] = most_tokens
    return sizes


def padded_logit_rows(rows: int, tokens: int) -> int:
    return min(power_of_two(max(rows, 1)), tokens)


def finite(logits: Tensor) -> Tensor:
    """A row whose numbers overflow says nothing about a graph."""
    return logits.nan_to_num(1, 1, 1)  # not zero: the check divides by the largest


def capture(
    compute: Callable[[], Tensor], device: torch.device, pool: list[Any]
) -> Callable[[], Tensor]:
    """All graphs share the memory of `pool`, which the first one fills in.

    `torch.cuda.graph` would empty the allocators' caches each time, while the GPU waits.
    """
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        if not pool:
            torch.cuda.empty_cache()
        with torch.cuda.stream(_capture_stream(device)):
            # The worker's other threads may use CUDA meanwhile.
            graph.capture_begin(pool[0] if pool else None, capture_error_mode="thread_local")
            try:
                result = compute()
            finally:
                graph.capture_end()
    pool[:] = [graph.pool()]

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _inputs(batch: Batch) -> list[Tensor]:
    masks = [batch.adapters[name] for name in sorted(batch.adapters)]
    indices = batch.attention.graph_inputs()
    slots = batch.recurrence.graph_inputs() if batch.recurrence else []
    rows = [batch.logit_rows] if batch.media is None else [batch.logit_rows, batch.media_rows]
    return [batch.token_ids, batch.positions, batch.regimes, *rows, *indices, *slots, *masks]
