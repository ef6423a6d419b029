"""One request inside the engine."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from mmbatch.models.layout import Prompt
from mmbatch.pipeline.engine.block_keys import BlockChain


@dataclass(eq=False)
class Sequence:
    name: bytes
    prompt: Prompt
    chain: BlockChain | None  # None keeps it out of the prefix cache
    max_tokens: int
    seed: bytes = b""
    output: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose KV is in `blocks` once the scheduled step has run
    outcome: Literal["stop", "length", "no room"] | None = None

    @property
    def prompt_length(self) -> int:
        return len(self.prompt.token_ids)

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.output)

    def append(self, token: int, end_tokens: frozenset[int]) -> None:
        self.output.append(token)
        if token in end_tokens or len(self.output) >= self.max_tokens:
            self.outcome = "stop" if token in end_tokens else "length"

    def seen_tokens(self) -> set[int]:
        return self._prompt_tokens.union(self.output)

    @cached_property
    def _prompt_tokens(self) -> set[int]:
        return set(self.prompt.token_ids)

    def tokens(self, start: int, stop: int) -> list[int]:
        skip = self.prompt_length
        generated = self.output[max(start - skip, 0) : max(stop - skip, 0)]
        return self.prompt.token_ids[start:stop] + generated
