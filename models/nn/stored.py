"""A checkpoint's tensors by name. Quantised ones come out as floats."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from mmbatch.models.errors import JobError
from mmbatch.models.nn.files import quantisation
from mmbatch.models.nn.files.layout import Shapes, open_tensors, weight_files

# The tensors that go with a quantised weight are named as it is, with these endings.
SCALES = ("_scale_inv", "_scale")
PACKED = "_packed"
SHAPE = "_shape"
ZERO_POINT = "_zero_point"
GROUP_OF_COLUMN = "_g_idx"
# Activations and KV stay in floats, so their scales have no use.
ACTIVATION_SCALES = tuple(
    f".{name}_{kind}"
    for name in ("input", "output", "activation", "q", "k", "v", "kv")
    for kind in ("scale", "zero_point")
)


class StoredTensors:
    def __init__(self, source: Path, rename: Callable[[str], str] = str) -> None:
        """`source` is a model's folder, or one file."""
        self._places: dict[str, tuple[safe_open, str]] = {}
        for path in weight_files(source):
            file = open_tensors(path, "pt")
            self._places |= {rename(name): (file, name) for name in file.keys()}  # noqa: SIM118
        self._settings = quantisation.settings_of(source) if source.is_dir() else {}
        self._schemes = quantisation.weight_schemes(self._settings)
        self.names = set(self._places)
        if self._settings:
            self.names = self._weight_names()

    def __getitem__(self, name: str) -> Tensor:
        if not self._settings:
            return self._read(name)
        scale = self._scale(name)
        values = self._unpacked(name) if name + PACKED in self._places else self._read(name)
        if values.is_floating_point() and values.element_size() > 1:
            return values
        if scale is None and not name.endswith("weight") and not values.is_floating_point():
            return values  # a table of indices, or a mask
        if scale is None or scale.dtype == torch.uint8:
            raise JobError(f"The model's tensor {name} is quantised, but has no scale in floats.")
        values = values.float()
        if name + ZERO_POINT in self._places:
            values -= self._spread(name, self._zero_point(name, scale), values.shape)
        values *= self._spread(name, scale, values.shape)
        if self._settings.get("quant_method") == quantisation.COMPRESSED:
            return values.to(scale.dtype)  # as that library rounds them
        return values

    def shapes(self) -> Shapes:
        shapes = {}
        for name in self.names:
            if name + PACKED in self._places:
                shapes[name] = tuple(self._read(name + SHAPE).tolist())
            else:
                file, stored_name = self._places[name]
                shapes[name] = tuple(file.get_slice(stored_name).get_shape())
        return shapes

    def _weight_names(self) -> set[str]:
        names = {name.removesuffix(PACKED) for name in self._places}
        endings = (*SCALES, SHAPE, ZERO_POINT, GROUP_OF_COLUMN)
        companions = {name + ending for name in names for ending in endings}
        return {name for name in names - companions if not name.endswith(ACTIVATION_SCALES)}

    def _read(self, name: str) -> Tensor:
        if name not in self._places:
            raise JobError(f"The model's weights lack the tensor {name}.")
        file, stored_name = self._places[name]
        tensor: Tensor = file.get_tensor(stored_name)
        return tensor

    def _scale(self, name: str) -> Tensor | None:
        for ending in SCALES:
            if name + ending in self._places:
                return self._read(name + ending)
        return None

    def _unpacked(self, name: str) -> Tensor:
        columns = int(self._read(name + SHAPE)[-1])
        return _unpack(self._read(name + PACKED), self._bits(name))[:, :columns]

    def _bits(self, name: str) -> int:
        """Layers may differ, and the packed width tells."""
        columns = int(self._read(name + SHAPE)[-1])
        file, stored_name = self._places[name + PACKED]
        words = file.get_slice(stored_name).get_shape()[-1]
        for scheme in self._schemes:
            if math.ceil(columns * scheme["num_bits"] / 32) == words:
                return int(scheme["num_bits"])
        raise JobError(f"The model's tensor {name} is not packed as its configuration says.")

    def _zero_point(self, name: str, scale: Tensor) -> Tensor:
        zero_point = self._read(name + ZERO_POINT)
        if zero_point.dtype == torch.int32 and name + PACKED in self._places:
            return _unpack(zero_point.T, self._bits(name)).T[: len(scale)]  # packed by row
        return zero_point

    def _spread(self, name: str, grid: Tensor, shape: torch.Size) -> Tensor:
        """From one value for a tensor, a row, a group or a block, to one for each weight."""
        grid = grid.float()
        if grid.numel() == 1:
            return grid.reshape(())
        rows, columns = shape[-2:]
        if grid.shape in (shape[:-1], (*shape[:-1], 1)):
            return grid.reshape(*shape[:-1], 1)
        if len(shape) == 3 and grid.shape in (shape[:1], (shape[0], 1, 1), (shape[0], 1, columns)):
            return grid.reshape(shape[0], 1, -1)  # of stacked experts, or of their columns
        if name + GROUP_OF_COLUMN in self._places:
            groups = self._read(name + GROUP_OF_COLUMN).long()
            if groups.min() >= 0:
                return grid[:, groups]
        for height, width in self._blocks():
            if grid.shape[-2:] == (math.ceil(rows / height), math.ceil(columns / width)):
                by_row = grid[..., torch.arange(rows) // height, :]
                return by_row[..., torch.arange(columns) // width]
        raise JobError(
            f"The scales of the model's tensor {name}, {list(grid.shape)}, don't fit its shape, "
            f"{list(shape)}."
        )

    def _blocks(self) -> list[tuple[int, int]]:
        """The rows and columns that may share a scale."""
        blocks = []
        for scheme in self._schemes:
            if scheme.get("block_structure"):
                blocks.append(tuple(scheme["block_structure"]))
            elif (scheme.get("group_size") or 0) > 0:
                blocks.append((1, scheme["group_size"]))
        return blocks or [tuple(self._settings.get("weight_block_size") or (128, 128))]


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Each int32 holds several numbers, the first in its lowest bits, shifted to be unsigned."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    unsigned = (words[..., None] >> shifts) & ((1 << bits) - 1)
    return (unsigned.flatten(-2) - (1 << (bits - 1))).to(torch.int8)
