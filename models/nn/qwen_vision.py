"""The vision transformers of the Qwen-VL families, on tuned kernels and packs of frames.

Whatever follows from a frame's size is worked out on the host, so no layer waits for the device.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.hardware import to_device
from mmbatch.models.inputs.layout import Ints
from mmbatch.models.inputs.pixels import Pixels, unpack_pixels
from mmbatch.models.kernels.rowwise import Rotation
from mmbatch.models.kernels.segments import SegmentAttention, Segments, make_segment_attention
from mmbatch.models.kernels.selection import make_rowwise
from mmbatch.models.nn.encoder_layer import MLP, EncoderLayer, LayerNorm, Step, activation
from mmbatch.models.nn.weights import Weights

EPSILON = 1e-6
ALIGNMENT = 8  # of a layer's sides, for a GPU's fastest products and for its int8 ones


class Frame(NamedTuple):
    """An image, or one step of a video. Its sides are in patches."""

    pixels: Pixels  # a row for each patch, with those of one embedding side by side
    height: int
    width: int
    embeddings: int

    @property
    def patches(self) -> int:
        return self.height * self.width


class _Merger:
    """Makes one embedding of each square of neighbouring patches."""

    def __init__(self, norm: Step, weights: Weights, up: str, down: str) -> None:
        self._norm = norm
        self._up = weights.linear(up, many_rows=True)
        self._down = weights.linear(down, many_rows=True)

    def __call__(self, hidden: Tensor, embeddings: int) -> Tensor:
        squares = self._norm(hidden).view(embeddings, -1)
        return self._down(self._up.gelu(squares, exact=True))


class Qwen2Vision:
    """Patches attend to their whole frame, and are rotated by their row and column."""

    def __init__(self, config: Any, weights: Weights) -> None:
        rope = config.rope_parameters
        if rope["rope_type"] != "axial":
            raise JobError(f"The vision encoder's RoPE type {rope['rope_type']} is not supported.")
        self._config = config
        self._placement = weights.placement
        self._rowwise = make_rowwise(weights.placement)
        head_size = getattr(config, "embed_dim", config.hidden_size) // config.num_heads
        self._attention_over = make_segment_attention(weights.placement, head_size)
        exponents = torch.arange(0, head_size // 2, 2, dtype=torch.float32) / (head_size // 2)
        self._frequencies = (1.0 / rope["rope_theta"] ** exponents).to(weights.placement.device)
        self._patches = weights.linear("patch_embed.proj", many_rows=True)
        self._layers = [self._layer(weights.under(f"blocks.{n}")) for n in range(config.depth)]
        self._merger = self._load_merger(weights.under("merger"))

    def __call__(self, frames: list[Frame]) -> Tensor:
        """Their embeddings, end to end."""
        hidden = self._embed(frames)
        attend = self._attention(self._rotation(self._places(frames)), _frame_lengths(frames))
        for layer in self._layers:
            hidden = layer(hidden, attend)
        return self._merger(hidden, _embedding_count(frames))

    def _layer(self, weights: Weights) -> EncoderLayer:
        return EncoderLayer(
            self._config.num_heads,
            self._norm(weights.under("norm1")),
            weights.bulk_linear("attn.qkv"),
            weights.bulk_linear("attn.proj"),
            self._norm(weights.under("norm2")),
            self._mlp(weights.under("mlp")),
        )

    def _norm(self, weights: Weights) -> Step:
        return LayerNorm(weights, EPSILON)

    def _mlp(self, weights: Weights) -> MLP:
        return MLP.plain(weights, "fc1", "fc2", self._config.hidden_act)

    def _load_merger(self, weights: Weights) -> _Merger:
        return _Merger(self._norm(weights.under("ln_q")), weights, "mlp.0", "mlp.2")

    def _embed(self, frames: list[Frame]) -> Tensor:
        pixels = unpack_pixels([frame.pixels for frame in frames], self._placement)
        return self._patches(pixels.flatten(1))

    def _places(self, frames: list[Frame]) -> Ints:
        """[patches, 2]: the row and column of each in its frame."""
        merge = self._config.spatial_merge_size
        return np.concatenate([_patch_places(one.height, one.width, merge) for one in frames])

    def _rotation(self, places: Ints) -> Rotation:
        on_device = to_device(places.astype(np.float32), self._placement.device)
        angles = (on_device.unsqueeze(2) * self._frequencies).flatten(1)
        dtype = self._placement.dtype
        return Rotation(angles.cos().to(dtype), angles.sin().to(dtype))

    def _attention(self, rotation: Rotation, lengths: Ints) -> Step:
        attention = self._attention_over(Segments.whole(lengths))
        return functools.partial(self._rotate_and_attend, rotation, attention)

    def _rotate_and_attend(
        self, rotation: Rotation, attention: SegmentAttention, qkv: Tensor
    ) -> Tensor:
        queries_and_keys = qkv.flatten(1, 2).narrow(1, 0, 2 * self._config.num_heads)
        self._rowwise.rotate_(queries_and_keys, rotation)
        return attention(qkv)


class Qwen25Vision(Qwen2Vision):
    """Most layers attend within windows, so the patches go through them window by window."""

    def __call__(self, frames: list[Frame]) -> Tensor:
        order, window_lengths = self._window_order(frames)
        per_embedding = self._config.spatial_merge_size**2
        patch_order = (order[:, None] * per_embedding + np.arange(per_embedding)).ravel()
        device = self._placement.device
        hidden = self._embed(frames).index_select(0, to_device(patch_order, device))
        rotation = self._rotation(self._places(frames)[patch_order])
        in_windows = self._attention(rotation, window_lengths * per_embedding)
        in_frames = self._attention(rotation, _frame_lengths(frames))
        for number, layer in enumerate(self._layers):
            is_full = number in self._config.fullatt_block_indexes
            hidden = layer(hidden, in_frames if is_full else in_windows)
        return self._merger(hidden, len(order)).index_select(0, to_device(order.argsort(), device))

    def _window_order(self, frames: list[Frame]) -> tuple[Ints, Ints]:
        """The embeddings' numbers, window by window, and how many each window has."""
        merge = self._config.spatial_merge_size
        side = self._config.window_size // merge // self._config.patch_size
        windows = []
        first_window = 0
        for frame in frames:
            rows = np.arange(frame.height // merge) // side
            columns = np.arange(frame.width // merge) // side
            windows.append((first_window + rows[:, None] * (columns[-1] + 1) + columns).ravel())
            first_window = windows[-1][-1] + 1
        window_of = np.concatenate(windows)
        return window_of.argsort(kind="stable"), np.bincount(window_of)

    def _norm(self, weights: Weights) -> Step:
        weight = weights["weight"]
        normalise = self._rowwise.normalise
        return lambda x: normalise(x, weight, EPSILON)

    def _mlp(self, weights: Weights) -> MLP:
        """The published width, 3420, is filled up with zeros, which add nothing."""
        down = weights["down_proj.weight"]
        spare = -down.shape[1] % ALIGNMENT
        halves = ("gate_proj", "up_proj")
        weight = torch.cat([F.pad(weights[f"{name}.weight"], (0, 0, 0, spare)) for name in halves])
        bias = torch.cat([F.pad(weights[f"{name}.bias"], (0, spare)) for name in halves])
        gates_and_values = weights.bulk_layer(weight, bias)
        gate: Step = self._rowwise.gate
        if self._config.hidden_act != "silu":
            gate = functools.partial(_gate, activation(self._config.hidden_act))
        narrow = weights.bulk_layer(F.pad(down, (0, spare)), weights["down_proj.bias"])
        return MLP(lambda x: gate(gates_and_values(x)), narrow)


class Qwen3Vision(Qwen2Vision):
    """It adds learnt positions. Some layers' outputs follow in each embedding's row (deepstack)."""

    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(config, weights)
        self._positions = weights["pos_embed.weight"].float()
        self._deepstack: dict[int, _Merger] = {}
        # Qwen3.5 has none, whatever its config.json says.
        if hasattr(type(config), "deepstack_visual_indexes"):
            for number, layer in enumerate(config.deepstack_visual_indexes or ()):
                merger = self._load_merger(weights.under(f"deepstack_merger_list.{number}"))
                self._deepstack.setdefault(layer, merger)

    def __call__(self, frames: list[Frame]) -> Tensor:
        places = self._places(frames)
        hidden = self._embed(frames)
        hidden = hidden.add_(self._learnt_positions(frames, places).to(hidden.dtype))
        attend = self._attention(self._rotation(places), _frame_lengths(frames))
        count = _embedding_count(frames)
        deepstack = []
        for number, layer in enumerate(self._layers):
            hidden = layer(hidden, attend)
            if number in self._deepstack:  # these normalise a whole square, and not each patch
                deepstack.append(self._deepstack[number](hidden.view(count, -1), count))
        return torch.cat([self._merger(hidden, count), *deepstack], 1)

    def _learnt_positions(self, frames: list[Frame], places: Ints) -> Tensor:
        """Their square table is stretched over each frame, corner to corner."""
        side = math.isqrt(len(self._positions))
        sizes = np.repeat([(one.height, one.width) for one in frames], _frame_lengths(frames), 0)
        spans = np.maximum(sizes - 1, 1).astype(np.float32)
        exact = (places.astype(np.float32) * np.float32(side - 1) / spans).T  # [2, patches]
        before = np.floor(exact)
        rows, columns = np.stack([before, before + 1], 1).clip(max=side - 1).astype(np.int64)
        row_shares, column_shares = np.stack([1 - (exact - before), exact - before], 1)
        corners = (rows[:, None] * side + columns).reshape(4, -1)
        shares = (row_shares[:, None] * column_shares).reshape(4, -1, 1)
        device = self._placement.device
        blended = self._positions.new_zeros(len(places), self._positions.shape[1])
        for corner, share in zip(
            to_device(corners, device), to_device(shares, device), strict=True
        ):
            blended.addcmul_(self._positions.index_select(0, corner), share)
        return blended

    def _mlp(self, weights: Weights) -> MLP:
        return MLP.plain(weights, "linear_fc1", "linear_fc2", self._config.hidden_act)

    def _load_merger(self, weights: Weights) -> _Merger:
        return _Merger(self._norm(weights.under("norm")), weights, "linear_fc1", "linear_fc2")


def _gate(activate: Callable[[Tensor], Tensor], gates_and_values: Tensor) -> Tensor:
    gates, values = gates_and_values.chunk(2, -1)
    return activate(gates) * values


def _frame_lengths(frames: list[Frame]) -> Ints:
    return np.array([frame.patches for frame in frames])


def _embedding_count(frames: list[Frame]) -> int:
    return sum(frame.embeddings for frame in frames)


@functools.lru_cache(maxsize=16)  # a video's frames have one size
def _patch_places(height: int, width: int, merge: int) -> Ints:
    squares = np.indices((height, width)).reshape(2, height // merge, merge, width // merge, merge)
    return squares.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
