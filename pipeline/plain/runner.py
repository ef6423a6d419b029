"""transformers' `generate`, one step at a time, so that answers are committed as they end."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from mmbatch.models.nn.hooks import Reached, on_device
from mmbatch.pipeline.plain.rows import Row, joined

# Of a model's generation settings, those without which it would not work at all.
STRUCTURAL = (
    transformers.ForcedBOSTokenLogitsProcessor,
    transformers.NoBadWordsLogitsProcessor,
    transformers.SuppressTokensAtBeginLogitsProcessor,
    transformers.SuppressTokensLogitsProcessor,
)
GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True}


@dataclass
class Decoding:
    """A batch between two steps."""

    model: Any
    token_ids: Tensor
    arguments: dict[str, Any]  # with the cache
    processors: list[Any]
    logits: Tensor  # [rows, vocabulary], for the next token

    def feed(self, tokens: list[int]) -> None:
        """One for each row."""
        column = torch.tensor(tokens, device=self.token_ids.device)[:, None]
        self.token_ids = torch.cat([self.token_ids, column], 1)
        inputs = self.model.prepare_inputs_for_generation(
            self.token_ids, next_sequence_length=1, **self.arguments
        )
        self.take(self.model(**inputs, return_dict=True))

    def take(self, outputs: Any) -> None:
        self.arguments = self.model._update_model_kwargs_for_generation(
            outputs, self.arguments, is_encoder_decoder=self.model.config.is_encoder_decoder
        )
        logits = outputs.logits[:, -1].to(torch.float32, copy=True)
        for processor in self.processors:
            logits = processor(self.token_ids, logits)
        self.logits = logits

    def fork(self) -> "Decoding":
        arguments = dict(self.arguments)
        for name in arguments.keys() & ALL_CACHE_NAMES:
            arguments[name] = copy.deepcopy(arguments[name])
        return Decoding(self.model, self.token_ids, arguments, self.processors, self.logits)


class Runner:
    def __init__(self, model: Any, pad_id: int) -> None:
        """`pad_id` is a token of plain text. A model's own may lie outside its vocabulary."""
        self.model = model
        self.pad_id = pad_id
        self.is_encoder_decoder = bool(model.config.is_encoder_decoder)
        takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self.takes_padding = self.is_encoder_decoder or takes_positions

    def start(self, rows: list[Row]) -> Decoding:
        """Computes the prompts. `generate` sets up the cache, masks and positions."""
        inputs = joined(rows, self.pad_id, pad_left=not self.is_encoder_decoder)
        started: list[Decoding] = []

        def prefill(
            model: Any,
            input_ids: Tensor,
            logits_processor: list[Any],
            stopping_criteria: Any,
            generation_config: Any,
            **arguments: Any,
        ) -> None:
            outputs = model._prefill(input_ids, generation_config, arguments)
            processors = [one for one in logits_processor if isinstance(one, STRUCTURAL)]
            started.append(Decoding(model, input_ids, arguments, processors, outputs.logits))
            started[0].take(outputs)
            raise Reached

        with self._with_embeddings(rows), suppress(Reached):
            self.model.generate(
                **on_device(self.model, inputs),
                **GREEDY,
                max_new_tokens=1,
                cache_implementation=None,  # a static cache would be sized for that one token
                custom_generate=prefill,
            )
        return started.pop()

    @contextmanager
    def _with_embeddings(self, rows: list[Row]) -> Iterator[None]:
        """Puts stored embeddings where `item_embeddings` took them. The model still sees tokens."""
        if not any(row.embeddings for row in rows):
            yield
            return

        def fill(module: Any, positional: Any, named: dict[str, Any]) -> None:
            batch = named["inputs_embeds"]
            for number, row in enumerate(rows):
                padding = batch.shape[1] - row.length
                for places, embeddings in row.embeddings:
                    batch[number, places + padding] = embeddings.to(batch)

        with self.model.get_decoder().register_forward_pre_hook(fill, with_kwargs=True):
            yield
