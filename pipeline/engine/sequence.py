"""One request inside the engine, and the rules by which it is answered."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from mmbatch.models.inputs.layout import Ints, Prompt
from mmbatch.pipeline.engine.cache.block_keys import BlockChain
from mmbatch.pipeline.engine.choice_tree import Branch, ChoiceTree, LogProbabilities
from mmbatch.pipeline.engine.timestamps import Timed
from mmbatch.pipeline.settings import Sampling

NO_TOKEN = -1
"""What the sampler gives for logits that are not finite. It fails the sequence's row."""

FIRST_AWAITED = -2
"""Less a row of the sampler's, it stands in `output` for that row's token until the host has it."""


class Guide(Protocol):
    """Follows one sequence. It may rule tokens out, append some, and end the sequence."""

    def allowed(self) -> bytes | None:
        """For each token of the vocabulary, a bit that says whether it may come next."""

    def follow(self, sequence: "Sequence") -> None:
        """Called at the start, and after each sampled token."""


@dataclass(frozen=True)
class Rules:
    """How a request is answered. Many requests share one, so it holds no state of theirs."""

    sampling: Sampling
    logprobs: bool = False
    new_guide: Callable[[], Guide] | None = None
    choices: ChoiceTree | None = None
    min_p: float = 0.0
    repetition_penalty: float | None = None  # None for the model's own
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    retries: bool = False  # whether an answer that loops is tried again


@dataclass(eq=False)
class Sequence:
    """A prompt and the tokens after it. It has ended once it has a `finish_reason`.

    `computed` never passes `length`. Only a running sequence has `blocks`.
    """

    name: bytes
    prompt: Prompt
    chain: BlockChain | None  # None keeps it out of the prefix cache
    max_tokens: int
    seed: bytes = b""
    output: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose KV is in `blocks` once the scheduled step has run
    finish_reason: Literal["stop", "length", "repetition", "no room", "stuck"] | None = None
    sampling: Sampling | None = None  # None for the sampler's own
    min_p: float = 0.0
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    is_joined: bool = False  # from windows, each of which has had its own retries
    timed: Timed | None = None  # if those had timestamps
    guide: Guide | None = None
    logprobs: list[float] | None = None
    branch: Branch | None = None  # with one, `output` holds its tokens, and none is sampled
    spans: tuple[range, ...] = ()  # of the prompt, whose tokens all see each other
    scores: LogProbabilities | None = None  # of the tree's nodes, shared by a row's branches
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.prompt.token_ids)

    @classmethod
    def under(
        cls,
        rules: Rules,
        name: bytes,
        prompt: Prompt,
        chain: BlockChain | None,
        room: int,
        seed: bytes,
    ) -> "Sequence":
        """`room` is what the model's context leaves for the answer."""
        sequence = cls(name, prompt, chain, min(rules.sampling.max_tokens, room), seed)
        sequence.sampling = rules.sampling
        sequence.min_p = rules.min_p
        sequence.repetition_penalty = rules.repetition_penalty
        sequence.frequency_penalty = rules.frequency_penalty
        sequence.presence_penalty = rules.presence_penalty
        if rules.logprobs:
            sequence.logprobs = []
        if rules.new_guide:
            sequence.guide = rules.new_guide()
            sequence.guide.follow(sequence)
        return sequence

    @property
    def length(self) -> int:
        return self.prompt_length + len(self.output)

    @property
    def first_with_logits(self) -> int:
        """From this token on, the prefix cache can't stand in for computing."""
        if self.branch:
            return self.prompt_length - 1
        return self.length - 1

    @property
    def extent(self) -> int:
        """Its length to the rotary embedding. A branch is scored as the prompt alone would be."""
        return self.first_with_logits + 1

    @property
    def is_spoiled(self) -> bool:
        """Whether its logits were not finite. Ask only once it has ended."""
        if self.branch and self.scores is not None:
            return not np.isfinite(self.scores[self.branch.nodes]).all()
        return NO_TOKEN in self.output

    def span_across(self, cut: int) -> range | None:
        """The span that a cut before token `cut` would split."""
        for span in self.spans:
            if span.start < cut < span.stop:
                return span
        return None

    def take_back_end(self) -> None:
        """Make a spoiled sequence what it was before its last step."""
        self.finish_reason = None
        if not self.branch:
            self.output.pop()
            if self.logprobs:
                self.logprobs.pop()

    def append(self, token: int, end_tokens: frozenset[int]) -> None:
        self.output.append(token)
        if token == NO_TOKEN:
            self.finish_reason = "stop"
            return
        if token in end_tokens:
            self.finish_reason = "stop"
        elif len(self.output) >= self.max_tokens:
            self.finish_reason = "length"
        if self.guide:
            self.guide.follow(self)

    def seen_before_answer(self) -> set[int]:
        """What a repetition penalty counts besides the answer."""
        return set(self.prompt.token_ids)

    def tokens(self, start: int, stop: int) -> list[int]:
        prompt_length = self.prompt_length
        generated = self.output[max(start - prompt_length, 0) : max(stop - prompt_length, 0)]
        return self.prompt.token_ids[start:stop] + generated

    def positions(self, start: int, stop: int) -> Ints:
        """[tokens, 3]. A branch's tokens lie as deep behind the prompt as they are in the tree."""
        positions = self.prompt.positions_of(start, stop)
        prompt_length = self.prompt_length
        if self.branch and stop > prompt_length:
            places = np.arange(max(start - prompt_length, 0), stop - prompt_length)
            positions[-len(places) :] += (self.branch.depths[places] - places)[:, None]
        return positions
