"""Turns a task's answer keys into the engine's rules, and an ended sequence into an answer."""

import json
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial
from typing import Any

import llguidance
import llguidance.hf

from mmbatch.models.errors import JobError, RowError, cause_of
from mmbatch.models.families.base import Family
from mmbatch.pipeline.answers.grammar import grammar_of
from mmbatch.pipeline.answers.line_settings import LineSettings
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
        self.to_text = family.answer_text

    def encode(self, text: str) -> list[int]:
        tokenizer = self._family.tokenizer
        return list(tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))

    @cached_property
    def for_grammars(self) -> Any:
        ends = sorted(self._family.end_tokens) or None
        return llguidance.hf.from_tokenizer(self._family.tokenizer, eos_token=ends)


class Answerer:
    """One task's rules for the engine, and the reading of what the engine gives back.

    A row that can't be answered gets a failed `Answer`, and raises nothing.
    """

    def __init__(self, settings: LineSettings, vocabulary: Vocabulary, *, typed: bool) -> None:
        """`typed` says that the answer must fit its schema's Arrow type."""
        self._settings = settings
        self._vocabulary = vocabulary
        self._type = None
        if typed and settings.schema_:
            self._type = arrow_type(settings.schema_)
        sampling = Sampling(**{name: getattr(settings, name) for name in Sampling.model_fields})
        tree = None
        if settings.choices:
            tree = ChoiceTree(settings.choices, vocabulary.encode)
        self.rules = Rules(
            sampling,
            settings.logprobs,
            self._guide_factory(),
            tree,
            settings.min_p,
            settings.repetition_penalty,
        )

    def answer(self, sequence: Sequence) -> Answer:
        try:
            if sequence.finish_reason == "no room":
                raise RowError(
                    f"the row needs at least {sequence.length} tokens of KV cache, more than there "
                    "are; raise engine.kv_tokens"
                )
            if sequence.is_spoiled:
                raise RowError(
                    "the model's logits are not finite; try a wider `precision`, such as float32"
                )
            if sequence.finish_reason == "stuck":
                raise RowError("the schema was too complex to follow to the answer's end")
            if self.rules.choices:
                return self._chosen(sequence, self.rules.choices)
            text = self._json(sequence) if self._settings.schema_ else self._text(sequence)
        except RowError as error:
            return Answer.failed("generate", str(error))
        return Answer(
            response=text,
            finish_reason=str(sequence.finish_reason),
            prompt_tokens=sequence.prompt_length,
            output_tokens=len(sequence.output),
            details=packed_details(logprobs=sequence.logprobs),
        )

    def _guide_factory(self) -> Callable[[], Guide] | None:
        settings = self._settings
        grammar = _grammar(settings)
        if grammar:
            matcher = llguidance.LLMatcher(self._vocabulary.for_grammars, grammar, log_level=0)
            if matcher.is_error():
                raise JobError(f"The schema can't be enforced: {matcher.get_error():.300}")
            return partial(GrammarGuide, matcher)
        if settings.stop or settings.stop_token_ids:
            to_text = self._vocabulary.to_text
            return partial(StopGuide, settings.stop, settings.stop_token_ids, to_text)
        return None

    def _text(self, sequence: Sequence) -> str:
        text: str = self._vocabulary.to_text(sequence.output)
        stop_starts = [text.index(stop) for stop in self._settings.stop if stop in text]
        return text[: min(stop_starts, default=len(text))].strip()

    def _json(self, sequence: Sequence) -> str:
        if sequence.finish_reason == "length":
            if sequence.max_tokens != self._settings.max_tokens:
                raise RowError("the JSON answer was cut off by the model's context length")
            raise RowError(
                f"the JSON answer was cut off by max_tokens ({sequence.max_tokens}); raise it, or "
                "bound the schema with maxLength and maxItems"
            )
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
        decision = tree.decide(sequence.scores)
        logprobs = decision.logprobs if self.rules.logprobs else None
        return Answer(
            response=tree.choices[decision.best],
            finish_reason="stop",
            prompt_tokens=sequence.prompt_length,
            output_tokens=0,
            details=packed_details(scores=decision.probabilities, logprobs=logprobs),
        )


def _grammar(settings: LineSettings) -> str | None:
    if settings.schema_:
        return grammar_of(settings.schema_)
    if settings.guided_choice:
        return llguidance.grammar_from("choice", json.dumps(settings.guided_choice))
    if settings.guided_regex:
        return llguidance.grammar_from("regex", settings.guided_regex)
    return None


class Answerers:
    """Gives the answerer for a request's task and options.

    The tasks' answerers are built at once, so bad settings refuse the job. One for a row's own
    options is built when that row comes, and fails only that row.
    """

    def __init__(self, family: Family, tasks: Iterable[AnswerSettings]) -> None:
        self._vocabulary = Vocabulary(family)
        self._tasks = [LineSettings.model_construct(**dict(task)) for task in tasks]
        self._by_task = [Answerer(task, self._vocabulary, typed=True) for task in self._tasks]
        self._by_options = lru_cache(64)(self._with_options)

    def __call__(self, task: int, options: str) -> Answerer:
        if options:
            return self._by_options(task, options)
        return self._by_task[task]

    def _with_options(self, task: int, options: str) -> Answerer:
        shared = self._tasks[task]
        try:
            settings = LineSettings.model_validate(shared.model_dump() | json.loads(options))
            return Answerer(settings, self._vocabulary, typed=shared.schema_ is not None)
        except ValueError as error:
            raise RowError(f"the row's own schema or settings: {cause_of(error)}") from error
