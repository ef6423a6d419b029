"""Decode steps as CUDA graphs, so that a step is one launch in place of hundreds."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmbatch.models.kernels.selection import note_in_use
from mmbatch.models.kernels.self_check import agrees
from mmbatch.models.nn.packed import Batch, PackedDecoder

MOST_GRAPHS = 128


class _Graph(NamedTuple):
    batch: Batch  # whose tensors it reads
    replay: Callable[[], Tensor]


class DecodeGraphs:
    """One for each shape of step, captured when that first comes, and checked against that step."""

    def __init__(self, decoder: PackedDecoder) -> None:
        self.enabled = True
        self._decoder = decoder
        self._pool: list[Any] = []
        self._graphs: dict[tuple[Any, ...], _Graph] = {}

    @staticmethod
    def padded_rows(rows: int) -> int:
        """Few sizes, so that few graphs serve all steps."""
        if rows <= 32:
            return 1 << (rows - 1).bit_length()
        return math.ceil(rows / 32) * 32

    def __call__(self, batch: Batch) -> Tensor:
        """The logits, which hold until the next call."""
        inputs = _inputs(batch)
        shape = (*sorted(batch.adapters), *(tensor.shape for tensor in inputs))
        graph = self._graphs.get(shape)
        if graph:
            torch._foreach_copy_(_inputs(graph.batch), inputs)
            return graph.replay()
        if len(self._graphs) >= MOST_GRAPHS:
            return self._decoder(batch)

        def capture_and_replay() -> Tensor:
            replay = capture(lambda: self._decoder(batch), logits.device, self._pool)
            self._graphs[shape] = _Graph(batch, replay)
            return replay()

        # A step that runs again writes the same KV again, but it would advance a state further.
        with batch.recurrence.rehearsal() if batch.recurrence else nullcontext():
            logits = self._decoder(batch)
            is_right = agrees("A CUDA graph", capture_and_replay, logits)
        if is_right:
            note_in_use("decode_step", "cuda_graphs")
            return self._graphs[shape].replay() if batch.recurrence else logits
        self.enabled = False
        self._graphs = {}
        return self._decoder(batch)  # the graph may have written wrong KV


def capture(
    compute: Callable[[], Tensor], device: torch.device, pool: list[Any]
) -> Callable[[], Tensor]:
    """All graphs share the memory of `pool`, which the first one fills in."""
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        shared_pool = pool[0] if pool else None
        # The worker's other threads may use CUDA meanwhile.
        with torch.cuda.graph(graph, shared_pool, capture_error_mode="thread_local"):
            result = compute()
    pool[:] = [graph.pool()]

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def _inputs(batch: Batch) -> list[Tensor]:
    masks = [batch.adapters[name] for name in sorted(batch.adapters)]
    indices = batch.attention.graph_inputs()
    slots = batch.recurrence.graph_inputs() if batch.recurrence else []
    return [batch.token_ids, batch.positions, batch.regimes, *indices, *slots, *masks]
