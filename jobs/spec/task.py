"""What every row is asked, and how it is answered. A job without `tasks` is a single task."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from mmbatch.jobs.spec.template import Column, Template, parse_template
from mmbatch.pipeline.settings import AnswerSettings, Sampling

MESSAGES = "messages"
_ANSWER_FORMS = ("choices", "schema_", "stop")  # a task has at most one
_GENERATING = ("repetition_penalty", "frequency_penalty", "presence_penalty", "loops")


class Task(AnswerSettings):
    system: str | None = None
    prompt: str | None = Field(default=None, min_length=1)
    messages: str | None = Field(default=None, min_length=1)
    label: str | None = None

    @field_validator("prompt", "system")
    @classmethod
    def _is_template(cls, text: str | None) -> str | None:
        parse_template(text or "")
        return text

    @model_validator(mode="after")
    def _one_way_to_ask(self) -> Self:
        if self.prompt and self.messages:
            raise ValueError("give `prompt` or `messages`, not both")
        return self

    @property
    def templates(self) -> dict[str, Template]:
        """Each message's template, by role."""
        texts = {"system": self.system, "user": self.prompt}
        return {role: parse_template(text) for role, text in texts.items() if text}

    @property
    def template_columns(self) -> list[str]:
        names = []
        for template in self.templates.values():
            names += [piece.name for piece in template if isinstance(piece, Column)]
        return list(dict.fromkeys(names))

    @property
    def messages_column(self) -> str | None:
        if self.prompt:
            return None
        return self.messages or MESSAGES

    @property
    def sampling(self) -> Sampling:
        """Settings that change nothing for the answer are left at their defaults."""
        if not self.generates:
            return Sampling()
        if not self._may_sample:
            return Sampling(max_tokens=self.max_tokens)
        return Sampling(**{name: getattr(self, name) for name in Sampling.model_fields})

    @property
    def answering(self) -> AnswerSettings:
        names = [*_ANSWER_FORMS, "logprobs", "reasoning", "chat_template_kwargs"]
        if self.generates:
            names += _GENERATING
            if self._may_sample:
                names.append("min_p")
        own = {name: getattr(self, name) for name in names}
        return AnswerSettings.model_construct(**dict(self.sampling), **own)

    @property
    def _may_sample(self) -> bool:
        return bool(self.temperature) or self.loops == "retry"

    def own_settings(self) -> dict[str, Any]:
        """What shapes this task's answers, beside the settings that all tasks share."""
        texts = {"system": self.system, "prompt": self.prompt}
        given = {name: text for name, text in texts.items() if text}
        return given | self.answering.model_dump(mode="json", exclude_defaults=True)

    def under(self, job: "Task") -> "Task":
        """With the job's value for each key that is not set here."""
        inherited = (job.model_fields_set & Task.model_fields.keys()) - self.model_fields_set
        if any(getattr(self, name) for name in _ANSWER_FORMS):
            inherited -= set(_ANSWER_FORMS)
        keys = {name: getattr(job, name) for name in inherited}
        if job.chat_template_kwargs:
            keys["chat_template_kwargs"] = job.chat_template_kwargs | self.chat_template_kwargs
        return self.model_copy(update=keys)
