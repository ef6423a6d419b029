"""A stand-in for those of transformers' tokenizers that only pass calls on to `tokenizers`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

Record = dict[str, Any]
PASSED_ON = (
    *("encode", "_encode_plus", "decode", "_decode", "added_tokens_decoder", "get_added_vocab"),
    *("apply_chat_template", "get_chat_template", "special_tokens_map", "clean_up_tokenization"),
)


class RememberedTokenizer:
    """It has the part of their interface that the engine's stages use."""

    def __init__(self, record: Record) -> None:
        self.backend_tokenizer = Tokenizer.from_str(record["backend"])
        self.backend_tokenizer.no_truncation()
        self.backend_tokenizer.no_padding()
        self.eos_token_id: int | None = record["eos_token_id"]
        self.pad_token_id: int | None = record["pad_token_id"]
        self._special_tokens: dict[str, str] = record["special_tokens"]

    @property
    def added_tokens_decoder(self) -> dict[int, AddedToken]:
        return dict(self.backend_tokenizer.get_added_tokens_decoder())

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: number for number, token in self.added_tokens_decoder.items()}

    def encode(
        self, text: str, *, add_special_tokens: bool, split_special_tokens: bool = False
    ) -> list[int]:
        self.backend_tokenizer.encode_special_tokens = split_special_tokens
        return list(self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str(self.backend_tokenizer.decode(list(token_ids), skip_special_tokens))

    @cached_property
    def apply_chat_template(self) -> Any:
        """transformers' own, for text. It takes nothing from a tokenizer but its special tokens."""
        from transformers import TokenizersBackend

        empty = TokenizersBackend(
            tokenizer_object=Tokenizer(models.BPE()), extra_special_tokens=self._special_tokens
        )
        return empty.apply_chat_template


def tokenizer_record(tokenizer: Any) -> Record | None:
    """None for a tokenizer that does more than the stand-in would."""
    if not _only_passes_on(tokenizer):
        return None
    return {
        "backend": tokenizer.backend_tokenizer.to_str(),
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "special_tokens": tokenizer.special_tokens_map,
    }


def _only_passes_on(tokenizer: Any) -> bool:
    from transformers import TokenizersBackend

    for name in PASSED_ON:
        if getattr(type(tokenizer), name, None) is not getattr(TokenizersBackend, name, None):
            return False
    if tokenizer.split_special_tokens or isinstance(tokenizer.chat_template, dict):
        return False
    return not tokenizer.clean_up_tokenization_spaces or _keeps_spaces(tokenizer)


def _keeps_spaces(tokenizer: Any) -> bool:
    """Many tokenizers ask for spaces to be cleaned up, and transformers may pass over that."""
    return " ," in tokenizer.decode(tokenizer.encode("a , b", add_special_tokens=False))
