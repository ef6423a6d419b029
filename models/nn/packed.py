"""What the engine asks of a decoder: logits for a packed batch, over the paged KV cache."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.layout import Prompt
from mmbatch.models.kernels.paged import PagedStep
from mmbatch.models.kernels.recurrent.states import StateShape
from mmbatch.models.kernels.recurrent.step import RecurrentStep
from mmbatch.models.nn.lora import AdapterMasks


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, from many sequences, end to end."""

    token_ids: Tensor
    positions: Tensor  # [tokens, 3]
    regimes: Tensor
    adapters: AdapterMasks
    media_rows: Tensor  # the rows that take `media` in place of their token's embedding
    media: Tensor | None  # past the model's width, one more width for each deepstack layer
    logit_rows: Tensor
    attention: PagedStep
    recurrence: RecurrentStep | None = None  # for a decoder with a `state_shape`


class PackedDecoder(ABC):
    placement: Placement
    context_tokens: int
    vocabulary_size: int
    heads: int
    kv_shape: tuple[int, int, int]  # layers, KV heads, and the size of a head
    shortest_window: int | None = None  # of its sliding layers
    state_shape: StateShape | None = None  # of its recurrent layers, which have no KV
    suits_graphs: bool = True  # whether a decode step never waits for the device

    @abstractmethod
    def __call__(self, batch: Batch) -> Tensor:
        """Write the batch's KV and states, and return the logits of its `logit_rows`."""

    def regime(self, sequence_length: int) -> int:
        """Sequences of different regimes rotate their positions differently, so share no KV."""
        return 0

    def spans(self, prompt: Prompt) -> tuple[range, ...]:
        """The stretches of a prompt whose tokens all see each other, in order."""
        return ()
