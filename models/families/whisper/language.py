"""Settles a recording's language from what the model makes of each of its windows."""

from typing import Any

import torch
from torch import Tensor


def language_votes(opening_logits: Tensor, generation: Any) -> Tensor:
    """[windows, languages], from the logits that follow each window's first token.

    The model names a language for music and noise too, but it doubts that language, or that there
    is speech. The high power lets one sure window outweigh very many such guesses.
    """
    logits = opening_logits.cpu().double()
    speech = 1 - logits.softmax(-1)[:, generation.no_timestamps_token_id - 1]
    languages = logits[:, _language_tokens(generation)].softmax(-1)
    return (speech[:, None] * languages) ** 8


def settled_language(votes: list[Tensor], generation: Any) -> int:
    """The language's token."""
    return _language_tokens(generation)[int(torch.cat(votes).sum(0).argmax())]


def language_code(start_tokens: list[int], generation: Any) -> str | None:
    """Of start tokens for timestamps, such as "en". None while the language is open."""
    if len(start_tokens) == 1:  # an English-only model names none
        return "en"
    codes = {number: token.strip("<|>") for token, number in generation.lang_to_id.items()}
    return codes.get(start_tokens[1])


def _language_tokens(generation: Any) -> list[int]:
    return sorted(generation.lang_to_id.values())
