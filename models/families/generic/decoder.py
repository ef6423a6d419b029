"""A model of transformers as a `PackedDecoder`. A step's tokens are one row to it."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.families.generic.attention import attending
from mmbatch.models.families.generic.survey import survey, waits_for_gpu
from mmbatch.models.hardware import Placement
from mmbatch.models.inputs.layout import Prompt, embedding_places
from mmbatch.models.nn.hooks import Reached
from mmbatch.models.nn.packed import Batch, PackedDecoder


class GenericDecoder(PackedDecoder):
    """The whole model is called, so whatever it does to embeddings and logits is kept."""

    def __init__(
        self, model: Any, placement: Placement, text_token: int, context_tokens: int
    ) -> None:
        """`text_token` is any token of plain text. Raises `Unfit`."""
        self._model = model
        self._language_model = model.get_decoder()
        self._has_three_axes = hasattr(model.base_model, "get_rope_index")
        self._long_ropes = []
        self._switch: int | None = None  # the longest sequence of LongRoPE's first regime
        for module in self._language_model.modules():
            if getattr(module, "rope_type", None) == "longrope":
                self._long_ropes.append(module)
                self._switch = module.config.rope_parameters["original_max_position_embeddings"]
        with self._in_regimes(torch.zeros(1, device=placement.device)):
            self.survey = survey(model, text_token, context_tokens)
            if placement.device.type == "cuda":
                self.suits_graphs = not waits_for_gpu(model, text_token)
        self.placement = placement
        self.context_tokens = context_tokens
        self.vocabulary_size = len(model.get_input_embeddings().weight)
        self.heads = self.survey.heads
        self.kv_shape = (len(self.survey.forms), self.survey.kv_heads, self.survey.head_size)
        windows = [form.window for form in self.survey.forms if form.window]
        self.shortest_window = min(windows, default=None)

    def regime(self, sequence_length: int) -> int:
        return int(self._switch is not None and sequence_length > self._switch)

    def spans(self, prompt: Prompt) -> tuple[range, ...]:
        spans = []
        for item in prompt.items if self.survey.span_tokens else ():
            places = embedding_places(item.runs)
            if prompt.token_ids[places[0]] in self.survey.span_tokens:
                for stretch in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
                    spans.append(range(stretch[0], stretch[-1] + 1))
        return tuple(spans)

    def __call__(self, batch: Batch) -> Tensor:
        positions = batch.positions.T[:, None] if self._has_three_axes else batch.positions.T[:1]
        with ExitStack() as hooks:
            hooks.enter_context(attending(self._model, partial(self._attend, batch, count())))
            hooks.enter_context(self._in_regimes(batch.regimes))
            head = self._model.get_output_embeddings()
            hooks.enter_context(head.register_forward_pre_hook(partial(_keep_logit_rows, batch)))
            if batch.media is not None:
                register = self._language_model.register_forward_pre_hook
                hooks.enter_context(register(partial(_put_media, batch), with_kwargs=True))
            try:
                output = self._model(
                    input_ids=batch.token_ids[None], position_ids=positions, use_cache=False
                )
            except Reached:
                return torch.empty(0, self.vocabulary_size, device=self.placement.device)
        logits: Tensor = output.logits[0]
        return logits

    def _attend(
        self,
        batch: Batch,
        layers: Iterator[int],
        module: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *unused: Any,
    ) -> Tensor:
        layer = next(layers)
        keys_and_values = torch.stack([self._by_token(keys), self._by_token(values)], 1)
        repeats = self.survey.kv_heads // keys.shape[1]
        if repeats > 1:
            keys_and_values = keys_and_values.repeat_interleave(repeats, 2)
        form = self.survey.forms[layer]
        attended = batch.attention(
            layer, self._by_token(queries).contiguous(), keys_and_values, form
        )
        by_head: Tensor = attended.unflatten(1, (self.heads, -1))
        return by_head[None, ..., : values.shape[-1]].to(values.dtype).contiguous()

    def _by_token(self, heads: Tensor) -> Tensor:
        """As [tokens, heads, size]. Zeros fill a head that is smaller than the cache's."""
        heads = heads[0].transpose(0, 1).to(self.placement.dtype)
        missing = self.survey.head_size - heads.shape[-1]
        return F.pad(heads, (0, missing)) if missing else heads

    @contextmanager
    def _in_regimes(self, regimes: Tensor) -> Iterator[None]:
        """transformers would pick LongRoPE's regime for the whole step, by its longest row."""

        def rotate(module: Any, positional: Any, named: Any, output: Any) -> tuple[Tensor, ...]:
            with_present_frequencies = inspect.unwrap(type(module).forward)
            by_regime = []
            for last in (0, self._switch or 0):
                # A call leaves the module with the frequencies for that length.
                module.forward(positional[0], regimes.new_full((1, 1), last))
                by_regime.append(with_present_frequencies(module, *positional, **named))
            is_long = regimes[:, None] > 0
            return tuple(long.where(is_long, short) for short, long in zip(*by_regime, strict=True))

        with ExitStack() as hooks:
            for module in self._long_ropes:
                hooks.enter_context(module.register_forward_hook(rotate, with_kwargs=True))
            yield


def _put_media(batch: Batch, module: Any, positional: Any, named: dict[str, Any]) -> None:
    named["inputs_embeds"][0].index_copy_(0, batch.media_rows, batch.media)


def _keep_logit_rows(batch: Batch, head: Any, arguments: tuple[Tensor, ...]) -> Tensor:
    if not len(batch.logit_rows):
        raise Reached
    return arguments[0].index_select(-2, batch.logit_rows)
