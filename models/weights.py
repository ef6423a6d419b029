"""Reads a checkpoint's tensors one at a time, so that only the stage that needs them pays."""

import copy
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.initialization import no_init_weights

from mmbatch.models.errors import JobError
from mmbatch.models.hardware import Placement
from mmbatch.models.kernels.linear import Linear, make_linear


class Weights:
    """The tensors under one name prefix, delivered on the placement's device in its type."""

    def __init__(
        self, source: Path, placement: Placement, rename: Callable[[str], str] = str
    ) -> None:
        """`source` is a model's folder, or one file."""
        self.placement = placement
        self._prefix = ""
        self._stored: dict[str, tuple[safe_open, str]] = {}
        for path in _weight_files(source):
            try:
                # Not mapped: the mapping would stay resident beside the packed copies.
                file = safe_open(path, "pt", backend="pread")
            except (OSError, SafetensorError) as error:
                raise JobError(f"The weights in {path} can't be read: {error}") from error
            self._stored |= {rename(name): (file, name) for name in file.keys()}  # noqa: SIM118

    def under(self, prefix: str, *otherwise: str) -> "Weights":
        """The tensors under the first of these prefixes that has any."""
        scoped = copy.copy(self)
        scoped._prefix = f"{self._prefix}{prefix}."
        if otherwise and not any(name.startswith(scoped._prefix) for name in self._stored):
            return self.under(*otherwise)
        return scoped

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._stored

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self:
            raise JobError(f"The model's weights lack the tensor {self._prefix}{name}.")
        file, stored_name = self._stored[self._prefix + name]
        tensor: torch.Tensor = file.get_tensor(stored_name)
        return tensor.to(self.placement.device, self.placement.dtype)

    def head(self, tied: bool, name: str = "lm_head") -> torch.Tensor | None:
        """The output layer's weight, or None where the token embeddings serve as it."""
        return None if tied and f"{name}.weight" not in self else self[f"{name}.weight"]

    def linear(self, *names: str, many_rows: bool = False) -> Linear:
        """The named layers as one, with their outputs side by side."""
        parts = [self[f"{name}.weight"].flatten(1) for name in names]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        has_bias = f"{names[0]}.bias" in self
        bias = torch.cat([self[f"{name}.bias"] for name in names]) if has_bias else None
        return make_linear(weight, bias, many_rows)

    def module(self, build: Callable[[Any], torch.nn.Module], config: Any) -> Any:
        """One of transformers' modules, filled with these weights."""
        with no_init_weights():
            module = build(config)
        module.load_state_dict({name: self[name] for name in module.state_dict()}, assign=True)
        return module.to(self.placement.device).eval().requires_grad_(False)


def _weight_files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    whole, index = source / "model.safetensors", source / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return [whole]
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    return [source / name for name in sorted(shards)]
