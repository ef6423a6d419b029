"""A first pass in which the model only reasons, before the answer's form applies."""

from dataclasses import replace
from typing import NamedTuple

from mmbatch.models.inputs import reasoning
from mmbatch.models.inputs.layout import Prompt
from mmbatch.pipeline.answers.vocabulary import MARK_TOKENS, Vocabulary
from mmbatch.pipeline.engine.sequence import Sequence


class ThoughtGuide:
    """Ends a sequence with its reasoning, or as soon as it begins with anything else."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._marks: reasoning.Marks | None = None

    def allowed(self) -> None:
        return None

    def follow(self, sequence: Sequence) -> None:
        if not sequence.output:
            self._marks = self._vocabulary.left_open(sequence.prompt)
            return
        tail = self._vocabulary.to_text_with_marks(sequence.output[-MARK_TOKENS:])
        self._marks = self._marks or reasoning.opened_by(tail)
        if self._marks:
            has_ended = self._marks.closing in tail
        else:
            has_ended = not reasoning.may_open(tail) or len(sequence.output) >= MARK_TOKENS
        if has_ended:
            sequence.finish_reason = "stop"


class Thought(NamedTuple):
    text: str | None
    tokens: list[int]  # up to where the answer begins
    logprobs: list[float]  # one for each token, if the sequence kept them
    finish_reason: str

    @classmethod
    def of(cls, ended: Sequence, vocabulary: Vocabulary) -> "Thought | None":
        """None if the model did not reason. A block that it left open is closed for it."""
        to_text = vocabulary.to_text_with_marks
        tokens = [token for token in ended.output if token not in vocabulary.end_tokens]
        written = to_text(tokens)
        marks = vocabulary.left_open(ended.prompt) or reasoning.opened_by(written)
        if marks is None:
            return None
        whole = written.partition(marks.closing)[0] + marks.closing + marks.gap
        while not whole.startswith(to_text(tokens)):  # a token may reach past the mark
            tokens.pop()
        added = vocabulary.encode_with_marks(whole.removeprefix(to_text(tokens)))
        logprobs = (ended.logprobs or [])[: len(tokens)] + [0.0] * len(added)
        text = reasoning.split(written, marks).reasoning
        return cls(text, tokens + added, logprobs, str(ended.finish_reason))

    def after(self, prompt: Prompt) -> Prompt:
        token_ids = prompt.token_ids + self.tokens
        positions = None
        if prompt.positions is not None:
            positions = prompt.positions_of(0, len(token_ids))
        return replace(prompt, token_ids=token_ids, positions=positions)
