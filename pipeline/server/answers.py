"""Makes an answer of a server's reply. A server may ignore any rule, so each is checked here."""

import json
import logging
import re
from functools import cache
from typing import NoReturn

from jsonschema.exceptions import best_match

from mmbatch.models.errors import RowError
from mmbatch.models.inputs.reasoning import split_without_prompt
from mmbatch.pipeline.answers.line_settings import LineSettings
from mmbatch.pipeline.answers.loops import loop_end
from mmbatch.pipeline.answers.schema_types import arrow_type, fitted
from mmbatch.pipeline.request import Answer, packed_details
from mmbatch.pipeline.server.choices import ChoiceReader
from mmbatch.pipeline.server.replies import ChatReply, Completion, Usage
from mmbatch.pipeline.server.schemas import validator_of

LOOPED = "repetition"
_CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
logger = logging.getLogger("mmbatch")


class ReplyReader:
    """For one task, or one row's own settings. A reply that is no answer is a `RowError`."""

    def __init__(self, settings: LineSettings, *, typed: bool) -> None:
        """`typed` says that the answer must fit its schema's Arrow type."""
        self.settings = settings
        self._warn_once = cache(logger.warning)
        self._type = None
        if settings.schema_:
            self._validator = validator_of(settings.schema_)
            if typed:
                self._type = arrow_type(settings.schema_)

    def answer(self, reply: ChatReply) -> Answer:
        completion = reply.choices[0]
        usage = reply.usage or Usage()
        _check_is_answer(completion)
        reasoning, text = self._reasoning_and_text(completion)
        is_separate = self.settings.reasoning == "separate"
        finish_reason = completion.finish_reason
        if finish_reason not in ("length", LOOPED):
            finish_reason = "stop"
        scores = None
        if self.settings.choices:
            response, scores = self._chosen(completion, reasoning, text)
            finish_reason = "stop"
        elif self.settings.schema_:
            response = self._json(text, finish_reason)
        else:
            self._check_form(text, finish_reason)
            response = self.up_to_stop(text)
            if reasoning and not is_separate:
                response = f"<think>\n{reasoning}\n</think>\n\n{response}".strip()
        details = packed_details(
            scores=scores,
            logprobs=self._logprobs(completion),
            reasoning=reasoning if is_separate and reasoning else None,
        )
        counts = usage.prompt_tokens or 0, usage.completion_tokens or 0
        return Answer(response, finish_reason, *counts, details=details)

    def up_to_stop(self, text: str) -> str:
        starts = [text.index(stop) for stop in self.settings.stop if stop in text]
        return text[: min(starts, default=len(text))].strip()

    def _reasoning_and_text(self, completion: Completion) -> tuple[str, str]:
        """Some servers parse the reasoning out, and others leave it in the text."""
        settings = self.settings
        reasoning = (completion.message.reasoning or "").strip()
        text = completion.message.content or ""
        has_form = settings.choices or settings.schema_
        if reasoning or (settings.reasoning == "inline" and not has_form):
            return reasoning, text
        found = split_without_prompt(text)
        return found.reasoning or "", found.answer

    def _logprobs(self, completion: Completion) -> list[float] | None:
        if not self.settings.logprobs:
            return None
        if not completion.steps:
            self._warn_once("The server gives no logprobs, so they are null.")
            return None
        return [-9999.0 if step.logprob is None else step.logprob for step in completion.steps]

    def _chosen(
        self, completion: Completion, reasoning: str, text: str
    ) -> tuple[str, list[float] | None]:
        choices = self.settings.choices
        assert choices
        reader = ChoiceReader(choices)
        named = reader.named_by(text)
        thinks = bool(reasoning) or text != (completion.message.content or "")
        scores = None if thinks else reader.scores(completion.steps)
        if scores and scores.best in scores.spelled:
            return choices[scores.best], scores.probabilities
        if named is not None:
            if not completion.steps:
                self._warn_once("The server gives no logprobs, so the choices' scores are null.")
            return choices[named], None
        if thinks:
            raise RowError(
                "the model began to reason, and gave none of the choices; set "
                "`reasoning: separate` with enough `max_tokens`, or "
                "`chat_template_kwargs: {enable_thinking: false}`"
            )
        raise RowError(f"the answer is none of the choices; name them in the prompt: {text!r}")

    def _json(self, text: str, finish_reason: str) -> str:
        text = text.strip()
        fenced = _CODE_FENCE.fullmatch(text)
        if fenced:
            text = fenced[1].strip()
        try:
            value = json.loads(text, parse_constant=_refuse_constant)
        except json.JSONDecodeError:
            if finish_reason == LOOPED:
                raise RowError("the JSON answer was stuck in a loop") from None
            if finish_reason == "length":
                raise RowError(
                    f"the JSON answer was cut off by max_tokens ({self.settings.max_tokens}), or "
                    "the server ignores `response_format`"
                ) from None
            raise RowError(f"the answer is not JSON: {text!r}") from None
        complaint = best_match(self._validator.iter_errors(value))
        if complaint:
            where = complaint.json_path
            raise RowError(f"the answer breaks the schema at {where}: {complaint.message}")
        if self._type is None:
            return text
        # A lone surrogate, which JSON can spell, fails here and not when the part is written.
        return json.dumps(fitted(value, self._type), ensure_ascii=False).encode().decode()

    def _check_form(self, text: str, finish_reason: str) -> None:
        """Of a batch line's `guided_choice`. A pattern is left to the server."""
        allowed = self.settings.guided_choice
        if allowed and finish_reason == "stop" and text not in allowed:
            raise RowError(f"the answer is none of the line's choices: {text!r}")


def cut_at_loop(reply: ChatReply) -> bool:
    """Ends the reply's reasoning or text where it is stuck in a cycle. False if it is not."""
    completion = reply.choices[0]
    message = completion.message
    for name in ("reasoning", "content"):
        text = getattr(message, name) or ""
        end = loop_end(text)
        if end is not None:
            setattr(message, name, text[:end])
            completion.finish_reason = LOOPED
            return True
    return False


def _check_is_answer(completion: Completion) -> None:
    message = completion.message
    if message.refusal:
        raise RowError(f"the model refused: {message.refusal}")
    if completion.finish_reason in ("content_filter", "error", "abort", "tool_calls"):
        raise RowError(f"the server ended the answer with `{completion.finish_reason}`")


def _refuse_constant(name: str) -> NoReturn:
    raise RowError(f"the answer is not JSON: it holds {name}")
