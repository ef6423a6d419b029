"""Picks the next tokens. A row's randomness depends on its seed alone, never on its batch."""

from collections import defaultdict

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from mmbatch.models.hardware import to_device
from mmbatch.pipeline.engine.sequence import NO_TOKEN, Sequence
from mmbatch.pipeline.settings import Sampling

# Beyond these, a temperature would be zero or infinite in float32, and make NaN of good logits.
COLDEST = 1e-30
HOTTEST = 1e30


class Sampler:
    """It works on the logits' device, and waits for that device once in a call."""

    def __init__(
        self, settings: Sampling, end_tokens: frozenset[int], repetition_penalty: float = 1.0
    ) -> None:
        """The end tokens and the penalty are the model's own, which transformers applies too."""
        self.settings = settings
        self.end_tokens = end_tokens
        self._penalty = repetition_penalty

    def __call__(self, logits: Tensor, sequences: list[Sequence]) -> list[int]:
        """Also notes each token's log-probability, in the sequences that keep them."""
        logits = _within_grammars(logits, sequences)
        tokens = self.pick(logits, sequences)
        if all(sequence.logprobs is None for sequence in sequences):
            return tokens.tolist()
        logprobs = logits.float().log_softmax(-1).gather(1, tokens.clamp(min=0)[:, None])[:, 0]
        # One transfer for both. A double holds any token exactly.
        picked, values = torch.stack([tokens.double(), logprobs.double()]).tolist()
        for sequence, value in zip(sequences, values, strict=True):
            if sequence.logprobs is not None:
                sequence.logprobs.append(value)
        return list(map(int, picked))

    def pick(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        """Minus infinity only rules a token out, and any NaN becomes its row's largest logit."""
        rows_by_penalty: dict[float, list[int]] = defaultdict(list)
        for row, sequence in enumerate(sequences):
            rows_by_penalty[sequence.repetition_penalty or self._penalty].append(row)
        for penalty, rows in rows_by_penalty.items():
            if penalty != 1:
                logits = _penalised(logits.float(), rows, sequences, penalty)
        logits = _less_for_repeats(logits, sequences)
        largest, tokens = logits.max(-1)  # several times as fast as argmax on a CPU
        rows_by_settings: dict[tuple[Sampling, float], list[int]] = defaultdict(list)
        for row, sequence in enumerate(sequences):
            settings = sequence.sampling or self.settings
            if settings.temperature:
                rows_by_settings[settings, sequence.min_p].append(row)
        for (settings, min_p), rows in rows_by_settings.items():
            places = to_device(np.array(rows), logits.device)
            probabilities = _probabilities(logits[places].float(), settings, min_p)
            tokens[places] = _drawn(probabilities, [sequences[row] for row in rows])
        return torch.where(largest.isfinite(), tokens, NO_TOKEN)


def _penalised(
    scores: Tensor, rows: list[int], sequences: list[Sequence], penalty: float
) -> Tensor:
    width = scores.shape[1]
    places = []
    for row in rows:
        places += [row * width + token for token in sequences[row].seen_tokens()]
    seen = to_device(np.array(places), scores.device)
    values = scores.take(seen)
    return scores.put(seen, torch.where(values < 0, values * penalty, values / penalty))


def _less_for_repeats(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """OpenAI's two penalties, which count the answer's tokens and not the prompt's."""
    places = []
    amounts = []
    for row, sequence in enumerate(sequences):
        if sequence.output and (sequence.frequency_penalty or sequence.presence_penalty):
            tokens, counts = np.unique(sequence.output, return_counts=True)
            places.append(row * logits.shape[1] + tokens)
            amounts.append(counts * sequence.frequency_penalty + sequence.presence_penalty)
    if not places:
        return logits
    scores = logits.float()
    seen = to_device(np.concatenate(places), scores.device)
    penalties = to_device(np.concatenate(amounts, dtype=np.float32), scores.device)
    return scores.put(seen, scores.take(seen) - penalties)


def _within_grammars(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """The logits, with minus infinity for each token that a row's guide rules out."""
    masks = {}
    for row, sequence in enumerate(sequences):
        if sequence.guide:
            mask = sequence.guide.allowed()
            if mask:
                masks[row] = mask
    if not masks:
        return logits
    width = logits.shape[1]
    mask_bytes = (width + 7) // 8
    packed = np.full((len(logits), mask_bytes), 255, np.uint8)
    for row, mask in masks.items():
        packed[row] = np.frombuffer(mask[:mask_bytes].ljust(mask_bytes, b"\0"), np.uint8)
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=logits.device)
    allowed = (to_device(packed, logits.device)[..., None] & bits).flatten(1)[:, :width]
    return logits.masked_fill(allowed == 0, -torch.inf)


def _probabilities(scores: Tensor, settings: Sampling, min_p: float) -> Tensor:
    temperature = min(max(settings.temperature, COLDEST), HOTTEST)
    scores = (scores - scores.amax(-1, keepdim=True)) / temperature
    if settings.top_k:
        least = scores.topk(min(settings.top_k, scores.shape[-1])).values[:, -1:]
        scores = scores.masked_fill(scores < least, -torch.inf)
    probabilities = scores.softmax(-1)
    if settings.top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        unlikely = ranked.cumsum(-1) - ranked >= settings.top_p
        ranked[:, 1:].masked_fill_(
            unlikely[:, 1:], 0
        )  # the likeliest stays, however small top_p is
        probabilities.scatter_(-1, order, ranked)
    if min_p:
        least = min_p * probabilities.amax(-1, keepdim=True)
        probabilities.masked_fill_(probabilities < least, 0)
    return probabilities


def _drawn(probabilities: Tensor, sequences: list[Sequence]) -> Tensor:
    """Racing exponential clocks. Unlike a cumulative sum, that rarely changes its pick when
    rounding moves the logits a little, as it does from one batch to another.
    """
    clocks = torch.empty_like(probabilities)
    generator = torch.Generator(clocks.device if clocks.is_cuda else "cpu")
    for row, sequence in zip(clocks, sequences, strict=True):
        digest = blake3(sequence.seed + len(sequence.output).to_bytes(8)).digest(7)
        generator.manual_seed(int.from_bytes(digest))
        row.exponential_(generator=generator)
    return (probabilities / clocks.clamp_(min=1e-30)).argmax(-1)
