"""Turns a task's answer keys into the engine's rules, and an ended sequence into an answer."""

import json
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial
from typing import Any

import llguidance
import llguidance.hf
import numpy as np

from mmbatch.models.errors import JobError, RowError, cause_of
from mmbatch.models.families.base import Family
from mmbatch.pipeline.answers.grammar import grammar_of
from mmbatch.pipeline.answers.schema_types import arrow_type, fitted
from mmbatch.pipeline.engine.choice_tree import ChoiceTree
from mmbatch.pipeline.engine.guides import GrammarGuide, StopGuide
from mmbatch.pipeline.engine.sequence import Guide, Rules, Sequence
from mmbatch.pipeline.request import Answer, packed_details
from mmbatch.pipeline.settings import AnswerSettings, Sampling


class Vocabulary:
    """A model's tokens, as the rules need them."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self.to_text = partial(family.tokenizer.decode, skip_special_tokens=True)

    def encode(self, text: str) -> list[int]:
        tokenizer = self._family.tokenizer
        return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    @cached_property
    def for_grammars(self) -> Any:
        ends = sorted(self._family.end_tokens) or None
        return llguidance.hf.from_tokenizer(self._family.tokenizer, eos_token=ends)


class Answerer:
    def __init__(self, settings: AnswerSettings, vocabulary: Vocabulary, typed: bool) -> None:
        """`typed` says that the answer must fit its schema's Arrow type."""
        self._settings, self._vocabulary = settings, vocabulary
        self._type = arrow_type(settings.schema_) if typed and settings.schema_ else None
        sampling = Sampling(**{name: getattr(settings, name) for name in Sampling.model_fields})
        tree = ChoiceTree(settings.choices, vocabulary.encode) if settings.choices else None
        self.rules = Rules(sampling, settings.logprobs, self._guide(), tree)

    def answer(self, sequence: Sequence) -> Answer:
        try:
            if sequence.finish_reason == "no room":
                raise RowError(
                    f"the row needs at least {sequence.length} tokens of KV cache, more than there "
                    "are; raise engine.kv_tokens"
                )
            if self.rules.choices:
                return self._chosen(sequence, self.rules.choices)
            text = self._json(sequence) if self._settings.schema_ else self._text(sequence)
        except RowError as error:
            return Answer.failed("generate", str(error))
        counts = sequence.prompt_length, len(sequence.output)
        details = packed_details(logprobs=sequence.logprobs)
        return Answer(text, str(sequence.finish_reason), *counts, None, details)

    def _guide(self) -> Callable[[], Guide] | None:
        settings, vocabulary = self._settings, self._vocabulary
        if not settings.schema_:
            return partial(StopGuide, settings.stop, vocabulary.to_text) if settings.stop else None
        matcher = llguidance.LLMatcher(
            vocabulary.for_grammars, grammar_of(settings.schema_), log_level=0
        )
        if matcher.is_error():
            raise JobError(f"The schema can't be enforced: {matcher.get_error():.300}")
        return partial(GrammarGuide, matcher)

    def _text(self, sequence: Sequence) -> str:
        text: str = self._vocabulary.to_text(sequence.output)
        stops = (text.index(stop) for stop in self._settings.stop if stop in text)
        return text[: min(stops, default=None)].strip()

    def _json(self, sequence: Sequence) -> str:
        if sequence.finish_reason == "length":
            is_capped = sequence.max_tokens == self._settings.max_tokens
            raise RowError(
                f"the JSON answer was cut off by max_tokens ({sequence.max_tokens}); raise it, or "
                "bound the schema with maxLength and maxItems"
                if is_capped
                else "the JSON answer was cut off by the model's context length"
            )
        if sequence.finish_reason == "stuck":
            raise RowError("the schema was too complex to follow to the answer's end")
        ends = self._vocabulary.for_grammars.eos_tokens
        tokens = [token for token in sequence.output if token not in ends]
        text = self._vocabulary.for_grammars.decode_str(tokens).strip()
        if self._type is None:
            return str(text)
        try:
            return json.dumps(fitted(json.loads(text), self._type))
        except json.JSONDecodeError as error:
            raise RowError(f"the answer is not JSON: {error.msg}") from None

    def _chosen(self, sequence: Sequence, tree: ChoiceTree) -> Answer:
        assert sequence.scores is not None
        if not np.isfinite(sequence.scores).all():
            raise RowError("the model's logits are not finite; try a wider `precision`")
        best, scores, logprobs = tree.decide(sequence.scores)
        details = packed_details(scores=scores, logprobs=logprobs if self.rules.logprobs else None)
        return Answer(tree.choices[best], "stop", sequence.prompt_length, 0, None, details)


class Answerers:
    """Those of the job are built at once, which may refuse it; a row's own when it comes."""

    def __init__(self, family: Family, tasks: Iterable[AnswerSettings]) -> None:
        self._vocabulary, self._tasks = Vocabulary(family), list(tasks)
        self._shared = [Answerer(task, self._vocabulary, typed=True) for task in self._tasks]
        self._own = lru_cache(64)(self._with_options)

    def __call__(self, task: int, options: str) -> Answerer:
        return self._own(task, options) if options else self._shared[task]

    def _with_options(self, task: int, options: str) -> Answerer:
        shared = self._tasks[task]
        try:
            settings = AnswerSettings.model_validate(shared.model_dump() | json.loads(options))
            return Answerer(settings, self._vocabulary, typed=shared.schema_ is not None)
        except ValueError as error:
            raise RowError(f"the row's own schema or settings: {cause_of(error)}") from error
