"""Reads a checkpoint's tensors one at a time, so that only the stage that needs them pays."""

import copy
import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from mmbatch.models.errors import JobError
from mmbatch.models.hardware import Placement
from mmbatch.models.kernels.linear import Linear, make_linear


class Weights:
    """The tensors under one name prefix, delivered on the placement's device in its type."""

    def __init__(self, folder: Path, placement: Placement) -> None:
        self.placement = placement
        self._prefix = ""
        self._files: dict[str, safe_open] = {}
        for path in _weight_files(folder):
            try:
                # Not mapped: the mapping would stay resident beside the packed copies.
                file = safe_open(path, "pt", backend="pread")
            except (OSError, SafetensorError) as error:
                raise JobError(f"The weights in {path} can't be read: {error}") from error
            self._files.update(dict.fromkeys(file.keys(), file))

    def under(self, prefix: str) -> "Weights":
        scoped = copy.copy(self)
        scoped._prefix = f"{self._prefix}{prefix}."
        return scoped

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._files

    def __getitem__(self, name: str) -> torch.Tensor:
        full_name = self._prefix + name
        if full_name not in self._files:
            raise JobError(f"The model's weights lack the tensor {full_name}.")
        tensor: torch.Tensor = self._files[full_name].get_tensor(full_name)
        return tensor.to(self.placement.device, self.placement.dtype)

    def head(self, tied: bool) -> torch.Tensor | None:
        """The output layer's weight, or None where the token embeddings serve as it."""
        return None if tied and "lm_head.weight" not in self else self["lm_head.weight"]

    def linear(self, *names: str, many_rows: bool = False) -> Linear:
        """The named layers as one, with their outputs side by side."""
        parts = [self[f"{name}.weight"].flatten(1) for name in names]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        has_bias = f"{names[0]}.bias" in self
        bias = torch.cat([self[f"{name}.bias"] for name in names]) if has_bias else None
        return make_linear(weight, bias, many_rows)


def _weight_files(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return [whole]
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    return [folder / name for name in sorted(shards)]
