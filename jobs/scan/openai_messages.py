"""Reads a cell of chat messages in OpenAI's form."""

import json
from typing import Any

from mmbatch.jobs.scan.cells import CellItem, media_values
from mmbatch.jobs.scan.locator import decode_base64
from mmbatch.jobs.sources.text_files import NOT_TEXT
from mmbatch.models.errors import RowError
from mmbatch.models.inputs.message import Message
from mmbatch.pipeline.media.sniff import MODALITIES

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def read_messages(cell: Any, column: str) -> list[Message[CellItem]]:
    """From a list, or its JSON. Arrow gives every part every key, so nulls are skipped."""
    if isinstance(cell, str | bytes):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            raise RowError("the cell is not a list of messages in JSON") from None
    if not isinstance(cell, list) or not cell:
        raise RowError("the cell holds no list of messages")
    messages = []
    for number, message in enumerate(cell, 1):
        try:
            messages.append(_read_message(message, column))
        except RowError as error:
            raise RowError(f"message {number}: {error}") from None
    if messages[-1].role == "system":
        raise RowError("the last message is the system's, so there is nothing to answer")
    return messages


def _read_message(message: Any, column: str) -> Message[CellItem]:
    if not isinstance(message, dict):
        raise RowError("it is not an object with a role and content")
    role = message.get("role")
    if message.get("tool_calls") or role in ("tool", "function"):
        raise RowError("tool calls are not supported")
    if not isinstance(role, str) or role not in ROLES:
        raise RowError(f"its role is not one of {', '.join(ROLES)}")
    content = message.get("content")
    if content is None or content == []:
        raise RowError("it has no content")
    if not isinstance(content, list):
        content = [content]
    parts: list[str | CellItem] = []
    for part in content:
        parts += _read_part(part, column)
    return Message(ROLES[role], parts)


def _read_part(part: Any, column: str) -> list[str | CellItem]:
    if isinstance(part, str):
        part = {"type": "text", "text": part}
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        raise RowError("a part has no type")
    part_type = part["type"]
    modality = part_type.removeprefix("input_").removeprefix("output_").removesuffix("_url")
    if modality == "text":
        text = part.get("text")
        if not isinstance(text, str) or NOT_TEXT.search(text):
            raise RowError("a text part has no valid text")
        return [text]
    if modality not in MODALITIES:
        raise RowError(f"parts of type {part_type[:40]!r} are not supported")
    values = list(media_values(_media_cell(part, modality)))
    if not values:
        raise RowError(f"a part of type {part_type!r} has no URL, path or data")
    return [CellItem(modality, value, column) for value in values]


def _media_cell(part: dict[str, Any], modality: str) -> Any:
    """Each tool has its own key for it."""
    for key in (part["type"], f"{modality}_url", modality, "url", "path"):
        if part.get(key) is not None:
            return _unwrapped(part[key])
    return None


def _unwrapped(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value.get("url"):
        return value["url"]
    data = value.get("data")
    if isinstance(data, str) and not data.startswith("data:"):
        return decode_base64(data)
    return data if isinstance(data, str | bytes) else value
