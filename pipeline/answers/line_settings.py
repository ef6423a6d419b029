"""The keys by which one line of a batch file is answered. A request holds them as `options`."""

import json
from typing import Any

from pydantic import Field, NonNegativeInt

from mmbatch.models.inputs.template import CLOSE_REASONING
from mmbatch.pipeline.settings import AnswerSettings

FORMS = ("schema", "guided_choice", "guided_regex")  # an answer has at most one


class LineSettings(AnswerSettings):
    """A task's keys, and those of vLLM's that only a line can set."""

    stop_token_ids: list[NonNegativeInt] = Field(default_factory=list)
    guided_choice: list[str] | None = Field(default=None, min_length=1)
    guided_regex: str | None = None


def template_options(options: str, task: AnswerSettings) -> dict[str, Any]:
    """What a request passes to the chat template: its task's variables, or its line's.

    An answer with a form begins at once, so the model is told not to think, unless it may.
    """
    line = json.loads(options or "{}")
    variables = dict(line.get("chat_template_kwargs", task.chat_template_kwargs))
    has_form = task.choices or task.schema_ or any(line.get(form) for form in FORMS)
    may_think = task.model_copy(update={"chat_template_kwargs": variables}).may_think
    if has_form and not may_think:
        return {"enable_thinking": False, CLOSE_REASONING: True} | variables
    return variables
