"""A request as a model's arguments, and several requests as one padded batch."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmbatch.models.families.base import EMBEDDINGS, SIDE_INPUT, Embeddings
from mmbatch.models.inputs.layout import ItemKey, Prompt, check_embedding_count, embedding_places
from mmbatch.models.nn.hooks import ModelInputs

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
BY_TOKEN = ("input_ids", "attention_mask", "cross_attention_mask", *TOKEN_TYPES)


@dataclass(frozen=True)
class Row:
    inputs: ModelInputs
    embeddings: list[tuple[Tensor, Tensor]]  # for each stored item: its places, and its rows
    kind: Hashable = None  # rows of one kind can be joined

    @classmethod
    def of(cls, prompt: Prompt, entries: Mapping[ItemKey, Embeddings], processor: Any) -> "Row":
        if prompt.attended:
            return cls.whole(_continued(entries[prompt.attended[0]], prompt.token_ids))
        input_ids = torch.tensor([prompt.token_ids])
        inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        embeddings = []
        side_inputs = defaultdict(list)
        for item in prompt.items:
            entry = entries[item.key]
            check_embedding_count(item.runs, len(entry[EMBEDDINGS]))
            embeddings.append((torch.from_numpy(embedding_places(item.runs)), entry[EMBEDDINGS]))
            for name, tensor in entry.items():
                if name.startswith(SIDE_INPUT):
                    side_inputs[name.removeprefix(SIDE_INPUT)].append(tensor)
        for name, tensors in side_inputs.items():
            if name in TOKEN_TYPES:
                inputs[name] = torch.tensor(processor.create_mm_token_type_ids([prompt.token_ids]))
            else:
                inputs[name] = torch.cat(tensors)
        return cls(inputs, embeddings)

    @classmethod
    def whole(cls, inputs: ModelInputs) -> "Row":
        shapes = []
        for name, tensor in sorted(inputs.items()):
            shapes.append((name, tensor.shape[2:] if name in BY_TOKEN else tensor.shape[1:]))
        return cls(inputs, [], tuple(shapes))

    @property
    def length(self) -> int:
        """Of its mask, if a model takes no tokens."""
        for name in BY_TOKEN:
            if name in self.inputs:
                return self.inputs[name].shape[1]
        return 1


def _continued(inputs: ModelInputs, token_ids: list[int]) -> ModelInputs:
    """With the tokens that the prompt has gained since, such as the model's own reasoning."""
    if "input_ids" not in inputs or inputs["input_ids"].shape[1] == len(token_ids):
        return inputs
    count = len(token_ids) - inputs["input_ids"].shape[1]
    longer = dict(inputs)
    for name in inputs.keys() & BY_TOKEN:  # the new tokens are text, as the last one was
        last = inputs[name][:, -1:]
        longer[name] = torch.cat([inputs[name], last.repeat_interleave(count, 1)], 1)
    return longer | {"input_ids": torch.tensor([token_ids])}


def joined(rows: list[Row], pad_id: int, *, pad_left: bool) -> ModelInputs:
    if len(rows) == 1:
        return dict(rows[0].inputs)
    length = max(row.length for row in rows)
    names: dict[str, Tensor] = {}
    for row in rows:
        names |= row.inputs
    batch = {}
    for name in names:
        pieces = []
        for row in rows:
            if name in BY_TOKEN:
                # A row of only text has no token types.
                tensor = row.inputs.get(name, names[name].new_zeros(1, row.length))
                missing = length - row.length
                sides = [missing, 0] if pad_left else [0, missing]
                value = pad_id if name == "input_ids" else 0
                pieces.append(F.pad(tensor, [0, 0] * (tensor.ndim - 2) + sides, value=value))
            elif name in row.inputs:
                pieces.append(row.inputs[name])
        batch[name] = torch.cat(pieces)
    return batch
