"""What every row is asked, and how it is answered. A job without `tasks` is a single task."""

import json
import os
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from mmbatch.jobs.spec.conditions import Condition
from mmbatch.jobs.spec.locations import is_url
from mmbatch.jobs.spec.model_keys import Cascade, ModelKeys
from mmbatch.jobs.spec.template import Column, Template, parse_template
from mmbatch.pipeline.media.sniff import modality_of_name
from mmbatch.pipeline.settings import AnswerSettings, Sampling

MESSAGES = "messages"
_ANSWER_FORMS = ("choices", "schema_", "stop")  # a task has at most one
_GENERATING = ("repetition_penalty", "frequency_penalty", "presence_penalty", "loops")


class Task(AnswerSettings, ModelKeys):
    system: str | None = None
    prompt: str | None = Field(default=None, min_length=1)
    messages: str | None = Field(default=None, min_length=1)
    label: str | None = None
    when: dict[str, Any] = Field(default_factory=dict)
    examples: list[dict[str, Any]] = Field(default_factory=list)
    cascade: Cascade | None = None

    @field_validator("when")
    @classmethod
    def _are_conditions(cls, when: dict[str, Any]) -> dict[str, Any]:
        for given in when.values():
            Condition.parse(given)
        return when

    @field_validator("examples")
    @classmethod
    def _paths_as_text(cls, examples: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return list(json.loads(json.dumps(examples, default=_path_as_text)))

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
        given: dict[str, Any] = {name: text for name, text in texts.items() if text}
        if self.examples:  # their media counts in each row's hash, by its bytes
            given["examples"] = [
                {name: cell for name, cell in example.items() if not _names_media(cell)}
                for example in self.examples
            ]
        return given | self.answering.model_dump(mode="json", exclude_defaults=True)

    def under(self, job: "Task") -> "Task":
        """With the job's value for each key that is not set here, but for the `ModelKeys`."""
        inherited = (job.model_fields_set & Task.model_fields.keys()) - self.model_fields_set
        inherited -= ModelKeys.model_fields.keys()
        if any(getattr(self, name) for name in _ANSWER_FORMS):
            inherited -= set(_ANSWER_FORMS)
        keys = {name: getattr(job, name) for name in inherited}
        if job.chat_template_kwargs:
            keys["chat_template_kwargs"] = job.chat_template_kwargs | self.chat_template_kwargs
        keys["when"] = job.when | self.when
        task = self.model_copy(update=keys)
        if "cascade" in inherited and not task.choices and self.prompt:
            return task.model_copy(update={"cascade": None})  # it is for the job's other tasks
        return task


def _path_as_text(value: object) -> str:
    if not isinstance(value, os.PathLike):
        raise ValueError("they hold text, and media as paths or URLs")
    return os.fsdecode(value)


def _names_media(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(map(_names_media, cell))
    return isinstance(cell, str) and bool(is_url(cell) or modality_of_name(cell))
