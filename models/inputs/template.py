"""What a chat template is given beside the messages, and what stands in for a missing one."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

TODAY = datetime(2024, 7, 26)
"""What a template takes for now, so that no answer depends on the day. Llama 3.1 has this date."""

CLOSE_REASONING = "close_reasoning"
"""An option that is no variable: it closes a block of reasoning that the template leaves open."""

Chat = list[dict[str, Any]]


def prompt_ending(chat: Chat) -> dict[str, Any]:
    """As arguments of `apply_chat_template`. The model continues a last message that is its own."""
    continues = chat[-1]["role"] == "assistant"
    return {"continue_final_message": continues, "add_generation_prompt": not continues}


def template_arguments(chat: Chat, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """For `apply_chat_template`."""
    arguments = prompt_ending(chat) | dict(options or {})
    arguments.pop(CLOSE_REASONING, None)
    return arguments


def with_fixed_date(template: str) -> str:
    """transformers hands a template no functions, so a macro hides its `strftime_now`."""
    if "strftime_now" not in template:
        return template
    text = "format"
    for code in sorted(set(re.findall(r"%[-_^0]?[A-Za-z]", template))):
        text += f" | replace('{code}', {json.dumps(TODAY.strftime(code))})"
    return "{% macro strftime_now(format) %}{{ " + text + " }}{% endmacro +%}" + template


def spelled(content: list[dict[str, Any]], placeholders: Mapping[str, str]) -> str:
    """A message's parts as one string."""
    text = ""
    for part in content:
        text += part["text"] if part["type"] == "text" else placeholders.get(part["type"], "")
    return text


def without_template(chat: Chat, placeholders: Mapping[str, str]) -> str:
    """The messages as they are, with a blank line between them. Such a model knows no roles."""
    return "\n\n".join(spelled(message["content"], placeholders) for message in chat)
