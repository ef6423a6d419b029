"""A decoder's attention to its encoder's output, with the key and value weights moved to the
queries' side. So no window is projected, no keys are kept, and a step reads half as much.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.hardware import Placement
from mmbatch.models.kernels.candidates import COMPILED_TYPES, Candidate, Operation
from mmbatch.models.kernels.native.calls import TYPES, call
from mmbatch.models.kernels.selection import choose
from mmbatch.models.kernels.trials import Noise

WIDTH_STEP = 64  # the most features that the compiled kernel takes at once


class CrossAttention:
    """The portable one."""

    def __init__(self, key: Tensor, value: Tensor, value_bias: Tensor) -> None:
        """The weights are [heads, head size, features]. A key's bias would change no result."""
        self._key = key.contiguous()
        self._value = value.contiguous()
        self._value_bias = value_bias.contiguous()

    def __call__(self, queries: Tensor, encodings: Tensor, padding: Tensor | None = None) -> Tensor:
        """`queries` and the result are [windows * tokens, features].

        `encodings` is [windows, positions, features]. `padding` is added to each position's scores.
        """
        heads, size, width = self._key.shape
        by_head = queries.view(-1, heads, size).transpose(0, 1) * size**-0.5
        wide = (by_head @ self._key).transpose(0, 1).reshape(len(encodings), -1, width)
        if padding is None:
            one_head = encodings.unsqueeze(1)
            heard = F.scaled_dot_product_attention(wide.unsqueeze(1), one_head, one_head, scale=1)
        else:  # for a GPU's graphs: its fused attention is slow on heads as wide as the model
            heard = torch.bmm(torch.baddbmm(padding, wide, encodings.mT).softmax(-1), encodings)
        values: Tensor = heard.reshape(-1, heads, width).transpose(0, 1) @ self._value.mT
        return values.transpose(0, 1).flatten(1) + self._value_bias


class CompiledCrossAttention(CrossAttention):
    """It reads each encoding once for both products and all heads."""

    def __call__(self, queries: Tensor, encodings: Tensor, padding: Tensor | None = None) -> Tensor:
        heads, _, width = self._key.shape
        windows, positions, features = encodings.shape
        tokens = len(queries) // windows
        fits = queries.shape == (windows * tokens, width) and features == width
        if (
            padding is not None
            or not fits
            or not queries.dtype == encodings.dtype == self._key.dtype
        ):
            return super().__call__(queries, encodings, padding)
        out = queries.new_empty(queries.shape)
        wide = queries.new_empty(len(queries), heads, width)
        results = torch.empty(len(queries), heads, call("cross_result_size", width))
        inputs = (queries.contiguous(), encodings.contiguous())
        weights = (self._key, self._value, self._value_bias)
        sizes = (windows, tokens, positions, heads, width)
        call("cross_attend", *inputs, *weights, out, wide, results, *sizes, TYPES[queries.dtype])
        return out


def make_cross_attention(key: Tensor, value: Tensor, value_bias: Tensor) -> CrossAttention:
    kernel = choose(CROSS_ATTENTION, Placement(key.device, key.dtype), key)
    return kernel(key, value, value_bias)


def _trial(kernel: type[CrossAttention], placement: Placement) -> Tensor:
    drawn = Noise(placement)
    attention = kernel(drawn(4, 32, 128) / 8, drawn(4, 32, 128) / 8, drawn(128) / 8)
    return attention(drawn(4, 128), drawn(2, 301, 128))


def _suits_compiled(key: Tensor) -> bool:
    heads, _, width = key.shape
    return heads % 2 == 0 and width % WIDTH_STEP == 0


CROSS_ATTENTION: Operation[CrossAttention] = Operation(
    "cross_attention",
    _trial,
    (
        Candidate(
            "compiled",
            CompiledCrossAttention,
            "cpu",
            COMPILED_TYPES,
            needs_compiler=True,
            fits=_suits_compiled,
        ),
    ),
    Candidate("torch", CrossAttention, is_portable=True),
)
