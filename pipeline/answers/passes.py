"""The passes through the model that one request takes: its reasoning, its answer, and retries."""

from dataclasses import replace

from mmbatch.models.inputs.layout import Prompt
from mmbatch.pipeline.answers.answerer import Answerer
from mmbatch.pipeline.answers.thoughts import Thought
from mmbatch.pipeline.engine.attempts import Attempts
from mmbatch.pipeline.engine.sequence import Rules, Sequence
from mmbatch.pipeline.keys import hash_fields
from mmbatch.pipeline.request import Answer, packed_details


class Passes:
    """Run `prompt` under `rules` with `seed`, and give the sequence to `take`, until it answers.

    A later prompt is the first one with more tokens at its end.
    """

    def __init__(self, answerer: Answerer, prompt: Prompt, seed: bytes) -> None:
        self.prompt = prompt
        self._answerer = answerer
        self._first_seed = seed
        self._is_thinking = answerer.thinking_rules is not None
        self._thought: Thought | None = None
        self._attempts = Attempts(answerer.thinking_rules or answerer.rules, seed)

    @property
    def rules(self) -> Rules:
        return self._attempts.rules

    @property
    def seed(self) -> bytes:
        return self._attempts.seed

    def take(self, ended: Sequence) -> Answer | None:
        """None if another pass is due."""
        settled = self._attempts.settle(ended)
        if settled is None:
            return None
        if self._is_thinking and settled.finish_reason != "no room" and not settled.is_spoiled:
            return self._after_thinking(settled)
        answer = self._answerer.answer(settled)
        if self._thought is None or answer.error:
            return answer
        return self._with_thought(answer, self._thought)

    def _after_thinking(self, ended: Sequence) -> Answer | None:
        self._is_thinking = False
        rules = self._answerer.rules
        thought = Thought.of(ended, self._answerer.vocabulary)
        if thought is None:
            self._attempts = Attempts(rules, self._first_seed)
            return None
        tokens_left = ended.max_tokens - len(thought.tokens)
        is_context_full = ended.max_tokens < rules.sampling.max_tokens
        if tokens_left <= 0 and (is_context_full or not rules.choices):
            return self._answerer.answer_without_room(ended)
        sampling = rules.sampling.model_copy(update={"max_tokens": max(tokens_left, 1)})
        self._attempts = Attempts(replace(rules, sampling=sampling), hash_fields(self.seed))
        self._thought = thought
        self.prompt = thought.after(self.prompt)
        return None

    def _with_thought(self, answer: Answer, thought: Thought) -> Answer:
        """Its tokens were part of the last prompt, but the model generated them."""
        details = answer.unpacked_details()
        if self._answerer.settings.reasoning == "separate":
            details["reasoning"] = thought.text
        if self.rules.logprobs and not self.rules.choices:
            details["logprobs"] = thought.logprobs + details["logprobs"]
        if thought.finish_reason != "stop":
            answer = answer._replace(finish_reason=thought.finish_reason)
        return answer._replace(
            prompt_tokens=answer.prompt_tokens - len(thought.tokens),
            output_tokens=answer.output_tokens + len(thought.tokens),
            details=packed_details(**details),
        )
