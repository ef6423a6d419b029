"""The keys by which one line of a batch file is answered. A request holds them as `options`."""

import json
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat

from mmbatch.pipeline.settings import AnswerSettings


class LineSettings(AnswerSettings):
    """A task's keys, and those of vLLM's that only a line can set."""

    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: PositiveFloat | None = None  # None for the model's own
    stop_token_ids: list[NonNegativeInt] = Field(default_factory=list)
    guided_choice: list[str] | None = Field(default=None, min_length=1)
    guided_regex: str | None = None
    chat_template_kwargs: dict[str, bool | int | float | str | None] = Field(default_factory=dict)


def template_options(options: str) -> dict[str, Any]:
    """What a request's options pass to the chat template."""
    if not options:
        return {}
    return dict(json.loads(options).get("chat_template_kwargs", {}))
