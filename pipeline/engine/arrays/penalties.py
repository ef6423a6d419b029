"""Penalties for tokens that a row already has. Those stay on the device between steps."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from mmbatch.models.hardware import to_device
from mmbatch.models.inputs.layout import Ints
from mmbatch.models.kernels.gpu.launching import power_of_two
from mmbatch.pipeline.engine.arrays.slots import Slots
from mmbatch.pipeline.engine.sequence import Sequence


class TokenHistory:
    """The tokens of each sequence's answer, and of its prompt if asked. A step uploads the new."""

    def __init__(self, *, with_prompts: bool) -> None:
        self._with_prompts = with_prompts
        self._slots = Slots()
        self._tokens = torch.zeros(0, 0, dtype=torch.int64)
        self._lengths = np.zeros(0, np.int64)
        self._answered = np.zeros(0, np.int64)  # how many of a slot's tokens are of the answer

    def tokens_of(self, sequences: list[Sequence], device: torch.device) -> Tensor:
        """[sequences, width]. A shorter row is filled with its first token, if it has one."""
        slots, new = self._slots.assign(sequences)
        if len(self._lengths) < self._slots.count:
            self._lengths.resize(self._slots.count, refcheck=False)
            self._answered.resize(self._slots.count, refcheck=False)
        self._lengths[slots[new]] = 0
        self._answered[slots[new]] = 0
        known = self._answered[slots].tolist()
        fresh = [sequence.output[count:] for sequence, count in zip(sequences, known, strict=True)]
        counts = np.fromiter(map(len, fresh), np.int64)
        self._answered[slots] += counts
        for place in new if self._with_prompts else ():
            fresh[place] += sequences[place].seen_before_answer()
            counts[place] = len(fresh[place])

        begun = slots[self._lengths[slots] == 0]
        self._lengths[slots] += counts
        lengths = self._lengths[slots]
        width = max(int(lengths.max()), 1)
        self._make_room(width, device)
        ends = slots * self._tokens.shape[1] + lengths
        places = np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())
        arrays = [places, np.fromiter(chain.from_iterable(fresh), np.int64), begun, slots]
        uploaded = to_device(np.concatenate(arrays), device).split(list(map(len, arrays)))
        self._tokens.view(-1).index_copy_(0, uploaded[0], uploaded[1])
        if len(begun):
            self._fill_rows(uploaded[2], self._lengths[begun])
        return self._tokens.narrow(1, 0, width).index_select(0, uploaded[3])

    def _fill_rows(self, slots: Tensor, lengths: Ints) -> None:
        rows = self._tokens.index_select(0, slots)
        filled = rows.where(_within(lengths, rows), rows.narrow(1, 0, 1))
        self._tokens.index_copy_(0, slots, filled)

    def _make_room(self, width: int, device: torch.device) -> None:
        old = self._tokens
        if self._slots.count > len(old) or width > old.shape[1]:
            shape = power_of_two(self._slots.count), power_of_two(max(width, old.shape[1]))
            self._tokens = torch.zeros(shape, dtype=torch.int64, device=device)
            if old.numel():
                kept = self._tokens.narrow(0, 0, len(old))
                kept.copy_(old.narrow(1, 0, 1))
                kept.narrow(1, 0, old.shape[1]).copy_(old)


class Penalties:
    def __init__(self, repetition_penalty: float) -> None:
        """That is the model's own, which a sequence may replace."""
        self._repetition_penalty = repetition_penalty
        self._seen = TokenHistory(with_prompts=True)
        self._answered = TokenHistory(with_prompts=False)

    def __call__(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        """It leaves `logits` as they are."""
        scores = logits
        factors = [one.repetition_penalty or self._repetition_penalty for one in sequences]
        if set(factors) != {1}:
            scores = logits.to(torch.float32, copy=True)
            tokens = self._seen.tokens_of(sequences, scores.device)
            factor = _column(factors, scores)
            values = scores.gather(1, tokens)
            negative = values.clamp(max=0).mul_(factor)
            scores.scatter_(1, tokens, negative.addcdiv_(values.clamp_(min=0), factor))

        # OpenAI's two penalties count the answer's tokens, and not the prompt's.
        if any(one.frequency_penalty or one.presence_penalty for one in sequences):
            scores = scores.to(torch.float32, copy=scores is logits)
            tokens = self._answered.tokens_of(sequences, scores.device)
            counted = _within(np.array([len(one.output) for one in sequences]), tokens)
            presence = _column([one.presence_penalty for one in sequences], scores)
            frequency = _column([one.frequency_penalty for one in sequences], scores)
            has_answer = counted.narrow(1, 0, 1)
            scores.scatter_(1, tokens, scores.gather(1, tokens) - presence * has_answer)
            scores.scatter_add_(1, tokens, -frequency * counted)
        return scores


def _within(lengths: Ints, rows: Tensor) -> Tensor:
    """Which places of each row lie within its length."""
    places = torch.arange(rows.shape[1], device=rows.device)
    return places < to_device(lengths[:, None], rows.device)


def _column(values: list[float], like: Tensor) -> Tensor:
    return to_device(np.array(values, np.float32)[:, None], like.device)
