"""Reaches into one call of a model in transformers, between its encoders and its language model."""

from contextlib import suppress
from typing import Any

from torch import Tensor

from mmbatch.models.errors import RowError

ModelInputs = dict[str, Tensor]
"""Arguments of a model in transformers, for one row."""


class Reached(Exception):
    """Leaves a call into transformers once it has given what was wanted."""


def on_device(model: Any, inputs: ModelInputs) -> ModelInputs:
    moved = {}
    for name, tensor in inputs.items():
        # A clip's seconds must not be rounded.
        is_media = tensor.is_floating_point() and tensor.ndim > 1
        moved[name] = tensor.to(model.device, model.dtype if is_media else None)
    return moved


def decoder_arguments(model: Any, inputs: ModelInputs) -> dict[str, Any]:
    """What the language model is given for one row. Only the encoders run."""
    found: dict[str, Any] = {}

    def note(module: Any, positional: Any, named: dict[str, Any]) -> None:
        found.update(named)
        raise Reached

    with model.get_decoder().register_forward_pre_hook(note, with_kwargs=True), suppress(Reached):
        model(**on_device(model, inputs), use_cache=False)
    if found.get("inputs_embeds") is None:
        raise RowError("the language model is given no embeddings")
    return found
