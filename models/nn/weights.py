"""Reads a checkpoint's tensors one at a time, so that only the stage that needs them pays."""

import copy
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mmbatch.models.errors import JobError
from mmbatch.models.hardware import Placement
from mmbatch.models.kernels.linear import Linear
from mmbatch.models.kernels.selection import make_linear
from mmbatch.models.nn.merge import AdapterMerge
from mmbatch.models.nn.stored import StoredTensors

_IN_A_BLOCK = re.compile(r"\b(blocks|layers|encoders)\.\d+\.")


class Weights:
    """The tensors under one name prefix, delivered on the placement's device in its type."""

    def __init__(
        self, source: Path, placement: Placement, rename: Callable[[str], str] = str
    ) -> None:
        """`source` is a model's folder, or one file."""
        self.placement = placement
        self._prefix = ""
        self._rename = rename
        self._tensors = StoredTensors(source, rename)
        self._stored = {name: name for name in self._tensors.names}  # where each is read from
        self._merge: AdapterMerge | None = None

    def merge_adapter(self, folder: Path, head: str, *, tied: bool) -> None:
        """From now on, tensors come with this LoRA merged in. `head` is the output layer."""
        shapes = self._tensors.shapes()
        head = f"{head}.weight"
        embeddings = [name for name in shapes if name.endswith(".embed_tokens.weight")]
        shares_tensor = tied and embeddings and head not in shapes
        if shares_tensor:
            shapes[head] = shapes[embeddings[0]]
        vocabulary = [name for name in (*embeddings, head) if name in shapes]
        self._merge = AdapterMerge(folder, shapes, vocabulary, tied=tied, rename=self._rename)
        if shares_tensor and set(vocabulary) & set(self._merge.changed):
            self._stored[head] = embeddings[0]  # the adapter may part the two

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
        return self._read(name).to(self.placement.device, self.placement.dtype)

    def in_float32(self, name: str) -> torch.Tensor:
        """For the small tensors that checkpoints keep more exactly than the rest."""
        return self._read(name).to(self.placement.device, torch.float32)

    def head(self, name: str = "lm_head", *, tied: bool) -> torch.Tensor | None:
        """The output layer's weight, or None where the token embeddings serve as it."""
        return None if tied and f"{name}.weight" not in self else self[f"{name}.weight"]

    def linear(self, *names: str, many_rows: bool = False) -> Linear:
        """The named layers as one, with their outputs side by side."""
        return make_linear(*self._joined(names), many_rows=many_rows)

    def bulk_linear(self, *names: str) -> Linear:
        """Like `linear`, for the layers that hold an encoder's work. They may compute in int8."""
        return self.bulk_layer(*self._joined(names))

    def bulk_layer(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Linear:
        """Like `bulk_linear`, from tensors that the caller has read."""
        return make_linear(weight, bias, many_rows=True, int8=self.placement.int8)

    def decoder_linear(self, *names: str) -> Linear:
        """Like `linear`, for the layers that hold a decoder's work. They may compute in int8."""
        return self.decoder_layer(*self._joined(names))

    def decoder_layer(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Linear:
        """Like `decoder_linear`, from tensors that the caller has read."""
        return make_linear(weight, bias, int8=self.placement.int8_decoder)

    def module(self, build: Callable[[Any], torch.nn.Module], config: Any) -> Any:
        """One of transformers' modules, filled with these weights."""
        from transformers.initialization import no_init_weights

        with no_init_weights():
            module = build(config)
        module.load_state_dict({name: self[name] for name in module.state_dict()}, assign=True)
        return module.to(self.placement.device).eval().requires_grad_(False)

    def encoder_module(self, build: Callable[[Any], torch.nn.Module], config: Any) -> Any:
        """Like `module`, with tuned linear layers in its transformer blocks."""
        module = self.module(build, config)
        for name, layer in module.named_modules():
            if type(layer) is torch.nn.Linear and _IN_A_BLOCK.search(name):
                tuned = self.bulk_layer(layer.weight.detach(), layer.bias)
                layer.forward = partial(_on_any_shape, tuned)  # type: ignore[method-assign]
                layer.weight.data = layer.weight.new_empty(0)  # its type is still asked for
        return module

    def _read(self, name: str) -> torch.Tensor:
        if name not in self:
            raise JobError(f"The model's weights lack the tensor {self._prefix}{name}.")
        tensor = self._tensors[self._stored[self._prefix + name]]
        if self._merge:
            return self._merge.apply(self._prefix + name, tensor.to(self.placement.device))
        return tensor

    def _joined(self, names: tuple[str, ...]) -> tuple[torch.Tensor, torch.Tensor | None]:
        parts = [self[f"{name}.weight"].flatten(1) for name in names]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        if not any(f"{name}.bias" in self for name in names):
            return weight, None
        biases = [
            self[f"{name}.bias"] if f"{name}.bias" in self else part.new_zeros(len(part))
            for name, part in zip(names, parts, strict=True)
        ]
        return weight, torch.cat(biases)


def _on_any_shape(layer: Linear, x: torch.Tensor) -> torch.Tensor:
    return layer(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)
