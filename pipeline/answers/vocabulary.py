"""A model's tokens, as the rules of an answer need them."""

from functools import cached_property
from typing import Any

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from mmbatch.models.families.base import Family
from mmbatch.models.inputs import reasoning
from mmbatch.models.inputs.layout import Prompt
from mmbatch.pipeline.answers import loops

MARK_TOKENS = 32  # more than any mark of reasoning takes, with the space around it


class Vocabulary:
    def __init__(self, family: Family) -> None:
        self._family = family
        self.to_text = family.answer_text

    @property
    def end_tokens(self) -> frozenset[int]:
        return self._family.end_tokens

    @property
    def first_timestamp_token(self) -> int | None:
        return self._family.first_timestamp_token

    def encode(self, text: str) -> list[int]:
        tokenizer = self._family.tokenizer
        return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    def encode_with_marks(self, text: str) -> list[int]:
        return list(self._family.tokenizer.encode(text, add_special_tokens=False))

    def to_text_with_marks(self, tokens: list[int]) -> str:
        """Like `to_text`, but the marks of reasoning stay even if they are special tokens."""
        shown = [token for token in tokens if token not in self._hidden_tokens]
        return str(self._family.tokenizer.decode(shown, skip_special_tokens=False))

    def left_open(self, prompt: Prompt) -> reasoning.Marks | None:
        tail = prompt.token_ids[-MARK_TOKENS:]
        return reasoning.left_open(self._family.tokenizer.decode(tail, skip_special_tokens=False))

    def ends_in_loop(self, tokens: list[int]) -> bool:
        """Special tokens count: a document model writes its tables and places with them."""
        tail = tokens[-loops.WINDOW :]
        text = self._family.tokenizer.decode(tail, skip_special_tokens=False)
        return loops.ends_in_loop(text.removesuffix("\ufffd"))  # the first bytes of a character

    @cached_property
    def for_grammars(self) -> Any:
        """`llguidance.hf` does the same, but it imports transformers."""
        tokenizer = self._family.tokenizer
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        ends = sorted(self._family.end_tokens) or tokenizer.eos_token_id
        return LLTokenizer(backend.to_str(), eos_token=ends)

    @cached_property
    def _hidden_tokens(self) -> set[int]:
        hidden = set()
        for number, token in self._family.tokenizer.added_tokens_decoder.items():
            is_mark = any(
                marks.opening.startswith(token.content) or marks.closing == token.content
                for marks in reasoning.MARKS
            )
            if token.special and not is_mark and not self.to_text([number]):
                hidden.add(number)
        return hidden
