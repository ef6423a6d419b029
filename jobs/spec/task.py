"""One question that is put to every row. A job without `tasks` is a single one."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from mmbatch.jobs.spec.template import Column, Template, parse_template
from mmbatch.pipeline.settings import AnswerSettings, Sampling

MESSAGES = "messages"
_RIVALS = ("choices", "schema_", "stop")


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
        pieces = (piece for template in self.templates.values() for piece in template)
        return list(dict.fromkeys(piece.name for piece in pieces if isinstance(piece, Column)))

    @property
    def messages_column(self) -> str | None:
        return None if self.prompt else self.messages or MESSAGES

    @property
    def sampling(self) -> Sampling:
        """Settings that change nothing for the answer are left at their defaults."""
        names = Sampling.model_fields if self.temperature else ["max_tokens"]
        return Sampling(**{name: getattr(self, name) for name in names if not self.choices})

    @property
    def answering(self) -> AnswerSettings:
        own = {name: getattr(self, name) for name in (*_RIVALS, "logprobs")}
        return AnswerSettings.model_construct(**dict(self.sampling), **own)

    def own_settings(self) -> dict[str, Any]:
        """What shapes this task's answers, beside the settings that all tasks share."""
        texts = {name: text for name in ("system", "prompt") if (text := getattr(self, name))}
        return texts | self.answering.model_dump(mode="json", exclude_defaults=True)

    def under(self, job: "Task") -> "Task":
        """With the job's value for each key that is not set here."""
        inherited = job.model_fields_set & Task.model_fields.keys() - self.model_fields_set
        if any(getattr(self, name) for name in _RIVALS):
            inherited -= set(_RIVALS)
        return self.model_copy(update={name: getattr(job, name) for name in inherited})
