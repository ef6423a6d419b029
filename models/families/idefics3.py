"""Idefics3, such as granite-docling: SmolVLM's layers and tiles, without video."""

from collections.abc import Sequence
from functools import cached_property

from mmbatch.models.families.smolvlm import SmolVLM


class Idefics3(SmolVLM):
    def placeholders(self) -> dict[str, str]:
        return {"image": self.processor.image_token}

    def answer_text(self, token_ids: Sequence[int]) -> str:
        """A document model's tags are special tokens, and belong to its answer."""
        kept = [token for token in token_ids if token not in self._silent_tokens]
        return str(self.tokenizer.decode(kept, skip_special_tokens=False))

    @cached_property
    def _silent_tokens(self) -> set[int | None]:
        tokenizer = self.tokenizer
        end_of_turn = tokenizer.get_added_vocab().get("<end_of_utterance>")
        return {*self.end_tokens, end_of_turn, tokenizer.eos_token_id, tokenizer.pad_token_id}
