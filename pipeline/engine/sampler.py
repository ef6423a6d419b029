"""Picks the next tokens. A row's randomness depends on its seed alone, never on its batch."""

import torch
from blake3 import blake3
from torch import Tensor

from mmbatch.pipeline.engine.sequence import Sequence
from mmbatch.pipeline.settings import Sampling


class Sampler:
    def __init__(
        self, settings: Sampling, end_tokens: frozenset[int], repetition_penalty: float = 1.0
    ) -> None:
        """The end tokens and the penalty are the model's own, which transformers applies too."""
        self._settings, self._penalty = settings, repetition_penalty
        self.max_tokens, self.end_tokens = settings.max_tokens, end_tokens

    def __call__(self, logits: Tensor, sequences: list[Sequence]) -> list[int]:
        if self._penalty != 1:
            logits = self._penalised(logits.float(), sequences)
        if self._settings.temperature == 0:
            return logits.argmax(-1).tolist()
        # Racing exponential clocks, unlike a cumulative sum, rarely changes its pick when rounding
        # moves the logits a little, as it does from one batch to another.
        probabilities = self._probabilities(logits.float())
        clocks = torch.empty_like(probabilities)
        generator = torch.Generator(logits.device)
        for row, sequence in zip(clocks, sequences, strict=True):
            draw = blake3(sequence.seed + len(sequence.output).to_bytes(8)).digest(7)
            row.exponential_(generator=generator.manual_seed(int.from_bytes(draw)))
        return (probabilities / clocks.clamp_(min=1e-30)).argmax(-1).tolist()

    def _probabilities(self, scores: Tensor) -> Tensor:
        settings = self._settings
        scores = (scores - scores.amax(-1, keepdim=True)) / settings.temperature
        if settings.top_k:
            least = scores.topk(min(settings.top_k, scores.shape[-1])).values[:, -1:]
            scores = scores.masked_fill(scores < least, -torch.inf)
        probabilities = scores.softmax(-1)
        if settings.top_p < 1:
            ranked, order = probabilities.sort(descending=True)
            ranked[ranked.cumsum(-1) - ranked >= settings.top_p] = 0
            probabilities.scatter_(-1, order, ranked)
        return probabilities

    def _penalised(self, scores: Tensor, sequences: list[Sequence]) -> Tensor:
        width = scores.shape[1]
        places = [
            row * width + token for row, one in enumerate(sequences) for token in one.seen_tokens()
        ]
        seen = torch.tensor(places).to(scores.device)
        values = scores.take(seen)
        return scores.put(
            seen, torch.where(values < 0, values * self._penalty, values / self._penalty)
        )
