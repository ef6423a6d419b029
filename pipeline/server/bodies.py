"""Writes a request as the body of a chat completion."""

import base64
from collections.abc import Mapping
from typing import Any

from mmbatch.pipeline.answers.line_settings import LineSettings
from mmbatch.pipeline.request import Item, Request
from mmbatch.pipeline.server.media import Upload

Body = dict[str, Any]

# Sent under their own names, and only where they are set, since a server may refuse unknown keys.
PASSED_ON = (
    "top_p",
    "top_k",
    "stop",
    "stop_token_ids",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "chat_template_kwargs",
)
TOP_LOGPROBS = 20  # the most that OpenAI and vLLM give
SPARE_CHOICE_TOKENS = 4  # for the marks that a model may put around a choice


def messages_of(request: Request, uploads: Mapping[Item, list[Upload]]) -> list[Body]:
    messages: list[Body] = []
    for message in request.messages:
        parts: list[Body] = []
        for part in message.parts:
            if isinstance(part, str):
                parts.append({"type": "text", "text": part})
                continue
            for upload in uploads[part.item]:
                parts += _parts_of(upload)
        if all(part["type"] == "text" for part in parts):  # some servers take no list for text
            text = "".join(part["text"] for part in parts)
            messages.append({"role": message.role, "content": text})
        else:
            messages.append({"role": message.role, "content": parts})
    return messages


def answer_keys(settings: LineSettings, seed: bytes) -> Body:
    """`seed` is the request's own."""
    given = settings.model_dump(mode="json", exclude_defaults=True)
    body = {name: given[name] for name in PASSED_ON if name in given}
    body["temperature"] = settings.temperature
    body["max_tokens"] = settings.max_tokens
    if settings.temperature:
        body["seed"] = int.from_bytes(seed[:4]) >> 1
    if settings.logprobs:
        body["logprobs"] = True
    if settings.choices:
        longest = max(len(choice.encode()) for choice in settings.choices)
        body["max_tokens"] = longest + SPARE_CHOICE_TOKENS
        if settings.may_think:
            body["max_tokens"] += settings.max_tokens
        body["logprobs"] = True
        body["top_logprobs"] = TOP_LOGPROBS
    elif settings.schema_:
        named_schema = {"name": "answer", "schema": settings.schema_}
        body["response_format"] = {"type": "json_schema", "json_schema": named_schema}
    elif settings.guided_choice:
        body["structured_outputs"] = {"choice": settings.guided_choice}
    elif settings.guided_regex:
        body["structured_outputs"] = {"regex": settings.guided_regex}
    return body


def _parts_of(upload: Upload) -> list[Body]:
    modality, _, file_format = upload.mime_type.partition("/")
    data = base64.b64encode(upload.data).decode()
    if modality == "audio":
        return [{"type": "input_audio", "input_audio": {"data": data, "format": file_format}}]
    kind = f"{modality}_url"
    part = {"type": kind, kind: {"url": f"data:{upload.mime_type};base64,{data}"}}
    if upload.seconds is None:
        return [part]
    return [{"type": "text", "text": f"Frame at {upload.seconds:.1f} s:"}, part]
