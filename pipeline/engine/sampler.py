"""Picks the next tokens. A row's randomness depends on its seed alone, never on its batch."""

import torch
from blake3 import blake3
from torch import Tensor

from mmbatch.pipeline.engine.sequence import Sequence
from mmbatch.pipeline.settings import Sampling


def sample(logits: Tensor, sequences: list[Sequence], sampling: Sampling) -> list[int]:
    if sampling.temperature == 0:
        return logits.argmax(-1).tolist()
    scores = logits.float()
    scores = (scores - scores.amax(-1, keepdim=True)) / sampling.temperature
    if sampling.top_k:
        least = scores.topk(min(sampling.top_k, scores.shape[-1])).values[:, -1:]
        scores = scores.masked_fill(scores < least, -torch.inf)
    probabilities = scores.softmax(-1)
    if sampling.top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        ranked[ranked.cumsum(-1) - ranked >= sampling.top_p] = 0
        probabilities.scatter_(-1, order, ranked)
    # Racing exponential clocks, unlike a cumulative sum, rarely changes its pick when rounding
    # moves the logits a little, as it does from one batch to another.
    clocks = torch.empty_like(probabilities)
    generator = torch.Generator(logits.device)
    for row, sequence in zip(clocks, sequences, strict=True):
        draw = blake3(sequence.seed + len(sequence.output).to_bytes(8)).digest(7)
        row.exponential_(generator=generator.manual_seed(int.from_bytes(draw)))
    return (probabilities / clocks.clamp_(min=1e-30)).argmax(-1).tolist()
