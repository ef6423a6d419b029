"""Picks the next tokens. A row's randomness depends on its seed alone, never on its batch."""

from collections import defaultdict

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from mmbatch.models.hardware import start_copy_to_host, to_device
from mmbatch.pipeline.engine.arrays.penalties import Penalties
from mmbatch.pipeline.engine.sequence import NO_TOKEN, Sequence
from mmbatch.pipeline.settings import Sampling

# Beyond these, a temperature would be zero or infinite in float32, and make NaN of good logits.
COLDEST = 1e-30
HOTTEST = 1e30


class Picks:
    """A step's tokens: on the device at once, and on their way to the host."""

    def __init__(self, sequences: list[Sequence], tokens: Tensor, logprobs: Tensor | None) -> None:
        self.sequences = sequences
        self.tokens = tokens
        tensors = {"tokens": tokens}
        if logprobs is not None:
            tensors["logprobs"] = logprobs
        self._wait = start_copy_to_host(tensors)

    def read(self) -> list[int]:
        """Waits for the device. Notes the log-probabilities, in the sequences that keep them."""
        tensors = self._wait()
        if "logprobs" in tensors:
            for sequence, value in zip(self.sequences, tensors["logprobs"].tolist(), strict=True):
                if sequence.logprobs is not None:
                    sequence.logprobs.append(value)
        return tensors["tokens"].tolist()


class Sampler:
    """It works on the logits' device."""

    def __init__(
        self, settings: Sampling, end_tokens: frozenset[int], repetition_penalty: float = 1.0
    ) -> None:
        """The end tokens and the penalty are the model's own, which transformers applies too."""
        self.settings = settings
        self.end_tokens = end_tokens
        self._penalties = Penalties(repetition_penalty)

    def __call__(self, logits: Tensor, sequences: list[Sequence]) -> list[int]:
        return self.start(logits, sequences).read()

    def start(self, logits: Tensor, sequences: list[Sequence]) -> Picks:
        """It does not wait for the device."""
        logits = _within_grammars(logits, sequences)
        tokens = self.pick(logits, sequences)
        logprobs = None
        if any(sequence.logprobs is not None for sequence in sequences):
            every_logprob = logits.float().log_softmax(-1)
            logprobs = every_logprob.gather(1, tokens.clamp(min=0).unsqueeze(1)).squeeze(1)
        return Picks(sequences, tokens, logprobs)

    def pick(self, logits: Tensor, sequences: list[Sequence]) -> Tensor:
        """Minus infinity only rules a token out, and any NaN becomes its row's largest logit."""
        logits = self._penalties(logits, sequences)
        largest, tokens = _largest(logits)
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


def _largest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's value and its first place."""
    if not logits.is_cpu:
        return logits.max(-1)
    places = torch.from_numpy(logits.float().numpy().argmax(-1))  # torch's is not vectorised
    return logits.gather(1, places.unsqueeze(1)).squeeze(1), places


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
