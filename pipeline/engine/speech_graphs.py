"""Whisper's decode steps as CUDA graphs, so that a step is one launch in place of hundreds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.hardware import Placement, to_device
from mmbatch.models.kernels.gpu.launching import power_of_two
from mmbatch.models.kernels.native.build import wants_portable
from mmbatch.models.kernels.selection import note_in_use
from mmbatch.models.kernels.self_check import agrees
from mmbatch.models.nn.whisper.decoder import SpeechDecoder
from mmbatch.models.nn.whisper.memory import FixedMemory, Slots
from mmbatch.pipeline.engine import graphs

LEAST_TOKENS = 64  # that a graph attends to


def suits_graphs(placement: Placement) -> bool:
    return placement.device.type == "cuda" and not wants_portable()


class SpeechGraphs:
    """`begin` and `advance`, like the decoder's own.

    There is a graph for each power of two of the windows and of the tokens. It is captured when
    its shape first comes, and checked against that step. A window that has ended stays in its
    slot until the others fit a smaller graph.
    """

    def __init__(self, decoder: SpeechDecoder, most_windows: int) -> None:
        self._decoder = decoder
        self._most_windows = most_windows
        self.replays = 0
        self._enabled = True
        self._pool: list[Any] = []
        self._replays: dict[tuple[int, int], Callable[[], Tensor]] = {}
        self._slots: Slots | None = None
        device = decoder.placement.device
        # The step's position, and then each slot's token.
        self._inputs = torch.zeros(1 + most_windows, dtype=torch.int64, device=device)
        self._taken = np.arange(0)  # the slot of each window that is left
        self._position = 0

    def begin(
        self, windows: Tensor, start_tokens: list[list[int]], glossary: Sequence[int] = ()
    ) -> tuple[Tensor, list[float]]:
        first_step = self._decoder.begin(windows, start_tokens, glossary)
        begun = self._decoder.hand_over()
        rows = self._padded_rows(len(windows))
        if self._slots is None or self._slots.count < rows:
            self._replays = {}  # they read the old slots, which must go before the new ones come
            self._pool = []
            self._slots = None
            self._slots = Slots(begun, rows, self._decoder.context_tokens)
        self._slots.fill(begun)
        self._taken = np.arange(len(windows))
        self._position = begun.tokens
        return first_step

    def advance(self, kept: list[int], tokens: list[int]) -> Tensor:
        assert self._slots is not None
        device = self._decoder.placement.device
        rows = self._padded_rows(len(kept))
        self._taken = self._taken[kept]
        self._gather_into(self._slots, rows)
        inputs = np.zeros(1 + self._most_windows, np.int64)
        inputs[0] = self._position
        inputs[1 + self._taken] = tokens
        self._inputs.copy_(to_device(inputs, device))
        self._position += 1
        most_tokens = max(LEAST_TOKENS, power_of_two(self._position))
        logits = self._step(self._slots, rows, min(most_tokens, self._decoder.context_tokens))
        return self._decoder.suppress(logits.index_select(0, to_device(self._taken.copy(), device)))

    def _padded_rows(self, windows: int) -> int:
        return min(power_of_two(windows), self._most_windows)

    def _gather_into(self, slots: Slots, rows: int) -> None:
        """Windows beyond the first `rows` slots move to free ones among those."""
        is_beyond = self._taken >= rows
        if not is_beyond.any():
            return
        sources = self._taken[is_beyond]
        targets = np.setdiff1d(np.arange(rows), self._taken)[: len(sources)]
        device = self._decoder.placement.device
        slots.move(to_device(sources, device), to_device(targets, device), self._position)
        self._taken[is_beyond] = targets

    def _step(self, slots: Slots, rows: int, most_tokens: int) -> Tensor:
        """The logits of the first `rows` slots, which hold until the next call."""
        shape = (rows, most_tokens)
        if shape in self._replays:
            self.replays += 1
            return self._replays[shape]()
        decoder = self._decoder
        position = self._inputs.narrow(0, 0, 1)
        token_ids = self._inputs.narrow(0, 1, rows).unsqueeze(1)

        def compute() -> Tensor:
            memory = FixedMemory(slots, rows, most_tokens, position)
            return decoder.logits(token_ids, position, memory)

        def capture_and_replay() -> Tensor:
            self._replays[shape] = graphs.capture(compute, position.device, self._pool)
            return graphs.finite(self._replays[shape]())

        # A step may run twice: it writes the same KV again.
        logits = compute()
        if not self._enabled:
            return logits
        if agrees("A CUDA graph", capture_and_replay, graphs.finite(logits)):
            note_in_use("decode_step", "cuda_graphs")
            return logits
        self._enabled = False
        self._replays = {}
        return compute()  # the graph may have written wrong KV
