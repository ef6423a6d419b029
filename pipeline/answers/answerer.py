"""Turns a task's answer keys into the engine's rules, and an ended sequence into an answer."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import llguidance

from mmbatch.models.errors import JobError, RowError, cause_of
from mmbatch.models.families.base import Family
from mmbatch.models.inputs import reasoning
from mmbatch.pipeline.answers.grammar import grammar_of
from mmbatch.pipeline.answers.guides import GrammarGuide, LoopGuide, StopGuide
from mmbatch.pipeline.answers.line_settings import LineSettings
from mmbatch.pipeline.answers.schema_types import arrow_type, fitted
from mmbatch.pipeline.answers.thoughts import ThoughtGuide
from mmbatch.pipeline.answers.vocabulary import MARK_TOKENS, Vocabulary
from mmbatch.pipeline.engine.choice_tree import ChoiceTree
from mmbatch.pipeline.engine.sequence import Guide, Rules, Sequence
from mmbatch.pipeline.engine.timestamps import Timed
from mmbatch.pipeline.request import Answer, packed_details, segment_record
from mmbatch.pipeline.settings import AnswerSettings, Sampling

GuideFactory = Callable[[], Guide]


class Answerer:
    """One task's rules for the engine, and the reading of what the engine gives back.

    A row that can't be answered gets a failed `Answer`, and raises nothing. `rules` are
    those of the answer itself. `Passes` adds the reasoning before it, and the retries.
    """

    def __init__(self, settings: LineSettings, vocabulary: Vocabulary, *, typed: bool) -> None:
        """`typed` says that the answer must fit its schema's Arrow type."""
        self.settings = settings
        self.vocabulary = vocabulary
        self._type = None
        if typed and settings.schema_:
            self._type = arrow_type(settings.schema_)
        sampling = Sampling(**{name: getattr(settings, name) for name in Sampling.model_fields})
        tree = None
        if settings.choices:
            tree = ChoiceTree(settings.choices, vocabulary.encode)
        new_guide = self._guide_factory()
        self.rules = Rules(
            sampling,
            settings.logprobs,
            self._watching_for_loops(new_guide),
            tree,
            settings.min_p,
            settings.repetition_penalty,
            settings.frequency_penalty,
            settings.presence_penalty,
            retries=settings.loops == "retry",
        )
        self._is_constrained = bool(tree or _grammar(settings))
        self.thinking_rules = None
        stops_wait = settings.reasoning == "separate" and new_guide is not None
        if stops_wait or (settings.may_think and self._is_constrained):
            thought_guide = self._watching_for_loops(partial(ThoughtGuide, vocabulary))
            self.thinking_rules = replace(self.rules, new_guide=thought_guide, choices=None)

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
            if self.settings.schema_:
                return _generated(sequence, self._json(sequence))
            if sequence.timed:
                return self._timed(sequence, sequence.timed)
            return self._free_text(sequence)
        except RowError as error:
            return Answer.failed("generate", str(error))

    def answer_without_room(self, thought: Sequence) -> Answer:
        """For reasoning that has left no tokens for the answer."""
        if not self._is_constrained:
            return self._free_text(thought)._replace(finish_reason="length")
        limit = f"max_tokens ({thought.max_tokens}); raise it"
        if thought.max_tokens != self.settings.max_tokens:
            limit = "the model's context length"
        return Answer.failed("generate", f"the reasoning left no room for the answer in {limit}")

    def _watching_for_loops(self, new_guide: GuideFactory | None) -> GuideFactory | None:
        if self.settings.loops == "keep":
            return new_guide
        words = self.vocabulary
        return partial(LoopGuide, words.ends_in_loop, new_guide, words.first_timestamp_token)

    def _guide_factory(self) -> GuideFactory | None:
        settings = self.settings
        grammar = _grammar(settings)
        if grammar:
            matcher = llguidance.LLMatcher(self.vocabulary.for_grammars, grammar, log_level=0)
            if matcher.is_error():
                raise JobError(f"The schema can't be enforced: {matcher.get_error():.300}")
            return partial(GrammarGuide, matcher)
        if settings.stop or settings.stop_token_ids:
            to_text = self.vocabulary.to_text
            return partial(StopGuide, settings.stop, settings.stop_token_ids, to_text)
        return None

    def _free_text(self, sequence: Sequence) -> Answer:
        vocabulary = self.vocabulary
        text = vocabulary.to_text(sequence.output)
        start = vocabulary.to_text_with_marks(sequence.output[:MARK_TOKENS])
        marks = vocabulary.left_open(sequence.prompt) or reasoning.opened_by(start)
        if marks is None:
            return _generated(sequence, self._before_stop(text))
        split = reasoning.split(vocabulary.to_text_with_marks(sequence.output), marks)
        if self.settings.reasoning == "separate":
            return _generated(sequence, self._before_stop(split.answer), reasoning=split.reasoning)
        holds_reasoning = True if split.reasoning else None
        return _generated(sequence, self._before_stop(text), holds_reasoning=holds_reasoning)

    def _timed(self, sequence: Sequence, timed: Timed) -> Answer:
        segments = []
        response = ""
        for start, end, tokens in timed.segments:
            text = self.vocabulary.to_text(tokens)
            response += text
            if text.strip():
                segments.append(segment_record(start, end, text))
        return _generated(sequence, response.strip(), segments=segments, language=timed.language)

    def _before_stop(self, text: str) -> str:
        stop_starts = [text.index(stop) for stop in self.settings.stop if stop in text]
        return text[: min(stop_starts, default=len(text))].strip()

    def _json(self, sequence: Sequence) -> str:
        if sequence.finish_reason == "repetition":
            raise RowError(
                "the JSON answer repeats itself; bound the schema with maxLength and maxItems, "
                "or set `loops: keep` if such answers are right"
            )
        if sequence.finish_reason == "length":
            if sequence.max_tokens != (sequence.sampling or self.settings).max_tokens:
                raise RowError("the JSON answer was cut off by the model's context length")
            raise RowError(
                f"the JSON answer was cut off by max_tokens ({self.settings.max_tokens}); raise "
                "it, or bound the schema with maxLength and maxItems"
            )
        ends = self.vocabulary.for_grammars.eos_tokens
        tokens = [token for token in sequence.output if token not in ends]
        text = self.vocabulary.for_grammars.decode_str(tokens).strip()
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


def _generated(
    sequence: Sequence, response: str, **details: list[Any] | str | bool | None
) -> Answer:
    return Answer(
        response=response,
        finish_reason=str(sequence.finish_reason),
        prompt_tokens=sequence.prompt_length,
        output_tokens=len(sequence.output),
        details=packed_details(logprobs=sequence.logprobs, **details),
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
